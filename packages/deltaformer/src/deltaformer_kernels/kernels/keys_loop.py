"""The backward loop for a kernel that holds its keys, and meets their queries in several walks.

It needs no mask, has four products, and leaves grad_q to `backward_queries.py`. With the registers
that this saves, the exponentials and the softmax's gradient each run under a product.

Its accumulators are not cut into `pieces`: ptxas would then run the products one by one.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from .._shared.flash import Place, Queries
from .._shared.flash.hopper.stages import open_queries, refill_queries
from .._shared.flash.masks.ranges import Walk, position
from .._shared.flash.portable import load_queries
from .._shared.flash.step import locate
from .._shared.tile_ops import smem
from .._shared.tile_ops.registers import product_layout
from .._shared.tile_ops.waiting import await_products
from .._shared.triton_tools.scoring import KernelScoring, probabilities, score_gradients


@triton.jit
def differentiate_keys(
    own: tl.tuple,
    grads: tl.tuple,
    queries: Queries,
    walk: Walk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
    GRAD_K: tl.constexpr,
    GRAD_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `grad_k`, without the softmax's scale, and `grad_v`, with the walk's share added.

    `own` is k and v, from `hold`. A gradient that is not wanted costs nothing.
    """
    k, v = own
    grad_k, grad_v = grads
    if TILING.gluon:
        return _in_gluon(
            k, v, grad_k, grad_v, queries, walk, scoring, place, TILING, GRAD_K, GRAD_V
        )
    else:
        for step in range(walk.steps):
            first = position(walk, step, TILING)
            q, grad_out, lse, delta = load_queries(queries, first, TILING)
            products = tl.dot(k, q[0].T)  # [keys, queries]
            at = locate(products, scoring, place, first, True, TILING)
            p = probabilities(products, lse[None, :], scoring, at)
            if GRAD_V:
                grad_v = tl.dot(p.to(k.dtype), grad_out, grad_v)
            if GRAD_K:
                grad_p = tl.dot(v, grad_out.T)
                grad_scores = score_gradients(p, grad_p, delta[None, :], products, scoring, at)
                grad_k = tl.dot(grad_scores.to(k.dtype), q[0], grad_k)
        return grad_k, grad_v


@gluon.jit
def _in_gluon(
    k: gl.shared_memory_descriptor,
    v: gl.shared_memory_descriptor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: Walk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
    GRAD_K: tl.constexpr,
    GRAD_V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    columns: tl.constexpr = gl.SliceLayout(0, pairs)
    stages = open_queries(queries, walk, TILING)
    all_q, all_grad_out, all_lse, all_delta, filled = stages
    smem.fence()

    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead, zero = position(walk, step + TILING.stages - 1, TILING), smem.hidden_zero(first)
        stage = step % TILING.stages
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        q = smem.tile_in(all_q[0], stage)  # [queries, width]
        grad_out = smem.tile_in(all_grad_out, stage)
        products = smem.start_product((k.index(zero),), (q,), pairs, TILING.dim)  # [keys, queries]
        if GRAD_K:
            grad_p = smem.start_product((v.index(zero),), (grad_out,), pairs, TILING.dim)
        refill_queries(stages, queries, walk, step, ahead, TILING)

        lse = all_lse.index(stage).load(columns)
        products = await_products(1 if GRAD_K else 0, [products])
        at = locate(products, scoring, place, first, True, TILING)
        p = probabilities(products, lse[None, :], scoring, at)
        if GRAD_V:
            rounded = smem.as_operand(p.to(q.dtype), grad_v)
            grad_v = warpgroup_mma(rounded, grad_out, grad_v, is_async=True)
        if GRAD_K:
            delta = all_delta.index(stage).load(columns)
            grad_p = await_products(1 if GRAD_V else 0, [grad_p])
            grad_scores = score_gradients(p, grad_p, delta[None, :], products, scoring, at)
            grad_scores = smem.as_operand(grad_scores.to(q.dtype), grad_k)
            grad_k = warpgroup_mma(grad_scores, q, grad_k, is_async=True)
            grad_k, grad_scores = await_products(0, [grad_k, grad_scores])
        if GRAD_V:
            grad_v, rounded = await_products(0, [grad_v, rounded])
    smem.close_barriers(filled, TILING)
    return grad_k, grad_v
