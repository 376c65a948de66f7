"""The backward loop for one warp group that owns 128 keys, and takes them 64 at a time.

Two groups that share the keys must meet for grad_q, so their exponentials run at the same time, and
the tensor cores idle. Two programs of one group each drift apart, with no more adds to the sums.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from ...tile_ops import add_to_sums, finite, smem
from ...tile_ops.registers import product_layout
from ...tile_ops.waiting import await_products
from ...triton_tools.scoring import KernelScoring, probabilities, score_gradients
from ..masks.ranges import Walk, is_ragged, masked, positions
from ..operands import Queries
from ..step import (
    Place,
    locate,
)
from .stages import open_queries, refill_queries

_HALF = tl.constexpr(64)
_PLAIN = tl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _upper_and_lower(x: tl.tensor) -> tl.tuple:
    both = x.reshape(2, _HALF, x.shape[1]).permute(1, 2, 0).split()
    return [gl.convert_layout(half, x.type.layout, assert_trivial=True) for half in both]


@gluon.jit
def _stacked(upper: tl.tensor, lower: tl.tensor) -> tl.tensor:
    whole = gl.join(upper, lower).permute(2, 0, 1).reshape(2 * _HALF, upper.shape[1])
    return gl.convert_layout(whole, upper.type.layout, assert_trivial=True)


@gluon.jit
def _start_products(
    own: tl.tuple, tiles: tl.tuple, HALF: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """A half's k·qᵀ and v·grad_outᵀ, as `[keys,queries]`."""
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    k, v = own[0].slice(HALF * _HALF, _HALF), own[1].slice(HALF * _HALF, _HALF)
    products = smem.start_product((k,), (tiles[0],), pairs, TILING.dim)
    return products, smem.start_product((v,), (tiles[1],), pairs, TILING.dim)


@gluon.jit
def _half_walk(walk: Walk, ranges: tl.tuple, HALF: tl.constexpr, layout: tl.constexpr) -> Walk:
    """The rows' ranges wait in shared memory, since the loop has no registers for them."""
    start, end = [buffer.slice(HALF * _HALF, _HALF).load(layout) for buffer in ranges]
    return Walk(walk.steps, walk.origin, start, end, walk.common_start, walk.common_end)


@gluon.jit
def _softmax_gradient(
    started: tl.tuple,
    grad_v: tl.tensor,
    tiles: tl.tuple,
    mask: tl.tuple,
    scoring: KernelScoring,
    place: Place,
    HALF: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Return a half's p and grad_scores, and `grad_v` with a product still running on it."""
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    _, grad_out, lse, delta = tiles
    walk, first, ranges = mask
    lse = lse.load(gl.SliceLayout(0, pairs))
    products = await_products(1, [started[0]])
    at = locate(products, scoring, place, first, True, TILING, HALF * _HALF)
    p = probabilities(products, lse[None, :], scoring, at)
    delta = delta.load(gl.SliceLayout(0, pairs))
    grad_p, p = await_products(0, [started[1], p])
    grad_scores = score_gradients(p, grad_p, delta[None, :], products, scoring, at)
    if is_ragged(walk, first, TILING):
        own = _half_walk(walk, ranges, HALF, gl.SliceLayout(1, pairs))
        p, grad_scores = masked(p, 0.0, own, first), masked(grad_scores, 0.0, own, first)
    rounded = smem.as_operand(p.to(grad_out.dtype), grad_v)
    grad_v = warpgroup_mma(rounded, grad_out, grad_v, is_async=True)
    return rounded, gl.convert_layout(grad_scores.to(grad_out.dtype), rounded.type.layout), grad_v


@gluon.jit
def in_halves(
    k: tl.tuple,
    v: tl.tensor,
    grad_k: tl.tuple,
    grad_v: tl.tensor,
    queries: Queries,
    walk: Walk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    tl.static_assert(not (TILING.tail_dim or TILING.bit_mask or TILING.padding_mask))
    stages = open_queries(queries, walk, TILING)
    all_q, all_grad_out, all_lse, all_delta, filled = stages
    buffers = smem.buffer_of(finite(k[0])), smem.buffer_of(finite(v))
    exchange = smem.buffer(TILING.rows, TILING.step, v.dtype)  # grad_q takes grad_scores transposed
    ranges = [
        gl.allocate_shared_memory(x.dtype, x.shape, _PLAIN, x) for x in (walk.start, walk.end)
    ]
    smem.fence()
    upper_k, lower_k = _upper_and_lower(grad_k[0])
    upper_v, lower_v = _upper_and_lower(grad_v)

    coming = positions(walk, 0, TILING)
    for step in range(walk.steps):
        first, ahead = coming
        stage, zero, mask = step % TILING.stages, smem.hidden_zero(first), (walk, first, ranges)
        own, exchanged = [buffer.index(zero) for buffer in buffers], exchange.index(zero)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q, grad_out = smem.tile_in(all_q[0], stage), smem.tile_in(all_grad_out, stage)
        tiles = q, grad_out, all_lse.index(stage), all_delta.index(stage)

        started = _start_products(own, tiles, 0, TILING)
        refill_queries(stages, queries, walk, step, ahead, TILING)
        coming = positions(walk, step + 1, TILING)
        p, grad_scores, upper_v = _softmax_gradient(
            started, upper_v, tiles, mask, scoring, place, 0, TILING
        )
        if not TILING.split:
            exchanged.slice(0, _HALF).store(grad_scores)
        running = warpgroup_mma(grad_scores, q, upper_k, is_async=True)
        upper_v, p = await_products(1, [upper_v, p])
        started = _start_products(own, tiles, 1, TILING)
        upper_k, grad_scores = await_products(2, [running, grad_scores])
        p, grad_scores, lower_v = _softmax_gradient(
            started, lower_v, tiles, mask, scoring, place, 1, TILING
        )

        if not TILING.split:
            exchanged.slice(_HALF, _HALF).store(grad_scores)
            smem.fence()
            unset = gl.full_like(lower_k, 0)  # [queries, width]
            grad_q = warpgroup_mma(
                exchanged.permute([1, 0]), own[0], unset, use_acc=False, is_async=True
            )
        running = warpgroup_mma(grad_scores, q, lower_k, is_async=True)
        if not TILING.split:
            grad_q = await_products(1, [grad_q])
            add_to_sums(queries.sums_ptr + first.to(tl.int64) * TILING.width, grad_q, TILING)
        lower_v, p = await_products(1, [lower_v, p])
        lower_k, grad_scores = await_products(0, [running, grad_scores])
    smem.close_barriers(filled, TILING)
    return (_stacked(upper_k, lower_k),), _stacked(upper_v, lower_v)
