"""The forward loop: a block of queries attends to the key tiles of a walk, under one softmax.

It is one pass with a running maximum, so its time does not depend on the scores, and a key that
dominates its row has a weight of exactly 1.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from ..references.score import Scoring
from ..triton_tools.softmax import LN_2, NO_SCORE, exponentiate, normalise, softmax_step
from . import pieces, ring
from .keys import Keys, allocate_keys, load_keys, open_keys, refill_keys
from .mask import apply_mask, fetch_mask, needs_mask
from .registers import along, finite, nan_where_spoilt, product_layout, zeros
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
) -> tuple[tl.tensor, tl.tensor]:
    """Return the fp32 output and lse, for q from `fetch`.

    If the tiling has a tail, q and `k_desc` are pairs. v must be finite even where it is masked,
    unless the walk is `Marked` and says that it is spoilt.
    """
    if TILING.tail_dim == 0:
        q, k_desc = (q,), (k_desc,)
    keys = Keys(k_desc, v_desc, batch, kv_head, kv_head)
    scoring, softmax = Scoring(log2_scale * LN_2, softcap), open_softmax(TILING)
    if TILING.gluon:
        stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
        q = [ring.own(part) for part in q]
        ring.publish()
        softmax = _in_gluon(softmax, q, stages, keys, walk, log2_scale, scoring, TILING)
    else:
        softmax = _in_triton(softmax, q, keys, walk, log2_scale, scoring, TILING)
    total, row_max, row_sum = close_softmax(softmax, TILING)
    return normalise(total, log2_scale, row_max, row_sum)


@triton.jit
def accumulate(
    softmax: tl.tuple,
    q: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """`attend`'s loop alone: carry a softmax on over a walk, for q's parts from `hold`.

    Cutting a walk into several changes no bit of the result.
    """
    scoring = Scoring(log2_scale * LN_2, None)
    if TILING.gluon:
        stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
        ring.publish()
        return _in_gluon(softmax, q, stages, keys, walk, log2_scale, scoring, TILING)
    else:
        return _in_triton(softmax, q, keys, walk, log2_scale, scoring, TILING)


@triton.jit
def open_softmax(TILING: tl.constexpr) -> tl.tuple:
    """A softmax over no keys yet."""
    VALUES: tl.constexpr = TILING.values
    if TILING.gluon:
        pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
        row_max = gl.full([TILING.rows], NO_SCORE, tl.float32, gl.SliceLayout(1, pairs))
        sums = _lane_sums(gl.full([TILING.rows, TILING.step], 0, tl.float32, pairs))
    else:
        row_max = tl.full([TILING.rows], NO_SCORE, tl.float32)
        sums = tl.full([TILING.rows], 0, tl.float32)
    return zeros(VALUES), row_max, sums


@triton.jit
def close_softmax(softmax: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """Return the weighted sum of the values, `row_max` and `row_sum`."""
    total, row_max, row_sum = softmax
    if TILING.gluon:
        own_rows: tl.constexpr = gl.SliceLayout(1, total.type.layout)
        row_max = gl.convert_layout(row_max, own_rows)
        row_sum = gl.convert_layout(tl.sum(row_sum, 1), own_rows)
    return total, row_max, row_sum


@triton.jit
def _move_nan_to_keys(k: tl.tensor, v: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move NaN from values, which a masked pair multiplies by zero, to keys, which it drops."""
    return (k + nan_where_spoilt(v)[:, None]).to(k.dtype), finite(v)


@triton.jit
def _in_triton(
    softmax: tl.tuple,
    q: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tl.tuple:
    total, row_max, row_sum = softmax  # [queries, value width], [queries], [queries]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        parts, v = load_keys(keys, first, TILING)
        k = parts[0]  # [keys, width]
        if TILING.marked:
            k, v = _move_nan_to_keys(k, v)
        products = tl.dot(q[0], k.T)  # [queries, keys]
        if TILING.tail_dim:
            products = tl.dot(q[1], parts[1].T, products)
        scores = score(products, scoring)
        if needs_mask(mask, TILING):
            scores = apply_mask(scores, -float("inf"), mask, TILING)
        p, decay, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
        total = tl.dot(p.to(v.dtype), v, total * decay[:, None])
    return total, row_max, row_sum


@gluon.jit
def _lane_sums(p: tl.tensor) -> tl.tensor:
    """Sum each row within the four lanes that hold it, with no exchange: `[rows,4]`."""
    return tl.sum(tl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def _in_gluon(
    softmax: tl.tuple,
    q: tl.tuple,
    stages: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    log2_scale: tl.tensor,
    scoring: Scoring,
    TILING: tl.constexpr,
) -> tl.tuple:
    total, row_max, sums = softmax  # [queries, value width], [queries], [queries, 4]
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    VALUES: tl.constexpr = TILING.values
    sum_rows: tl.constexpr = gl.SliceLayout(1, sums.type.layout)
    all_k, all_v, filled = stages
    queries, totals = [room.index(0) for room in q], pieces.cut(total, VALUES)
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        ahead = position(walk, step + TILING.stages - 1, TILING)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [ring.tile_in(tiles, stage) for tiles in all_k]  # [keys, width], and any tail
        v = ring.tile_in(all_v, stage)
        if TILING.marked:  # noqa: SIM102 (the outer condition is decided when compiling)
            if walk.spoilt:
                new_k, new_v = _move_nan_to_keys(ring.read(k[0]), ring.read(v))
                k[0].store(new_k)
                v.store(new_v)
                ring.publish()
        products = ring.start_product(queries, k, pairs, TILING.dim)  # [queries, keys]
        refill_keys(stages, keys, walk, step, ahead, TILING)
        scores = score(warpgroup_mma_wait(0, [products]), scoring)
        if needs_mask(mask, TILING):
            scores = apply_mask(scores, -float("inf"), mask, TILING)

        p, decay, row_max = exponentiate(scores, log2_scale, row_max)
        totals = [x * along(0, decay, x, TILING)[:, None] for x in totals]
        sums *= gl.convert_layout(decay, sum_rows)[:, None]
        rounded = ring.as_operand(p.to(v.dtype), totals[0])
        running = pieces.start_adding(rounded, v, totals)
        sums += _lane_sums(p)  # before the product, this would spill
        totals = pieces.finished(running, rounded)
    ring.close_barriers(filled, TILING)
    return pieces.joined(totals, VALUES), row_max, sums
