"""The backward loop, for a block of keys that the program's warps hold at once."""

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
from ...triton_tools.scoring import KernelScoring, score_gradients
from ...triton_tools.shared_memory import reserve
from ..masks import fetch_mask
from ..masks.ranges import AnyWalk, positions
from ..operands import Queries
from ..step import (
    Place,
    keys_probabilities,
    locate,
    masked_gradients,
)
from . import staging
from .stages import open_queries, refill_queries


@gluon.jit
def _start_grad_q(
    grad_scores: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, TILING: tl.constexpr
) -> tl.tensor:
    layout: tl.constexpr = product_layout(
        k.shape[1], TILING.warps, 16 * TILING.warps // TILING.step
    )
    unset = gl.full([TILING.step, k.shape[1]], 0, tl.float32, layout)  # [queries, width]
    return warpgroup_mma(grad_scores.permute([1, 0]), k, unset, use_acc=False, is_async=True)


@gluon.jit
def backward(
    k: tl.tuple,
    v: tl.tensor,
    grad_k: tl.tuple,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps, TILING.groups)
    columns: tl.constexpr = gl.SliceLayout(0, pairs)
    stages = open_queries(queries, walk, TILING)
    all_q, all_grad_out, all_lse, all_delta, filled = stages
    own_k, own_v = [smem.buffer_of(finite(part)) for part in k], smem.buffer_of(finite(v))
    # grad_q sums over all the keys, so the warp groups exchange their grad_scores. Where they
    # divide the channels, each needs the others' p too.
    exchange = smem.buffer(TILING.rows, TILING.step, v.dtype)
    if TILING.groups > 1:
        p_exchange = smem.buffer(TILING.rows, TILING.step, v.dtype)
    STAGED: tl.constexpr = TILING.tail_dim > 0 and not TILING.split
    EARLY: tl.constexpr = TILING.warps == 4  # these start grad_v first, or holding p would spill
    if STAGED:
        staged = reserve(4 * TILING.step * (TILING.width + TILING.tail_width))
    smem.fence()

    coming = positions(walk, 0, TILING)
    for step in range(walk.steps):
        first, ahead = positions(walk, step, TILING) if STAGED else coming
        zero = smem.hidden_zero(first)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        keys, exchanged = [buffer.index(zero) for buffer in own_k], exchange.index(zero)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q = [smem.tile_in(tiles, stage) for tiles in all_q]  # [queries, width], and any tail
        grad_out = smem.tile_in(all_grad_out, stage)
        if TILING.bit_mask:  # noqa: SIM102 (the outer condition is decided when compiling)
            if walk.has_nonfinite:
                for i in gl.static_range(len(q)):
                    q[i].store(finite(smem.read(q[i])))
                grad_out.store(finite(smem.read(grad_out)))
                smem.fence()
        products = smem.start_product(keys, q, pairs, TILING.dim)  # [keys, queries]
        grad_p = smem.start_product((own_v.index(zero),), (grad_out,), pairs, TILING.values.dim)
        refill_queries(stages, queries, walk, step, ahead, TILING)
        coming = positions(walk, step + 1, TILING)
        products, grad_p = await_products(0, [products, grad_p])
        lse = all_lse.index(stage).load(columns)
        if not TILING.bit_mask:
            delta = all_delta.index(stage).load(columns)
        at = locate(products, scoring, place, first, True, TILING)
        p = keys_probabilities(products, lse, scoring, at, mask, TILING)
        if TILING.bit_mask:  # not earlier, since the mask's words take its registers
            delta = all_delta.index(stage).load(columns)
        grad_scores = score_gradients(p, grad_p, delta[None, :], products, scoring, at)
        p, grad_scores = masked_gradients(p, grad_scores, mask, v.dtype, TILING)

        # Adding to the sums stalls the warps, so each order leaves products running under it.
        row = first.to(tl.int64)
        if TILING.split and TILING.groups > 1:
            p_exchange.index(zero).store(p.to(v.dtype))
            exchanged.store(grad_scores.to(v.dtype))
            smem.fence()
            grad_v = warpgroup_mma(p_exchange.index(zero), grad_out, grad_v)
            grad_k = (warpgroup_mma(exchanged, q[0], grad_k[0]),)
        elif TILING.split:
            p, grad_scores = p.to(v.dtype), grad_scores.to(v.dtype)
            grad_v = warpgroup_mma(smem.as_operand(p, grad_v), grad_out, grad_v)
            running = warpgroup_mma(smem.as_operand(grad_scores, grad_k[0]), q[0], grad_k[0])
            if TILING.tail_dim:
                grad_scores = smem.as_operand(grad_scores, grad_k[1])
                grad_k = running, warpgroup_mma(grad_scores, q[1], grad_k[1])
            else:
                grad_k = (running,)
        elif STAGED:  # the tail goes first, so that p is freed before the rest needs registers
            staging.wait()
            p = smem.as_operand(p.to(v.dtype), grad_v)
            grad_v = warpgroup_mma(p, grad_out, grad_v, is_async=True)
            exchanged.store(grad_scores.to(v.dtype))
            smem.fence()
            grad_q_tail = _start_grad_q(exchanged, keys[1], TILING)
            grad_v, p = await_products(1, [grad_v, p])
            grad_q = _start_grad_q(exchanged, keys[0], TILING)
            grad_q_tail = await_products(1, [grad_q_tail])
            tail_ptr = queries.tail_sums_ptr + row * TILING.tail_width
            staging.add(tail_ptr, grad_q_tail, staged + 4 * TILING.step * TILING.width, TILING)
            running = warpgroup_mma(exchanged, q[0], grad_k[0], is_async=True)
            running_tail = warpgroup_mma(exchanged, q[1], grad_k[1], is_async=True)
            grad_q = await_products(2, [grad_q])
            staging.add(queries.sums_ptr + row * TILING.width, grad_q, staged, TILING)
            grad_k = await_products(0, [running, running_tail])
        else:
            p, grad_scores = p.to(v.dtype), grad_scores.to(v.dtype)
            if TILING.groups > 1:
                p_exchange.index(zero).store(p)
                operands = p_exchange.index(zero), exchanged
            else:
                operands = smem.as_operand(p, grad_v), smem.as_operand(grad_scores, grad_k[0])
            if EARLY:
                grad_v = warpgroup_mma(operands[0], grad_out, grad_v, is_async=True)
            exchanged.store(grad_scores)
            smem.fence()
            grad_q = _start_grad_q(exchanged, keys[0], TILING)
            if not EARLY:
                grad_v = warpgroup_mma(operands[0], grad_out, grad_v, is_async=True)
            running = warpgroup_mma(operands[1], q[0], grad_k[0], is_async=True)
            grad_q = await_products(1 if EARLY else 2, [grad_q])
            add_to_sums(queries.sums_ptr + row * TILING.width, grad_q, TILING)
            running, grad_v = await_products(0, [running, grad_v])
            grad_k = (running,)
    if STAGED:
        staging.wait()
    smem.close_barriers(filled, TILING)
    return grad_k, grad_v
