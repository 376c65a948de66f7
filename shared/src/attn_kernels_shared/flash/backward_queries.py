"""The queries' half of a backward that repeats: a block of queries meets key tiles, for grad_q.

Two of its three products repeat those of the keys' half. In return no program adds to another's
rows, so there are no fp32 sums and no order that differs from run to run.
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
from . import pieces, ring
from .keys import Keys, allocate_keys, load_keys, open_keys, refill_keys
from .mask import fetch_mask, needs_mask, zero_masked
from .registers import finite, product_layout, zeros
from .score import score, score_slope
from .walk import AnyWalk, position


@triton.jit
def differentiate_queries(
    q: tl.tensor,
    grad_out: tl.tensor,
    statistics: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    softcap: tl.tensor = None,
) -> tl.tensor:
    """Return grad_q without the softmax's scale, for q and `grad_out` from `fetch`.

    `statistics` are the rows' lse and delta. Masked keys and values may hold anything, if a
    `Marked` walk says that the keys are spoilt. If the tiling has a tail, q and grad_q are pairs.
    """
    scoring = Scoring(log2_scale * LN_2, softcap)
    TAIL: tl.constexpr = TILING.tail
    grad_q: tl.tuple = (zeros(TILING),)  # [queries, width]
    if TILING.tail_dim:
        grad_q = grad_q[0], zeros(TAIL)
    else:
        q = (q,)
    if TILING.gluon:
        grad_q = _in_gluon(q, grad_out, grad_q, statistics, keys, walk, log2_scale, scoring, TILING)
    else:
        lse, delta = statistics
        for step in range(walk.steps):
            first = position(walk, step, TILING)
            mask = fetch_mask(walk, step, first, TILING)
            k, v = load_keys(keys, first, TILING)
            products, grad_p = tl.dot(q[0], k[0].T), tl.dot(grad_out, v.T)  # [queries, keys]
            if TILING.tail_dim:
                products = tl.dot(q[1], k[1].T, products)
            p = tl.exp2(score(products, scoring) * log2_scale - lse[:, None])
            grad_scores = p * (grad_p - delta[:, None]) * score_slope(products, scoring)
            grad_scores = zero_masked(grad_scores, mask, TILING).to(v.dtype)
            head = tl.dot(grad_scores, finite(k[0]), grad_q[0])
            if TILING.tail_dim:
                grad_q = head, tl.dot(grad_scores, finite(k[1]), grad_q[1])
            else:
                grad_q = (head,)
    if TILING.tail_dim == 0:
        grad_q = grad_q[0]
    return grad_q


@gluon.jit
def _in_gluon(
    q: tl.tuple,
    grad_out: tl.tensor,
    grad_q: tl.tuple,
    statistics: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tl.tuple:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
    all_k, all_v, filled = stages
    own_q, own_grad_out = [ring.own(part) for part in q], ring.own(grad_out)
    lse = gl.convert_layout(statistics[0], gl.SliceLayout(1, pairs))
    delta = gl.convert_layout(statistics[1], gl.SliceLayout(1, pairs))
    ring.publish()
    totals, tail = pieces.cut(grad_q[0], TILING), grad_q[len(grad_q) - 1]

    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead, zero = position(walk, step + TILING.stages - 1, TILING), ring.hidden_zero(first)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [ring.tile_in(tiles, stage) for tiles in all_k]  # [keys, width], and any tail
        v = ring.tile_in(all_v, stage)
        if walk.spoilt if TILING.marked else needs_mask(mask, TILING):
            for i in gl.static_range(len(k)):  # a NaN that counts is in the query's lse too
                k[i].store(finite(ring.read(k[i])))
            ring.publish()
        products = ring.start_product([room.index(zero) for room in own_q], k, pairs, TILING.dim)
        grad_p = ring.start_product((own_grad_out.index(zero),), (v,), pairs, TILING.values.dim)
        refill_keys(stages, keys, walk, step, ahead, TILING)

        products = warpgroup_mma_wait(1, [products])  # [queries, keys]
        p = tl.exp2(score(products, scoring) * log2_scale - lse[:, None])
        grad_p, p = warpgroup_mma_wait(0, [grad_p, p])
        grad_scores = p * (grad_p - delta[:, None]) * score_slope(products, scoring)
        grad_scores = ring.as_operand(zero_masked(grad_scores.to(v.dtype), mask, TILING), totals[0])
        totals = pieces.finished(pieces.start_adding(grad_scores, k[0], totals), grad_scores)
        if TILING.tail_dim:
            tail = warpgroup_mma(ring.as_operand(grad_scores, tail), k[1], tail)
    ring.close_barriers(filled, TILING)
    head = pieces.joined(totals, TILING)
    return (head, tail) if TILING.tail_dim else (head,)
