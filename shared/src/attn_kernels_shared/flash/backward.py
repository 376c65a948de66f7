"""The backward loop: a block of keys meets the query tiles of a walk, in five products.

Scores are held as [keys, queries], so that p and grad_scores feed grad_v and grad_k from the
registers. grad_q is added to fp32 sums, in an order that differs from run to run. An `ordered`
tiling leaves it out. The gradients of q and k come out without the softmax's scale.

A Gluon tiling with more rows than its warps hold at once runs the loop of `backward_halves.py`.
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
from . import ring, staging
from .backward_halves import in_halves
from .mask import apply_mask, fetch_mask, needs_mask, zero_masked
from .queries import Queries, load_queries, open_queries, refill_queries
from .registers import finite, product_layout
from .score import score, score_slope
from .sums import add_to_sums
from .walk import AnyWalk, position, positions


@triton.jit
def differentiate(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    softcap: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the walk's share to the queries' sums, and return `grad_k` and `grad_v` with theirs.

    k and v come from `fetch`. What is not finite in them counts as zero, so that it reaches only
    the queries that see it, through their statistics. If the tiling has a tail, k and `grad_k` are
    pairs.
    """
    scoring = Scoring(log2_scale * LN_2, softcap)
    if TILING.tail_dim == 0:
        k, grad_k = (k,), (grad_k,)
    if TILING.gluon and TILING.rows > 16 * TILING.warps:
        grad_k, grad_v = in_halves(k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING)
    elif TILING.gluon:
        grad_k, grad_v = _in_gluon(k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING)
    else:
        k, v = [finite(part) for part in k], finite(v)
        grad_k, grad_v = _in_triton(
            k, v, grad_k, grad_v, queries, walk, log2_scale, scoring, TILING
        )
    if TILING.tail_dim == 0:
        grad_k = grad_k[0]
    return grad_k, grad_v


