"""The backward loop for a block of queries and gathered keys.

It is bound by adding grad_v and grad_k to their sums in L2: for as many products, that is twice the
bytes that `backward` adds. So it computes them 128 channels at a time, and adds each part while the
next product runs. Those products read no key or value, so the next tile is gathered under them too,
and one stage is enough.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
)

from ...tile_ops import finite, smem
from ...tile_ops.registers import product_layout
from ...tile_ops.scatter import add_to_rows, by_line, line_rows
from ...tile_ops.waiting import await_products
from ...triton_tools.scoring import KernelScoring, probabilities
from ..masks import fetch_mask, zero_masked
from ..masks.gathered import GatheredWalk, listed_keys
from ..masks.ranges import position
from ..operands import GatheredKeys, KeySums
from ..order import await_turn, pass_turn, tile_end
from ..step import Place, locate, queries_gradients
from . import pieces
from .stages import allocate_keys, fill_keys, open_keys, source_of


@gluon.jit
def _parts(tile: gl.shared_memory_descriptor) -> tl.tuple:
    return (tile,) if tile.shape[1] <= 128 else (tile.slice(0, 128, 1), tile.slice(128, 128, 1))


@gluon.jit
def _zeros(WIDTH: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    layout: tl.constexpr = product_layout(WIDTH, TILING.warps, 16 * TILING.warps // TILING.step)
    return gl.full([TILING.step, WIDTH], 0, tl.float32, layout)  # [keys, channels]


@gluon.jit
def _start_part(
    pairs: gl.shared_memory_descriptor, rows: gl.shared_memory_descriptor, TILING: tl.constexpr
) -> tl.tensor:
    unset = _zeros(rows.shape[1], TILING)
    return warpgroup_mma(pairs.permute([1, 0]), rows, unset, use_acc=False, is_async=True)


@gluon.jit
def _add(
    sums: KeySums, key: tl.tensor, first: tl.tensor, lines: tl.tensor, TILING: tl.constexpr
) -> None:
    add_to_rows(sums.ptr + key.to(tl.int64) * TILING.channels + first, lines, TILING)


@gluon.jit
def backward_gathered(
    q: tl.tuple,
    grad_out: tl.tensor,
    grad_q: tl.tuple,
    statistics: tl.tuple,
    keys: GatheredKeys,
    sums: KeySums,
    walk: GatheredWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tuple:
    pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
    stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
    fill_keys(
        stages, keys, walk, TILING.stages - 1, source_of(walk, TILING.stages - 1, TILING), TILING
    )
    all_k, all_v, filled = stages
    own_q, own_grad_out = [smem.buffer_of(part) for part in q], smem.buffer_of(grad_out)
    # A key's gradients sum over all the rows, so the warp groups exchange p and grad_scores.
    p_exchange = smem.buffer(TILING.rows, TILING.step, grad_out.dtype)
    exchange = smem.buffer(TILING.rows, TILING.step, grad_out.dtype)
    lse = gl.convert_layout(statistics[0], gl.SliceLayout(1, pairs))
    delta = gl.convert_layout(statistics[1], gl.SliceLayout(1, pairs))
    smem.fence()
    totals, tail = pieces.cut(grad_q[0], TILING), grad_q[len(grad_q) - 1]

    # The last part is added under the next step's first products, if the registers have room.
    DEFERS: tl.constexpr = len(sums.counters) == 0 and TILING.width <= 128
    LAST_WIDTH: tl.constexpr = min(q[len(q) - 1].shape[1], 128)
    last_part = by_line(_zeros(LAST_WIDTH, TILING), TILING)
    key = listed_keys(walk, 0, line_rows(TILING), TILING)
    for step in range(walk.steps):
        first, zero = position(walk, step, TILING), smem.hidden_zero(walk.words_each + step)
        stage, mask = step % TILING.stages + zero, fetch_mask(walk, step, first, TILING)
        queries, upstream = [buffer.index(zero) for buffer in own_q], own_grad_out.index(zero)
        exchanged = p_exchange.index(zero), exchange.index(zero)
        smem.barrier()  # the previous step's products have read the exchanges
        mbarrier.wait(filled.index(stage), step // TILING.stages & 1)
        k = [smem.tile_in(tiles, stage) for tiles in all_k]  # [keys, width], and any tail
        v = smem.tile_in(all_v, stage)
        if walk.has_nonfinite:
            for i in gl.static_range(len(k)):  # a NaN that counts is in the query's lse too
                k[i].store(finite(smem.read(k[i])))
            smem.fence()
        products = smem.start_product(queries, k, pairs, TILING.dim)  # [queries, keys]
        grad_p = smem.start_product((upstream,), (v,), pairs, TILING.values.dim)
        if DEFERS:
            _add(sums, key, TILING.channels - LAST_WIDTH, last_part, TILING)

        products = await_products(1, [products])
        at = locate(products, scoring, place, first, False, TILING)
        p = zero_masked(probabilities(products, lse[:, None], scoring, at), mask, TILING)
        grad_p, p = await_products(0, [grad_p, p])
        grad_scores = queries_gradients(p, grad_p, delta, products, scoring, at).to(v.dtype)
        exchanged[0].store(p.to(v.dtype))
        exchanged[1].store(grad_scores)
        ahead = source_of(walk, step + TILING.stages, TILING)
        key = listed_keys(walk, step, line_rows(TILING), TILING)
        grad_scores = smem.as_operand(grad_scores, totals[0])
        adding = pieces.start_adding(grad_scores, k[0], totals)
        if TILING.tail_dim:
            adding_tail = warpgroup_mma(
                smem.as_operand(grad_scores, tail), k[1], tail, is_async=True
            )
        smem.fence()

        of_values = _parts(upstream)
        parts = of_values + _parts(queries[0])
        if TILING.tail_dim:
            parts += (queries[1],)
        running = _start_part(exchanged[0], parts[0], TILING)
        totals = pieces.finished(adding, grad_scores, 1)
        if TILING.tail_dim:
            tail = await_products(1, [adding_tail])
        smem.barrier()
        fill_keys(stages, keys, walk, step + TILING.stages, ahead, TILING)
        end, channel = tile_end(walk, step, TILING), 0
        await_turn(sums, end)
        for i in gl.static_range(1, len(parts)):
            following = _start_part(exchanged[i >= len(of_values)], parts[i], TILING)
            _add(sums, key, channel, by_line(await_products(1, [running]), TILING), TILING)
            running, channel = following, channel + parts[i - 1].shape[1]
        last_part = by_line(await_products(0, [running]), TILING)
        if not DEFERS:
            _add(sums, key, channel, last_part, TILING)
            pass_turn(sums, end)
    if DEFERS:  # noqa: SIM102 (the outer condition is decided when compiling)
        if walk.steps > 0:
            _add(sums, key, TILING.channels - LAST_WIDTH, last_part, TILING)
    smem.close_barriers(filled, TILING)
    head = pieces.joined(totals, TILING)
    return (head, tail) if TILING.tail_dim else (head,)
