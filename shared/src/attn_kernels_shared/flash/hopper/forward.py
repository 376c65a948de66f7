"""The forward loop. Several programs share a multiprocessor, and hide each other's softmax."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from ...tile_ops import along, shuffled, smem
from ...tile_ops.registers import product_layout
from ...tile_ops.waiting import await_products
from ...triton_tools.scoring import KernelScoring
from .. import fp8
from ..masks import fetch_mask
from ..masks.ranges import AnyWalk, position
from ..operands import AnyKeys
from ..step import (
    Place,
    move_nan_to_keys,
    weights,
)
from . import pieces
from .stages import refill_keys, source_of


@gluon.jit
def lane_sums(p: tl.tensor) -> tl.tensor:
    """Sum each row within the four lanes that hold it, with no exchange: `[rows,4]`."""
    return tl.sum(tl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def forward(
    softmax: tl.tuple,
    q: tl.tuple,
    stages: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
    rounding: tl.tuple,  # in FP8, from `round_queries`
) -> tl.tuple:
    total, row_max, sums = softmax  # [queries, value width], [queries], [queries, 4]
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    summed: tl.constexpr = product_layout(TILING.step, TILING.warps, 1, TILING.itemsize)
    VALUES: tl.constexpr = TILING.values
    sum_rows: tl.constexpr = gl.SliceLayout(1, sums.type.layout)
    all_k, all_v, filled = stages
    totals = pieces.cut(total, VALUES)
    if TILING.q_in_registers:
        unset = gl.full([TILING.rows, TILING.step], 0, tl.float32, pairs)
        queries = smem.as_operand(q[0], unset)
    else:
        queries = [buffer.index(0) for buffer in q]
    if TILING.gathered:  # a list is read a step early, or its latency would delay the copy
        coming = source_of(walk, TILING.stages - 1, TILING)
    unit = 1.0  # in FP8, the totals are kept in the scale of the latest tile of v
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        own: tl.tuple = ()
        if TILING.fp8:
            k_scale, v_scale = fp8.load_scales(keys, first, TILING)
            own = rounding[0] * k_scale, rounding[1]
        ahead = coming if TILING.gathered else source_of(walk, step + TILING.stages - 1, TILING)
        stage, mask = step % TILING.stages, fetch_mask(walk, step, first, TILING)
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [smem.tile_in(tiles, stage) for tiles in all_k]  # [keys, width], and any tail
        v = smem.tile_in(all_v, stage)
        if TILING.bit_mask:  # noqa: SIM102 (the outer condition is decided when compiling)
            if walk.has_nonfinite:
                new_k, new_v = move_nan_to_keys(smem.read(k[0]), smem.read(v))
                k[0].store(new_k)
                v.store(new_v)
                smem.fence()
        if TILING.q_in_registers:
            columns = k[0].permute([1, 0])
            products = warpgroup_mma(queries, columns, unset, use_acc=False, is_async=True)
        else:
            products = smem.start_product(queries, k, summed, 0 if TILING.fp8 else TILING.dim)
        refill_keys(stages, keys, walk, step, ahead, TILING)
        if TILING.gathered:
            coming = source_of(walk, step + TILING.stages, TILING)
        products = gl.convert_layout(await_products(0, [products]), pairs)  # [queries, keys]

        p, decay, row_max = weights(products, row_max, own, scoring, place, first, mask, TILING)
        if TILING.fp8:
            sums = sums * gl.convert_layout(decay, sum_rows)[:, None] + lane_sums(p)
            rounded = shuffled(p).to(v.dtype)
            totals = pieces.add_fp8(
                totals, decay * (unit * fp8.reciprocal(v_scale)), rounded, v, TILING
            )
            unit = v_scale
        else:
            totals = [x * along(0, decay, x, TILING)[:, None] for x in totals]
            sums *= gl.convert_layout(decay, sum_rows)[:, None]
            rounded = smem.as_operand(p.to(v.dtype), totals[0])
            running = pieces.start_adding(rounded, v, totals)
            sums += lane_sums(p)  # before the product, this would spill
            totals = pieces.finished(running, rounded)
    smem.close_barriers(filled, TILING)
    return pieces.joined(totals, VALUES) * unit, row_max, sums
