"""The forward pass. One program owns a tile of one head's slots: the last, and longest, first.

It gathers its queries, attends to their run of the compacted keys, and scatters the result. The
grid is sized by T, so a tile of dropped queries has a program too, which writes their zeros.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, addressable, row_pointers, view
from .._shared.triton_tools.softmax import LOG2_E
from . import config
from .compact import compact_keys
from .order import order_of, token_at
from .ranges import range_walk, ranges


@flash.Kernel
def forward_kernel(
    q: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    out: View,
    lse_ptr: tl.tensor,
    batches: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    log2_scale: tl.tensor,
    softcap: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, TILING.rows)
    own_head, turn = flash.take_turns(tiles, batches * heads, at_once)
    batch, head, first = own_head // heads, own_head % heads, (tiles - 1 - turn) * TILING.rows
    own = order_of(order_ptr, counts_ptr, batch * (heads + kv_heads) + head, tokens)
    slot, base = first + flash.rows(TILING), own_head.to(tl.int64) * tokens
    rows = row_pointers(q, batch, token_at(own, slot), head)

    total, lse = flash.zeros(TILING), slot.to(tl.float32)  # dropped rows are set below
    if first < own.count:
        queries = flash.fetch(rows, slot < own.count, TILING)  # [queries, width]
        walk = range_walk(ranges_ptr + 2 * base, own, first, True, TILING)
        kv_head = head // (heads // kv_heads)
        total, lse = flash.attend(
            queries, k_desc, v_desc, batch, kv_head, walk, log2_scale, TILING, softcap
        )
    slot = first + flash.rows(TILING)
    token, kept = token_at(own, slot), slot < own.count
    if first + TILING.rows > own.count:
        total, lse = tl.where(kept[:, None], total, 0.0), tl.where(kept, lse, -float("inf"))
    flash.store(row_pointers(out, batch, token, head), slot < tokens, total, TILING)
    tl.store(lse_ptr + base + token, lse, slot < tokens)


def forward_and_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the forward pass. Return the results of `reference.forward`, then k and v by slot."""
    batch, tokens, heads, dim = q.shape
    tiling = flash.forward_tiling(dim, config.forward_tile(dim, long_runs))
    keys, values = compact_keys(addressable(k), addressable(v), order, counts)
    out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, tokens, dtype=torch.float32)
    forward_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        q=view(addressable(q)),
        k_desc=flash.describe(keys, tiling),
        v_desc=flash.describe(values, tiling),
        order_ptr=order,
        counts_ptr=counts,
        ranges_ptr=ranges(order, counts, offsets, heads, allow_self, of_keys=False),
        out=view(out),
        lse_ptr=lse,
        batches=batch,
        tokens=tokens,
        heads=heads,
        kv_heads=k.shape[2],
        at_once=2 * config.heads_at_once(tokens, tiling.width),  # the forward streams half as much
        log2_scale=scale * LOG2_E,
        softcap=softcap,
    )
    return out, lse, keys, values


def forward(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    return forward_and_keys(*arguments, **options)[:2]
