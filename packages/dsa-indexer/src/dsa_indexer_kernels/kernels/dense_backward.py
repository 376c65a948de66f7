"""The gradients of q, weights and k, given those of every pair's score.

The maths is that of `backward`. A row here is one head of one query. One program owns two blocks of
rows, streams the keys that their queries see, and adds to grad_k's sums once for each tile. On
Hopper, one block's elementwise work runs under the other's products. A split backward leaves
grad_k to `dense_keys`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from .._shared import tile_ops
from .._shared.tile_ops import smem
from .._shared.tile_ops.registers import product_layout
from .._shared.tile_ops.waiting import await_products
from .._shared.triton_tools.addressing import load_tile
from .._shared.triton_tools.scoring import OPS
from .activation import IS_RELU, times_slope


class Keys(NamedTuple):
    """The tiles that a program visits, and where their gradients come from and go."""

    desc: tl.tensor_descriptor
    first: tl.tensor
    steps: tl.tensor
    pairs_ptr: tl.tensor  # [queries, width]: the scores' gradients, each row over its factor
    width: tl.tensor
    tokens: tl.tensor
    sums_ptr: tl.tensor
    scale: tl.tensor


@triton.jit
def _own(
    block: tl.tensor, tokens: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's queries, its rows of `[T·H]`, and which of them exist."""
    row = block * TILING.rows + tile_ops.rows(TILING)
    token, head = row // HEADS, row % HEADS
    return token, token.to(tl.int64) * heads + head, (token < tokens) & (head < heads)


