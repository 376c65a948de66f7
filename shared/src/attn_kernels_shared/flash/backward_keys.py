"""The backward loop for a kernel that holds its keys, and meets their queries in several walks.

It has four products, and leaves grad_q to `backward_queries.py`. With the registers that this
saves, the exponentials and the softmax's gradient each run under a product.

Its accumulators are not cut into `pieces`: ptxas would then run the products one by one.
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
from .mask import fetch_mask, zero_masked
from .queries import Queries, load_queries, open_queries, refill_queries
from .registers import product_layout
from .score import score, score_slope
from .walk import AnyWalk, position


@triton.jit
def differentiate_keys(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    GRAD_K: tl.constexpr = True,
    GRAD_V: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `grad_k`, without the softmax's scale, and `grad_v`, with the walk's share added.

    k and v come from `hold`. A gradient that is not wanted costs nothing, and v serves only grad_k.
    """
    scoring = Scoring(log2_scale * LN_2, None)
    if TILING.gluon:
        return _in_gluon(
            k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING, GRAD_K, GRAD_V
        )
    else:
        for step in range(walk.steps):
            first = position(walk, step, TILING)
            mask = fetch_mask(walk, step, first, TILING)
            q, grad_out, lse, delta = load_queries(queries, first, TILING)
            products = tl.dot(k, q[0].T)  # [keys, queries]
            p = tl.exp2(score(products, scoring) * log2_scale - lse[None, :])
            if GRAD_V:
                grad_v = tl.dot(zero_masked(p, mask, TILING).to(k.dtype), grad_out, grad_v)
            if GRAD_K:
                grad_p = tl.dot(v, grad_out.T)
                grad_scores = p * (grad_p - delta[None, :]) * score_slope(products, scoring)
                grad_k = tl.dot(zero_masked(grad_scores, mask, TILING).to(k.dtype), q[0], grad_k)
        return grad_k, grad_v


@gluon.jit
def _in_gluon(
    k: gl.shared_memory_descriptor,
    v: gl.shared_memory_descriptor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
    GRAD_K: tl.constexpr,
    GRAD_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    columns: tl.constexpr = gl.SliceLayout(0, pairs)
    stages = open_queries(queries, walk, TILING)
    all_q, all_grad_out, all_lse, all_delta, filled = stages
    ring.publish()

    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead, zero = position(walk, step + TILING.stages - 1, TILING), ring.hidden_zero(first)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q = ring.tile_in(all_q[0], stage)  # [queries, width]
        grad_out = ring.tile_in(all_grad_out, stage)
        products = ring.start_product((k.index(zero),), (q,), pairs, TILING.dim)  # [keys, queries]
        if GRAD_K:
            grad_p = ring.start_product((v.index(zero),), (grad_out,), pairs, TILING.dim)
        refill_queries(stages, queries, walk, step, ahead, TILING)

        lse = all_lse.index(stage).load(columns)
        products = warpgroup_mma_wait(1 if GRAD_K else 0, [products])
        p = tl.exp2(score(products, scoring) * log2_scale - lse[None, :])
        if GRAD_V:
            rounded = ring.as_operand(zero_masked(p, mask, TILING).to(q.dtype), grad_v)
            grad_v = warpgroup_mma(rounded, grad_out, grad_v, is_async=True)
        if GRAD_K:
            delta = all_delta.index(stage).load(columns)
            grad_p = warpgroup_mma_wait(1 if GRAD_V else 0, [grad_p])
            grad_scores = p * (grad_p - delta[None, :]) * score_slope(products, scoring)
            grad_scores = ring.as_operand(
                zero_masked(grad_scores, mask, TILING).to(q.dtype), grad_k
            )
            grad_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)
            grad_k, grad_scores = warpgroup_mma_wait(0, [grad_k, grad_scores])
        if GRAD_V:
            grad_v, rounded = warpgroup_mma_wait(0, [grad_v, rounded])
    ring.close_barriers(filled, TILING)
    return grad_k, grad_v
