"""The forward loop: a block of queries attends to the key tiles of a walk, under one softmax."""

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
from ..triton_tools.softmax import LN_2, NO_SCORE, exponentiate, normalise, softmax_step
from . import ring
from .registers import product_layout, zeros
from .score import score
from .walk import Walk, is_ragged, masked, position, visible


@triton.jit
def attend(
    q: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    batch: tl.tensor,
    kv_head: tl.tensor,
    walk: Walk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    softcap: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the fp32 output and lse, for q from `fetch`. v must be finite, even where masked."""
    source = k_desc, v_desc, batch, kv_head
    scoring = Scoring(log2_scale * LN_2, softcap)
    if TILING.gluon:
        return _in_gluon(q, source, walk, log2_scale, scoring, TILING)
    else:
        return _in_triton(q, source, walk, log2_scale, scoring, TILING)


@triton.jit
def _in_triton(
    q: tl.tensor,
    source: tl.tuple,
    walk: Walk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k_desc, v_desc, batch, kv_head = source
    row_max = tl.full([TILING.rows], NO_SCORE, tl.float32)
    row_sum = tl.full([TILING.rows], 0, tl.float32)
    total = zeros(TILING)  # [queries, width]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        k = k_desc.load([batch, kv_head, first, 0]).reshape(TILING.step, TILING.width)
        v = v_desc.load([batch, kv_head, first, 0]).reshape(TILING.step, TILING.width)
        scores = score(tl.dot(q, k.T), scoring)  # [queries, keys]
        if is_ragged(walk, first, TILING):
            scores = tl.where(visible(walk, first, TILING), scores, -float("inf"))
        p, decay, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
        total = tl.dot(p.to(q.dtype), v, total * decay[:, None])
    return normalise(total, log2_scale, row_max, row_sum)


@gluon.jit
def _fill(
    stages: tl.tuple, stage: tl.tensor, source: tl.tuple, first: tl.tensor, wanted: tl.tensor
) -> None:
    keys, values, filled = stages
    k_desc, v_desc, batch, kv_head = source
    arrived = filled.index(stage)
    mbarrier.expect(arrived, 2 * k_desc.block_type.nbytes, wanted)
    ring.start_copy(k_desc, [batch, kv_head, first, 0], arrived, keys.index(stage), wanted)
    ring.start_copy(v_desc, [batch, kv_head, first, 0], arrived, values.index(stage), wanted)


@gluon.jit
def _in_gluon(
    q: tl.tensor,
    source: tl.tuple,
    walk: Walk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    score_rows: tl.constexpr = gl.SliceLayout(1, pairs)
    outputs: tl.constexpr = product_layout(TILING.width, TILING.warps)
    own_rows: tl.constexpr = gl.SliceLayout(1, outputs)
    operand: tl.constexpr = gl.DotOperandLayout(0, outputs, k_width=2)

    keys, values = ring.allocate(source[0], TILING), ring.allocate(source[1], TILING)
    filled = ring.open_barriers(TILING)
    for early in gl.static_range(tl.constexpr(TILING.stages)):
        first = position(walk, early, TILING)
        _fill((keys, values, filled), early, source, first, early < walk.steps)
    queries = ring.share(q)
    ring.publish()

    row_max = gl.full([TILING.rows], NO_SCORE, tl.float32, score_rows)
    row_sum = gl.full([TILING.rows], 0, tl.float32, score_rows)
    total = zeros(TILING)  # [queries, width]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead = position(walk, step + TILING.stages, TILING)
        stage = step % TILING.stages
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = ring.tile_in(keys, stage).permute([1, 0])  # [width, keys]
        products = gl.full([TILING.rows, TILING.step], 0, tl.float32, pairs)  # [queries, keys]
        products = warpgroup_mma(queries, k, products, use_acc=False, is_async=True)
        scores = score(warpgroup_mma_wait(0, [products]), scoring)
        if is_ragged(walk, first, TILING):
            scores = masked(scores, -float("inf"), walk, first)
        p, decay, row_max = exponentiate(scores, log2_scale, row_max)
        total *= gl.convert_layout(decay, own_rows)[:, None]
        rounded = gl.convert_layout(p.to(q.dtype), operand)
        total = warpgroup_mma(rounded, ring.tile_in(values, stage), total, is_async=True)
        row_sum = row_sum * decay + tl.sum(p, 1)  # before the product, this would spill
        total, rounded = warpgroup_mma_wait(0, [total, rounded])
        ring.barrier()
        _fill((keys, values, filled), stage, source, ahead, step + TILING.stages < walk.steps)
    ring.close_barriers(filled, TILING)
    row_max, row_sum = gl.convert_layout(row_max, own_rows), gl.convert_layout(row_sum, own_rows)
    return normalise(total, log2_scale, row_max, row_sum)