@triton.jit
def _in_triton(
    q: tl.tuple,
    weighted: tl.tuple,
    block: tl.tensor,
    keys: Keys,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    queries = tl.join(q[0], q[1]).permute(2, 0, 1).reshape(2 * TILING.rows, TILING.width)
    gains = tl.join(weighted[0], weighted[1]).permute(2, 0, 1).reshape(queries.shape)
    token = tl.minimum(
        (block * TILING.rows + tl.arange(0, 2 * TILING.rows)) // HEADS, keys.tokens - 1
    )
    pair_ptrs = (
        keys.pairs_ptr + token.to(tl.int64)[:, None] * keys.width + tl.arange(0, TILING.step)
    )
    total = tl.zeros(queries.shape, tl.float32)
    for step in range(keys.steps):
        first = keys.first + step * TILING.step
        k = load_tile(keys.desc, 0, 0, first, 0)  # [keys, width]
        active = times_slope(tl.load(pair_ptrs + first), tl.dot(queries, k.T), OPS).to(k.dtype)
        total = tl.dot(active, k, total)  # [rows, width]
        if not TILING.split:
            grad_k = tl.dot(active.T, gains) * keys.scale
            tile_ops.add_to_sums(keys.sums_ptr + first.to(tl.int64) * TILING.width, grad_k, TILING)
    return total.reshape(2, TILING.rows, TILING.width).permute(1, 2, 0).split()


@gluon.jit
def _fill(
    tiles: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor,
    keys: Keys,
    step: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    stage, wanted = step % TILING.stages, step < keys.steps
    mbarrier.expect(filled.index(stage), keys.desc.block_type.nbytes, wanted)
    at = 0, 0, keys.first + step * TILING.step
    smem.start_tile((keys.desc,), at, filled.index(stage), (tiles,), stage, wanted)


@gluon.jit
def _load_pairs(
    keys: Keys, block: tl.tensor, first: tl.tensor, HEADS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """The gradients for a `[rows,step]` tile. A thread's rows are 8 apart, and may share a load."""
    SHARED: tl.constexpr = min(HEADS, 16)
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    by_query = gl.full([TILING.rows, TILING.step], 0, keys.desc.dtype, pairs)
    by_query = by_query.reshape(TILING.rows // SHARED, SHARED, TILING.step)
    layout: tl.constexpr = gl.SliceLayout(1, by_query.type.layout)
    row = block * TILING.rows + SHARED * gl.arange(0, by_query.shape[0], gl.SliceLayout(1, layout))
    start = tl.minimum(row // HEADS, keys.tokens - 1).to(tl.int64) * keys.width
    start += tl.minimum(first, keys.width - TILING.step)  # the loop reads a step ahead
    column = gl.arange(0, TILING.step, gl.SliceLayout(0, layout))
    loaded = gl.load(keys.pairs_ptr + gl.multiple_of(start, 16)[:, None] + column[None, :])
    loaded = gl.broadcast(loaded[:, None, :], by_query)[0].reshape(TILING.rows, TILING.step)
    return gl.convert_layout(loaded, pairs, assert_trivial=True)


@gluon.jit
def _active(products: tl.tensor, values: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`times_slope`, as an operand. ReLU takes two at a time, since bf16 keeps fp32's sign."""
    if IS_RELU:
        kept = gl.inline_asm_elementwise(
            "{ .reg .b32 x, zero; mov.b32 zero, 0; cvt.rn.bf16x2.f32 x, $2, $1;"
            "set.gt.u32.bf16x2 x, x, zero; and.b32 $0, x, $3; }",
            "=r,r,r,r",
            [products, values],
            dtype=values.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        kept = times_slope(values, products, OPS).to(values.dtype)
    return gl.convert_layout(kept, gl.DotOperandLayout(0, total.type.layout, k_width=2))


@gluon.jit
def _in_gluon(
    q: tl.tuple,
    weighted: tl.tuple,
    block: tl.tensor,
    keys: Keys,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    by_key: tl.constexpr = product_layout(TILING.width, TILING.warps, 2)
    tiles, filled = smem.allocate(keys.desc, TILING), smem.open_barriers(TILING)
    for early in gl.static_range(tl.constexpr(TILING.stages - 1)):
        _fill(tiles, filled, keys, early, TILING)
    all_q, all_weighted = [smem.buffer_of(x) for x in q], [smem.buffer_of(x) for x in weighted]
    dtype: tl.constexpr = keys.desc.dtype
    exchanges = (
        smem.buffer(TILING.rows, TILING.step, dtype),
        smem.buffer(TILING.rows, TILING.step, dtype),
    )
    upper_pairs = _load_pairs(keys, block, keys.first, HEADS, TILING)
    lower_pairs = _load_pairs(keys, block + 1, keys.first, HEADS, TILING)
    smem.fence()

    upper, lower = (
        tile_ops.zeros(TILING),
        tile_ops.zeros(TILING),
    )  # the blocks' totals, [rows, width]
    for step in range(keys.steps):
        first, stage = keys.first + step * TILING.step, step % TILING.stages
        zero = smem.hidden_zero(first)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = smem.tile_in(tiles, stage)  # [keys, width]
        upper_products = smem.start_product((all_q[0].index(zero),), (k,), pairs)  # [rows, keys]
        lower_products = smem.start_product((all_q[1].index(zero),), (k,), pairs)
        upper_active = _active(await_products(1, [upper_products]), upper_pairs, upper)
        upper = warpgroup_mma(upper_active, k, upper, is_async=True)
        exchanged = [buffer.index(zero) for buffer in exchanges]
        smem.barrier()  # the last step is over in both warp groups
        _fill(tiles, filled, keys, step + TILING.stages - 1, TILING)
        if not TILING.split:
            exchanged[0].store(upper_active)
        lower_active = _active(await_products(1, [lower_products]), lower_pairs, lower)
        if not TILING.split:
            exchanged[1].store(lower_active)
            smem.fence()
            grad_k = gl.full([TILING.step, TILING.width], 0, tl.float32, by_key)
            for i in gl.static_range(2):
                by_row, gains = exchanged[i].permute([1, 0]), all_weighted[i].index(zero)
                grad_k = warpgroup_mma(by_row, gains, grad_k, use_acc=i > 0, is_async=True)
        lower = warpgroup_mma(lower_active, k, lower, is_async=True)
        upper_pairs = _load_pairs(keys, block, first + TILING.step, HEADS, TILING)
        lower_pairs = _load_pairs(keys, block + 1, first + TILING.step, HEADS, TILING)
        if TILING.split:
            upper, upper_active = await_products(1, [upper, upper_active])
        else:
            grad_k, upper, upper_active = await_products(1, [grad_k, upper, upper_active])
            sums_ptr = keys.sums_ptr + first.to(tl.int64) * TILING.width
            tile_ops.add_to_sums(sums_ptr, grad_k * keys.scale, TILING)
        lower, lower_active = await_products(0, [lower, lower_active])
    smem.close_barriers(filled, TILING)
    return upper, lower


@tile_ops.Kernel
def dense_backward_kernel(
    q_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    k_desc: tl.tensor_descriptor,
    ranges_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    factors: tl.tuple,  # pointers to the rows' factors, and to those for grad_k
    grads: tl.tuple,  # pointers
    tokens: tl.int32,
    heads: tl.int32,
    width: tl.int32,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    factor_ptr, key_factor_ptr = factors
    grad_q_ptr, grad_weights_ptr, sums_ptr = grads
    block = 2 * (tl.num_programs(0) - 1 - tl.program_id(0))  # the longest rows start first
    q: tl.tuple = ()
    weighted: tl.tuple = ()
    start, end = width, 0
    for i in tl.static_range(2):
        token, row, real = _own(block + i, tokens, heads, HEADS, TILING)
        starts = tl.load(ranges_ptr + 2 * token, real, 0)
        ends = tl.load(ranges_ptr + 2 * token + 1, real, 0)
        real &= starts < ends
        start = tl.minimum(start, tl.min(tl.where(real, starts, width)))
        end = tl.maximum(end, tl.max(tl.where(real, ends, 0)))
        tile = tile_ops.arrive(tile_ops.fetch(q_ptr + row * TILING.dim, real, TILING), TILING)
        gain = tl.load(weights_ptr + row, real, 0.0) * tl.load(key_factor_ptr + token, real, 0.0)
        q += (tile_ops.finite(tile),)
        weighted += (tile_ops.finite((tile * gain[:, None]).to(tile.dtype)),)

    start &= -TILING.step
    steps = tl.cdiv(tl.maximum(end - start, 0), TILING.step)
    keys = Keys(k_desc, start, steps, pairs_ptr, width, tokens, sums_ptr, scale)
    if TILING.gluon:
        totals = _in_gluon(q, weighted, block, keys, HEADS, TILING)
    else:
        totals = _in_triton(q, weighted, block, keys, HEADS, TILING)

    for i in tl.static_range(2):
        token, row, real = _own(block + i, tokens, heads, HEADS, TILING)
        # A query with no keys has a factor of 0. It may be padding, and hold NaN.
        factor = scale * tl.load(factor_ptr + token, real, 0.0)
        tile = tile_ops.arrive(
            tile_ops.fetch(q_ptr + row * TILING.dim, factor != 0, TILING), TILING
        )
        tl.store(grad_weights_ptr + row, tl.sum(totals[i] * tile, 1) * factor, real)
        gain = tl.load(weights_ptr + row, factor != 0, 0.0) * factor
        tile_ops.store(grad_q_ptr + row * TILING.dim, real, totals[i] * gain[:, None], TILING)
