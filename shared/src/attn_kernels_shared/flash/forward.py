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
from ..triton_tools.addressing import load_tile
from ..triton_tools.softmax import (
    LN_2,
    NO_SCORE,
    exponentiate,
    needed_guard,
    normalise,
    softmax_step,
)
from . import ring
from .mask import apply_mask, fetch_mask, needs_mask
from .registers import finite, nan_where_spoilt, product_layout, zeros
from .score import score
from .walk import AnyWalk, position


@triton.jit
def attend(
    q: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    batch: tl.tensor,
    kv_head: tl.tensor,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
    softcap: tl.tensor = None,
    ONE_PASS: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the fp32 output and lse, for q from `fetch`.

    If the tiling has a tail, q and `k_desc` are pairs. v must be finite even where it is masked,
    unless the walk is `Marked` and says that it is spoilt.

    In Gluon, the guard against huge scores costs up to a tenth, so only a second pass has it, which
    runs if the first needed it. `ONE_PASS` is for a kernel that has no registers to spare for that.
    """
    if TILING.tail_dim == 0:
        q, k_desc = (q,), (k_desc,)
    source = k_desc, v_desc, batch, kv_head
    scoring = Scoring(log2_scale * LN_2, softcap)
    if TILING.gluon:
        return _in_gluon(q, source, walk, log2_scale, scoring, TILING, ONE_PASS)
    else:
        return _in_triton(q, source, walk, log2_scale, scoring, TILING)


@triton.jit
def _mended(k: tl.tensor, v: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move NaN from values, which a masked pair multiplies by zero, to keys, which it drops."""
    return (k + nan_where_spoilt(v)[:, None]).to(k.dtype), finite(v)


@triton.jit
def _in_triton(
    q: tl.tuple,
    source: tl.tuple,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    k_descs, v_desc, batch, kv_head = source
    row_max = tl.full([TILING.rows], NO_SCORE, tl.float32)
    row_sum = tl.full([TILING.rows], 0, tl.float32)
    VALUES: tl.constexpr = TILING.values
    total = zeros(VALUES)  # [queries, value width]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        k = load_tile(k_descs[0], batch, kv_head, first, 0)  # [keys, width]
        v = load_tile(v_desc, batch, kv_head, first, 0)
        if TILING.marked:
            k, v = _mended(k, v)
        products = tl.dot(q[0], k.T)  # [queries, keys]
        if TILING.tail_dim:
            k_tail = load_tile(k_descs[1], batch, kv_head, first, TILING.width)
            products = tl.dot(q[1], k_tail.T, products)
        scores = score(products, scoring)
        if needs_mask(mask, TILING):
            scores = apply_mask(scores, -float("inf"), mask, TILING)
        p, decay, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
        total = tl.dot(p.to(v.dtype), v, total * decay[:, None])
    return normalise(total, log2_scale, row_max, row_sum)


@gluon.jit
def _fill(
    stages: tl.tuple,
    stage: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    wanted: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    keys, values, filled = stages
    k_descs, v_desc, batch, kv_head = source
    arrived, at = filled.index(stage), (batch, kv_head, first)
    mbarrier.expect(arrived, TILING.stage_bytes, wanted)
    ring.start_tile(k_descs, at, arrived, keys, stage, wanted)
    ring.start_tile((v_desc,), at, arrived, (values,), stage, wanted)


@gluon.jit
def _start(rings: tl.tuple, source: tl.tuple, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Open the stages, and start filling them with the walk's first tiles."""
    stages = rings[0], rings[1], ring.open_barriers(TILING)
    for early in gl.static_range(tl.constexpr(TILING.stages)):
        _fill(stages, early, source, position(walk, early, TILING), early < walk.steps, TILING)
    return stages


@gluon.jit
def _in_gluon(
    q: tl.tuple,
    source: tl.tuple,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
    ONE_PASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rings = [ring.allocate(desc, TILING) for desc in source[0]], ring.allocate(source[1], TILING)
    stages = _start(rings, source, walk, TILING)
    queries = [ring.share(part) for part in q]
    total, row_max, row_sum = _pass(
        queries, stages, source, walk, log2_scale, scoring, TILING, GUARD=ONE_PASS
    )
    if not ONE_PASS:  # noqa: SIM102 (the outer condition is decided when compiling)
        if needed_guard(total, log2_scale, row_max):
            stages = _start(rings, source, walk, TILING)
            total, row_max, row_sum = _pass(
                queries, stages, source, walk, log2_scale, scoring, TILING, GUARD=True
            )
    return normalise(total, log2_scale, row_max, row_sum)


@gluon.jit
def _lane_sums(p: tl.tensor) -> tl.tensor:
    """Sum each row within the four lanes that hold it, with no exchange: `[rows,4]`."""
    return tl.sum(tl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def _pass(
    queries: tl.tuple,
    stages: tl.tuple,
    source: tl.tuple,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
    GUARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    outputs: tl.constexpr = product_layout(TILING.values.width, TILING.warps)
    own_rows: tl.constexpr = gl.SliceLayout(1, outputs)
    operand: tl.constexpr = gl.DotOperandLayout(0, outputs, k_width=2)
    keys, values, filled = stages
    ring.publish()

    row_max = gl.full([TILING.rows], NO_SCORE, tl.float32, gl.SliceLayout(1, pairs))
    sums = _lane_sums(gl.full([TILING.rows, TILING.step], 0, tl.float32, pairs))
    sum_rows: tl.constexpr = gl.SliceLayout(1, sums.type.layout)
    VALUES: tl.constexpr = TILING.values
    total = zeros(VALUES)  # [queries, value width]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead = position(walk, step + TILING.stages, TILING)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [ring.tile_in(tiles, stage) for tiles in keys]  # [keys, width], and any tail
        v = ring.tile_in(values, stage)
        if TILING.marked:  # noqa: SIM102 (the outer condition is decided when compiling)
            if walk.spoilt:
                mended_k, mended_v = _mended(ring.read(k[0]), ring.read(v))
                k[0].store(mended_k)
                v.store(mended_v)
                ring.publish()
        products = ring.start_product(queries, k, pairs)  # [queries, keys]
        scores = score(warpgroup_mma_wait(0, [products]), scoring)
        if needs_mask(mask, TILING):
            scores = apply_mask(scores, -float("inf"), mask, TILING)
        p, decay, row_max = exponentiate(scores, log2_scale, row_max, GUARD)
        total *= gl.convert_layout(decay, own_rows)[:, None]
        rounded = gl.convert_layout(p.to(v.dtype), operand)
        total = warpgroup_mma(rounded, v, total, is_async=True)
        # Before the product, this would spill.
        sums = sums * gl.convert_layout(decay, sum_rows)[:, None] + _lane_sums(p)
        total, rounded = warpgroup_mma_wait(0, [total, rounded])
        ring.barrier()
        _fill(stages, stage, source, ahead, step + TILING.stages < walk.steps, TILING)
    ring.close_barriers(filled, TILING)
    return total, gl.convert_layout(row_max, own_rows), gl.convert_layout(tl.sum(sums, 1), own_rows)
