"""The forward pass. One program owns a tile of one head's slots: the last, and longest, first.

It gathers its queries, attends to their run of the compacted keys, and scatters the result. The
grid is sized by T, so a tile of dropped queries has a program too, which writes their zeros.

Each program also compacts a tile of keys, for heads whose turn comes `lead` programs later. That
copy waits for memory while the other programs compute.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import View, addressable, row_pointers, view
from .._shared.triton_tools.counters import counter_at, draw_ticket, new_counters, signal, wait_for
from .._shared.triton_tools.scoring import KernelScoring, for_kernel
from ..reference import Grouping
from . import config
from .compact import KeyCopy, copy_keys
from .order import Sorted, order_of, place_of, position_at, token_at
from .ranges import range_walk, ranges


@tile_ops.Kernel
def forward_kernel(
    q: View,
    copy: KeyCopy,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    by_slot: Sorted,
    counters_ptr: tl.tensor,
    results: tl.tuple,  # out as a `View`, and lse
    batches: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    lead: tl.int32,
    scoring: KernelScoring,
    COPY_ENGINE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    out, lse_ptr = results
    tiles, group = tl.cdiv(tokens, TILING.rows), heads // kv_heads
    ticket = draw_ticket(counters_ptr)
    later_head = ticket // tiles
    if (later_head < batches * heads) & (later_head % group == 0):
        batch, kv_head = later_head // heads, later_head % heads // group
        keys = order_of(by_slot, batch * (heads + kv_heads) + heads + kv_head, tokens)
        copy_keys(copy, keys, batch, kv_head, kv_heads, ticket % tiles * TILING.rows, TILING)
        signal(counter_at(counters_ptr, later_head // group))
    if ticket < lead:
        return

    own_head, turn = tile_ops.take_turns(tiles, batches * heads, at_once, ticket - lead)
    batch, head, first = own_head // heads, own_head % heads, (tiles - 1 - turn) * TILING.rows
    own = order_of(by_slot, batch * (heads + kv_heads) + head, tokens)
    slot, base = first + tile_ops.rows(TILING), own_head.to(tl.int64) * tokens
    rows = row_pointers(q, batch, token_at(own, slot), head)

    total, lse = tile_ops.zeros(TILING), slot.to(tl.float32)  # dropped rows are set below
    if first < own.count:
        queries = tile_ops.fetch(rows, slot < own.count, TILING)  # [queries, width]
        walk = range_walk(by_slot.ranges_ptr + 2 * base, own, first, True, TILING)
        wait_for(counter_at(counters_ptr, own_head // group), tiles, COPY_ENGINE)
        streamed = flash.Keys((k_desc,), v_desc, batch, head // group, head // group)
        place = place_of(by_slot, (batch, head, first), (tokens, heads, kv_heads), False)
        total, lse = flash.attend(queries, streamed, walk, scoring, place, TILING)
    slot = first + tile_ops.rows(TILING)
    token, kept = token_at(own, slot), slot < own.count
    if first + TILING.rows > own.count:
        total, lse = tl.where(kept[:, None], total, 0.0), tl.where(kept, lse, -float("inf"))
    tile_ops.store(row_pointers(out, batch, token, head), slot < tokens, total, TILING)
    tl.store(lse_ptr + base + token, lse, slot < tokens)


def forward_and_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grouping: Grouping,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the results of `reference.forward`, then k and v by slot and the queries' `ranges`."""
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    tiling = flash.forward_tiling(dim, config.forward_tile(dim, grouping.long_runs))
    tiles, at_once = ceil_div(tokens, tiling.rows), config.heads_at_once(tokens, tiling.width)
    # With less than `at_once` heads' lead, a program would wait for a later ticket.
    lead = min(at_once * tiles + config.COPY_SLACK, batch * heads * tiles)
    copy, runs = KeyCopy.of(k, v), ranges(grouping, heads, scoring, of_keys=False)
    out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, tokens, dtype=torch.float32)
    forward_kernel(
        lead + batch * heads * tiles,
        tiling,
        q=view(addressable(q)),
        copy=copy,
        k_desc=tile_ops.describe(copy.k_by_slot, tiling),
        v_desc=tile_ops.describe(copy.v_by_slot, tiling),
        by_slot=Sorted.of(grouping, runs, scoring.is_plain),
        counters_ptr=new_counters(batch * kv_heads, q.device),
        results=(view(out), lse),
        batches=batch,
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        at_once=at_once,
        lead=lead,
        scoring=for_kernel(scoring, position_at),
        COPY_ENGINE=architecture() >= 90,
    )
    return out, lse, copy.k_by_slot, copy.v_by_slot, runs


def forward(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    return forward_and_keys(*arguments, **options)[:2]
