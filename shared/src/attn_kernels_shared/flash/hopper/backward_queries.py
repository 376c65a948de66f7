"""The loop for grad_q in a split backward. The exponentials run under its second product."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from ...tile_ops import finite, smem
from ...tile_ops.registers import product_layout
from ...tile_ops.waiting import await_products
from ...triton_tools.scoring import KernelScoring, probabilities, score_gradients
from ..masks import fetch_mask, needs_mask, zero_masked
from ..masks.ranges import AnyWalk, position
from ..operands import Keys
from ..step import (
    Place,
    locate,
)
from . import pieces
from .stages import allocate_keys, open_keys, refill_keys


@gluon.jit
def backward_queries(
    q: tl.tuple,
    grad_out: tl.tensor,
    grad_q: tl.tuple,
    statistics: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tuple:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
    all_k, all_v, filled = stages
    own_q, own_grad_out = [smem.buffer_of(part) for part in q], smem.buffer_of(grad_out)
    lse = gl.convert_layout(statistics[0], gl.SliceLayout(1, pairs))
    delta = gl.convert_layout(statistics[1], gl.SliceLayout(1, pairs))
    smem.fence()
    totals, tail = pieces.cut(grad_q[0], TILING), grad_q[len(grad_q) - 1]

    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead, zero = position(walk, step + TILING.stages - 1, TILING), smem.hidden_zero(first)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [smem.tile_in(tiles, stage) for tiles in all_k]  # [keys, width], and any tail
        v = smem.tile_in(all_v, stage)
        if walk.has_nonfinite if TILING.bit_mask else needs_mask(mask, TILING):
            for i in gl.static_range(len(k)):  # a NaN that counts is in the query's lse too
                k[i].store(finite(smem.read(k[i])))
            smem.fence()
        products = smem.start_product(
            [buffer.index(zero) for buffer in own_q], k, pairs, TILING.dim
        )
        grad_p = smem.start_product((own_grad_out.index(zero),), (v,), pairs, TILING.values.dim)
        refill_keys(stages, keys, walk, step, ahead, TILING)

        products = await_products(1, [products])  # [queries, keys]
        at = locate(products, scoring, place, first, False, TILING)
        p = probabilities(products, lse[:, None], scoring, at)
        grad_p, p = await_products(0, [grad_p, p])
        grad_scores = score_gradients(p, grad_p, delta[:, None], products, scoring, at)
        grad_scores = smem.as_operand(zero_masked(grad_scores.to(v.dtype), mask, TILING), totals[0])
        totals = pieces.finished(pieces.start_adding(grad_scores, k[0], totals), grad_scores)
        if TILING.tail_dim:
            tail = warpgroup_mma(smem.as_operand(grad_scores, tail), k[1], tail)
    smem.close_barriers(filled, TILING)
    head = pieces.joined(totals, TILING)
    return (head, tail) if TILING.tail_dim else (head,)
