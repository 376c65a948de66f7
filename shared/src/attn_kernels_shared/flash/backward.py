"""The backward loop: a block of keys meets the query tiles of a walk, in five products.

Scores are held as [keys, queries], so that p and grad_scores feed grad_v and grad_k from the
registers. grad_q is added to fp32 sums, in an order that differs from run to run. The gradients of
q and k come out without the softmax's scale.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..references.score import Scoring
from ..triton_tools.softmax import LN_2
from . import ring
from .queries import Queries
from .registers import finite, product_layout
from .score import score, score_slope
from .sums import add_to_sums
from .walk import Walk, is_ragged, masked, position, visible


@triton.jit
def differentiate(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: Walk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    softcap: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the walk's share to the queries' sums, and return `grad_k` and `grad_v` with theirs.

    k and v come from `fetch`. What is not finite in them counts as zero, so that it reaches only
    the queries that see it, through their statistics.
    """
    scoring = Scoring(log2_scale * LN_2, softcap)
    if TILING.gluon:
        return _in_gluon(k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING)
    else:
        k, v = finite(k), finite(v)
        return _in_triton(k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING)


@triton.jit
def _softmax_gradient(
    products: tl.tensor,
    grad_p: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    log2_scale: tl.tensor,
    scoring: Scoring,
) -> tuple[tl.tensor, tl.tensor]:
    p = tl.exp2(score(products, scoring) * log2_scale - lse[None, :])  # [keys, queries]
    return p, p * (grad_p - delta[None, :]) * score_slope(products, scoring)


@triton.jit
def _in_triton(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: Walk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        q = queries.q_desc.load([queries.batch, queries.head, first, 0])
        q = q.reshape(TILING.step, TILING.width)
        grad_out = queries.grad_out_desc.load([queries.grad_out_batch, queries.head, first, 0])
        grad_out = grad_out.reshape(TILING.step, TILING.width)
        lse = queries.statistics_desc.load([queries.lse_at + first])
        delta = queries.statistics_desc.load([queries.delta_at + first])
        products, grad_p = tl.dot(k, q.T), tl.dot(v, grad_out.T)  # [keys, queries]
        p, grad_scores = _softmax_gradient(products, grad_p, lse, delta, log2_scale, scoring)
        if is_ragged(walk, first, TILING):
            seen = visible(walk, first, TILING)
            p, grad_scores = tl.where(seen, p, 0.0), tl.where(seen, grad_scores, 0.0)
        grad_v = tl.dot(p.to(k.dtype), grad_out, grad_v)
        grad_k = tl.dot(grad_scores.to(k.dtype), q, grad_k)  # [keys, width]
        grad_q = tl.dot(grad_scores.to(k.dtype).T, k)  # [queries, width]
        add_to_sums(queries.sums_ptr + first.to(tl.int64) * TILING.width, grad_q, TILING)
    return grad_k, grad_v


@gluon.jit
def _fill(
    stages: tl.tuple, stage: tl.tensor, queries: Queries, first: tl.tensor, wanted: tl.tensor
) -> None:
    q, grad_out, lse, delta, filled = stages
    arrived, desc = filled.index(stage), queries.statistics_desc
    size: tl.constexpr = 2 * (queries.q_desc.block_type.nbytes + desc.block_type.nbytes)
    mbarrier.expect(arrived, size, wanted)
    at = [queries.batch, queries.head, first, 0]
    ring.start_copy(queries.q_desc, at, arrived, q.index(stage), wanted)
    at = [queries.grad_out_batch, queries.head, first, 0]
    ring.start_copy(queries.grad_out_desc, at, arrived, grad_out.index(stage), wanted)
    ring.start_copy(desc, [queries.lse_at + first], arrived, lse.index(stage), wanted)
    ring.start_copy(desc, [queries.delta_at + first], arrived, delta.index(stage), wanted)


@gluon.jit
def _in_gluon(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: Walk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    scores: tl.constexpr = product_layout(TILING.step, TILING.warps)
    columns: tl.constexpr = gl.SliceLayout(0, scores)
    operand: tl.constexpr = gl.DotOperandLayout(0, grad_k.type.layout, k_width=2)
    sums: tl.constexpr = product_layout(TILING.width, TILING.warps, TILING.rows // TILING.step)

    all_q = ring.allocate(queries.q_desc, TILING)
    all_grad_out = ring.allocate(queries.grad_out_desc, TILING)
    layout: tl.constexpr = queries.statistics_desc.layout
    all_lse = gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout)
    all_delta = gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout)
    filled = ring.open_barriers(TILING)
    stages = all_q, all_grad_out, all_lse, all_delta, filled
    for early in gl.static_range(tl.constexpr(TILING.stages)):
        _fill(stages, early, queries, position(walk, early, TILING), early < walk.steps)
    own = gl.allocate_shared_memory(k.dtype, [2, TILING.rows, TILING.width], ring.OPERAND)
    own.index(0).store(finite(k))
    own.index(1).store(finite(v))
    # grad_q sums over all the keys, so the warp groups exchange their grad_scores.
    exchange = gl.allocate_shared_memory(k.dtype, [1, TILING.rows, TILING.step], ring.OPERAND)
    ring.publish()

    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead = position(walk, step + TILING.stages, TILING)
        stage = step % TILING.stages
        # `first` is never negative, so this is 0, but the compiler cannot tell. Given a constant
        # index, it would hold every product's addresses in registers across the loop, and spill.
        zero = first >> 31
        keys, values, exchanged = own.index(zero), own.index(zero + 1), exchange.index(zero)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q, grad_out = ring.tile_in(all_q, stage), ring.tile_in(all_grad_out, stage)
        unset = gl.full([TILING.rows, TILING.step], 0, tl.float32, scores)  # [keys, queries]
        products = warpgroup_mma(keys, q.permute([1, 0]), unset, use_acc=False, is_async=True)
        grad_p = warpgroup_mma(
            values, grad_out.permute([1, 0]), unset, use_acc=False, is_async=True
        )
        products, grad_p = warpgroup_mma_wait(0, [products, grad_p])
        lse, delta = all_lse.index(stage).load(columns), all_delta.index(stage).load(columns)
        p, grad_scores = _softmax_gradient(products, grad_p, lse, delta, log2_scale, scoring)
        if is_ragged(walk, first, TILING):
            p, grad_scores = masked(p, 0.0, walk, first), masked(grad_scores, 0.0, walk, first)
        p = gl.convert_layout(p.to(k.dtype), operand)
        grad_v = warpgroup_mma(p, grad_out, grad_v, is_async=True)
        grad_scores = gl.convert_layout(grad_scores.to(k.dtype), operand)
        exchanged.store(grad_scores)
        ring.publish()
        grad_q = gl.full([TILING.step, TILING.width], 0, tl.float32, sums)
        grad_q = warpgroup_mma(
            exchanged.permute([1, 0]), keys, grad_q, use_acc=False, is_async=True
        )
        grad_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)
        grad_q, grad_v, p = warpgroup_mma_wait(1, [grad_q, grad_v, p])
        add_to_sums(queries.sums_ptr + first.to(tl.int64) * TILING.width, grad_q, TILING)
        grad_k, grad_scores = warpgroup_mma_wait(0, [grad_k, grad_scores])
        ring.barrier()
        _fill(stages, stage, queries, ahead, step + TILING.stages < walk.steps)
    ring.close_barriers(filled, TILING)
    return grad_k, grad_v