@triton.jit
def _probabilities(
    products: tl.tensor,
    lse: tl.tensor,
    mask: tl.tuple,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tl.tensor:
    """A bit mask is applied at once, which frees the registers that hold its words."""
    p = tl.exp2(score(products, scoring) * log2_scale - lse[None, :])  # [keys, queries]
    if TILING.marked:
        p = zero_masked(p, mask, TILING)
    return p


@triton.jit
def _softmax_gradient(
    p: tl.tensor,
    products: tl.tensor,
    grad_p: tl.tensor,
    delta: tl.tensor,
    mask: tl.tuple,
    scoring: Scoring,
    dtype: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    grad_scores = p * (grad_p - delta[None, :]) * score_slope(products, scoring)
    if TILING.marked:  # a masked pair's grad_p may have overflowed
        grad_scores = tl.where(p == 0, 0.0, grad_scores)
    else:
        if TILING.gluon and TILING.ordered:  # halves the mask's cost, but slows a loop that adds
            p, grad_scores = p.to(dtype), grad_scores.to(dtype)
        if needs_mask(mask, TILING):
            p = apply_mask(p, 0.0, mask, TILING)
            grad_scores = apply_mask(grad_scores, 0.0, mask, TILING)
    return p, grad_scores


@triton.jit
def _in_triton(
    k: tl.tuple,
    v: tl.tensor,
    grad_k: tl.tuple,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        q, grad_out, lse, delta = load_queries(queries, first, TILING)  # q: [queries, width]
        products, grad_p = tl.dot(k[0], q[0].T), tl.dot(v, grad_out.T)  # [keys, queries]
        if TILING.tail_dim:
            products = tl.dot(k[1], q[1].T, products)
        p = _probabilities(products, lse, mask, log2_scale, scoring, TILING)
        p, grad_scores = _softmax_gradient(
            p, products, grad_p, delta, mask, scoring, v.dtype, TILING
        )
        grad_scores, row = grad_scores.to(v.dtype), first.to(tl.int64)
        grad_v = tl.dot(p.to(v.dtype), grad_out, grad_v)
        if not TILING.ordered:
            add_to_sums(queries.sums_ptr + row * TILING.width, tl.dot(grad_scores.T, k[0]), TILING)
        if TILING.tail_dim:
            grad_k = tl.dot(grad_scores, q[0], grad_k[0]), tl.dot(grad_scores, q[1], grad_k[1])
            if not TILING.ordered:
                grad_q_tail = tl.dot(grad_scores.T, k[1])
                add_to_sums(queries.tail_sums_ptr + row * TILING.tail_width, grad_q_tail, TILING)
        else:
            grad_k = (tl.dot(grad_scores, q[0], grad_k[0]),)  # [keys, width]
    return grad_k, grad_v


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
def _in_gluon(
    k: tl.tuple,
    v: tl.tensor,
    grad_k: tl.tuple,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps, TILING.groups)
    columns: tl.constexpr = gl.SliceLayout(0, pairs)
    stages = open_queries(queries, walk, TILING)
    all_q, all_grad_out, all_lse, all_delta, filled = stages
    own_k, own_v = [ring.own(finite(part)) for part in k], ring.own(finite(v))
    # grad_q sums over all the keys, so the warp groups exchange their grad_scores. Where they
    # divide the channels, each needs the others' p too.
    exchange = ring.room(TILING.rows, TILING.step, v.dtype)
    if TILING.groups > 1:
        p_exchange = ring.room(TILING.rows, TILING.step, v.dtype)
    STAGED: tl.constexpr = TILING.tail_dim > 0 and not TILING.ordered
    if STAGED:
        staged = staging.allocate(4 * TILING.step * (TILING.width + TILING.tail_width))
    ring.publish()

    coming = positions(walk, 0, TILING)
    for step in range(walk.steps):
        first, ahead = coming
        zero = ring.hidden_zero(first)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        keys, exchanged = [room.index(zero) for room in own_k], exchange.index(zero)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q = [ring.tile_in(tiles, stage) for tiles in all_q]  # [queries, width], and any tail
        grad_out = ring.tile_in(all_grad_out, stage)
        if TILING.marked:  # noqa: SIM102 (the outer condition is decided when compiling)
            if walk.spoilt:
                for i in gl.static_range(len(q)):
                    q[i].store(finite(ring.read(q[i])))
                grad_out.store(finite(ring.read(grad_out)))
                ring.publish()
        products = ring.start_product(keys, q, pairs, TILING.dim)  # [keys, queries]
        grad_p = ring.start_product((own_v.index(zero),), (grad_out,), pairs, TILING.values.dim)
        refill_queries(stages, queries, walk, step, ahead, TILING)
        coming = positions(walk, step + 1, TILING)
        products, grad_p = warpgroup_mma_wait(0, [products, grad_p])
        lse = all_lse.index(stage).load(columns)
        if not TILING.marked:
            delta = all_delta.index(stage).load(columns)
        p = _probabilities(products, lse, mask, log2_scale, scoring, TILING)
        if TILING.marked:  # not earlier, since the mask's words take its registers
            delta = all_delta.index(stage).load(columns)
        p, grad_scores = _softmax_gradient(
            p, products, grad_p, delta, mask, scoring, v.dtype, TILING
        )

        # Adding to the sums stalls the warps, so each order leaves products running under it.
        row = first.to(tl.int64)
        if TILING.ordered and TILING.groups > 1:
            p_exchange.index(zero).store(p.to(v.dtype))
            exchanged.store(grad_scores.to(v.dtype))
            ring.publish()
            grad_v = warpgroup_mma(p_exchange.index(zero), grad_out, grad_v)
            grad_k = (warpgroup_mma(exchanged, q[0], grad_k[0]),)
        elif TILING.ordered:
            p, grad_scores = p.to(v.dtype), grad_scores.to(v.dtype)
            grad_v = warpgroup_mma(ring.as_operand(p, grad_v), grad_out, grad_v)
            running = warpgroup_mma(ring.as_operand(grad_scores, grad_k[0]), q[0], grad_k[0])
            if TILING.tail_dim:
                grad_scores = ring.as_operand(grad_scores, grad_k[1])
                grad_k = running, warpgroup_mma(grad_scores, q[1], grad_k[1])
            else:
                grad_k = (running,)
        elif TILING.groups > 1:
            p_exchange.index(zero).store(p.to(v.dtype))
            exchanged.store(grad_scores.to(v.dtype))
            ring.publish()
            grad_q = _start_grad_q(exchanged, keys[0], TILING)
            grad_v = warpgroup_mma(p_exchange.index(zero), grad_out, grad_v, is_async=True)
            running = warpgroup_mma(exchanged, q[0], grad_k[0], is_async=True)
            grad_q = warpgroup_mma_wait(2, [grad_q])
            add_to_sums(queries.sums_ptr + row * TILING.width, grad_q, TILING)
            running, grad_v = warpgroup_mma_wait(0, [running, grad_v])
            grad_k = (running,)
        elif STAGED:  # the tail goes first, so that p is freed before the rest needs registers
            staging.wait()
            p = ring.as_operand(p.to(v.dtype), grad_v)
            grad_v = warpgroup_mma(p, grad_out, grad_v, is_async=True)
            exchanged.store(grad_scores.to(v.dtype))
            ring.publish()
            grad_q_tail = _start_grad_q(exchanged, keys[1], TILING)
            grad_v, p = warpgroup_mma_wait(1, [grad_v, p])
            grad_q = _start_grad_q(exchanged, keys[0], TILING)
            grad_q_tail = warpgroup_mma_wait(1, [grad_q_tail])
            tail_ptr = queries.tail_sums_ptr + row * TILING.tail_width
            staging.add(tail_ptr, grad_q_tail, staged + 4 * TILING.step * TILING.width, TILING)
            running = warpgroup_mma(exchanged, q[0], grad_k[0], is_async=True)
            running_tail = warpgroup_mma(exchanged, q[1], grad_k[1], is_async=True)
            grad_q = warpgroup_mma_wait(2, [grad_q])
            staging.add(queries.sums_ptr + row * TILING.width, grad_q, staged, TILING)
            grad_k = warpgroup_mma_wait(0, [running, running_tail])
        else:
            p = ring.as_operand(p.to(v.dtype), grad_v)
            grad_v = warpgroup_mma(p, grad_out, grad_v, is_async=True)
            grad_scores = ring.as_operand(grad_scores.to(v.dtype), grad_k[0])
            exchanged.store(grad_scores)
            ring.publish()
            grad_q = _start_grad_q(exchanged, keys[0], TILING)
            running = warpgroup_mma(grad_scores, q[0], grad_k[0], is_async=True)
            grad_q, grad_v, p = warpgroup_mma_wait(1, [grad_q, grad_v, p])
            add_to_sums(queries.sums_ptr + row * TILING.width, grad_q, TILING)
            running, grad_scores = warpgroup_mma_wait(0, [running, grad_scores])
            grad_k = (running,)
    if STAGED:
        staging.wait()
    ring.close_barriers(filled, TILING)
    return grad_k, grad_v
