"""grad_q in a fixed order. As in the forward, one program owns a tile of one head's slots.

It gathers its rows, and so also writes the copies that the keys' side streams (see `compact`).
"""

import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import View, row_pointers, view
from .._shared.triton_tools.scoring import KernelScoring, for_kernel
from .._shared.triton_tools.softmax import LN_2
from ..reference import Grouping
from . import config
from .compact import REACH, CompactQueries, QueryRows, nan_and_delta
from .order import Sorted, order_of, place_of, position_at, token_at
from .ranges import range_walk


@tile_ops.Kernel
def backward_queries_kernel(
    rows: QueryRows,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    copies: CompactQueries,
    by_slot: Sorted,
    grad_q: View,
    batches: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    scoring: KernelScoring,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, TILING.rows)
    own_head, turn = tile_ops.take_turns(tiles, batches * heads, at_once)
    batch, head, first = own_head // heads, own_head % heads, (tiles - 1 - turn) * TILING.rows
    own = order_of(by_slot, batch * (heads + kv_heads) + head, tokens)

    total = tile_ops.zeros(TILING)  # [queries, width]
    if first < own.count + REACH:
        slot, base = first + tile_ops.rows(TILING), own_head.to(tl.int64) * tokens
        token, kept = token_at(own, slot), slot < own.count
        queries = tile_ops.fetch(row_pointers(rows.q, batch, token, head), kept, TILING)
        upstream = tile_ops.fetch(row_pointers(rows.grad_out, batch, token, head), kept, TILING)
        outputs = tile_ops.fetch(row_pointers(rows.out, batch, token, head), kept, TILING)
        lse = tl.load(rows.lse + base + token, kept, 0.0)
        nan, delta = nan_and_delta(queries, upstream, outputs)
        lse += tile_ops.along(0, nan, total, TILING)
        delta = tile_ops.along(0, delta, total, TILING)

        row = (base + slot) * TILING.dim
        tile_ops.store(copies.q + row, slot < tokens, tile_ops.finite(queries), TILING)
        tile_ops.store(copies.grad_out + row, slot < tokens, tile_ops.finite(upstream), TILING)
        flash.store_statistics(copies.statistics, own_head, slot, padded, lse, delta)
        if first < own.count:
            walk = range_walk(by_slot.ranges_ptr + 2 * base, own, first, True, TILING)
            kv_head, statistics = head // (heads // kv_heads), (lse * (1 / LN_2), delta)
            keys = flash.Keys((k_desc,), v_desc, batch, kv_head, kv_head)
            place = place_of(by_slot, (batch, head, first), (tokens, heads, kv_heads), False)
            total = flash.differentiate_queries(
                queries, upstream, statistics, keys, walk, scoring, place, TILING
            )
    slot = first + tile_ops.rows(TILING)
    targets = row_pointers(grad_q, batch, token_at(own, slot), head)
    if first + TILING.rows > own.count:
        total = tl.where((slot < own.count)[:, None], total, 0.0)
    tile_ops.store(targets, slot < tokens, total * scoring.scale, TILING)


def backward_queries(
    grad_out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    lse: Tensor,
    grouping: Grouping,
    ranges: Tensor,
    scoring: Scoring,
) -> tuple[CompactQueries, Tensor]:
    """Return the copies and grad_q, given keys and values by slot and the queries' `ranges`."""
    batch, tokens, heads, dim = q.shape
    tiling, grad_q = flash.queries_tiling(dim, 64), q.new_empty(q.shape)
    compacted = CompactQueries.empty(q, lse)
    backward_queries_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        rows=QueryRows.of(q, grad_out, out, lse),
        k_desc=tile_ops.describe(keys, tiling),
        v_desc=tile_ops.describe(values, tiling),
        copies=compacted,
        by_slot=Sorted.of(grouping, ranges, scoring.is_plain),
        grad_q=view(grad_q),
        batches=batch,
        tokens=tokens,
        padded=compacted.statistics.shape[-1],
        heads=heads,
        kv_heads=keys.shape[2],
        at_once=2 * config.heads_at_once(tokens, tiling.width),
        scoring=for_kernel(scoring, position_at),
    )
    return compacted, grad_q
