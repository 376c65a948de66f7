"""grad_q in a fixed order. As in the forward, one program owns a tile of one head's slots.

It gathers its rows, and so also writes the copies that the keys' side streams (see `compact`).
"""

import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, row_pointers, view
from .._shared.triton_tools.softmax import LN_2, LOG2_E
from . import config
from .compact import REACH, CompactQueries, mark_and_delta
from .order import order_of, token_at
from .ranges import range_walk


@flash.Kernel
def backward_queries_kernel(
    q: View,
    grad_out: View,
    out: View,
    lse_ptr: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    queries_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    grad_q: View,
    batches: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    softcap: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.cdiv(tokens, TILING.rows)
    own_head, turn = flash.take_turns(tiles, batches * heads, at_once)
    batch, head, first = own_head // heads, own_head % heads, (tiles - 1 - turn) * TILING.rows
    own = order_of(order_ptr, counts_ptr, batch * (heads + kv_heads) + head, tokens)

    total = flash.zeros(TILING)  # [queries, width]
    if first < own.count + REACH:
        slot, base = first + flash.rows(TILING), own_head.to(tl.int64) * tokens
        token, kept = token_at(own, slot), slot < own.count
        queries = flash.fetch(row_pointers(q, batch, token, head), kept, TILING)
        upstream = flash.fetch(row_pointers(grad_out, batch, token, head), kept, TILING)
        outputs = flash.fetch(row_pointers(out, batch, token, head), kept, TILING)
        lse = tl.load(lse_ptr + base + token, kept, 0.0)
        mark, delta = mark_and_delta(queries, upstream, outputs)
        lse += flash.along(0, mark, total, TILING)
        delta = flash.along(0, delta, total, TILING)

        row = (base + slot) * TILING.dim
        flash.store(queries_ptr + row, slot < tokens, flash.finite(queries), TILING)
        flash.store(upstream_ptr + row, slot < tokens, flash.finite(upstream), TILING)
        flash.store_statistics(statistics_ptr, own_head, slot, padded, lse, delta)
        if first < own.count:
            walk = range_walk(ranges_ptr + 2 * base, own, first, True, TILING)
            kv_head, statistics = head // (heads // kv_heads), (lse * (1 / LN_2), delta)
            keys = flash.Keys((k_desc,), v_desc, batch, kv_head, kv_head)
            total = flash.differentiate_queries(
                queries, upstream, statistics, keys, walk, log2_scale, TILING, softcap
            )
    slot = first + flash.rows(TILING)
    rows = row_pointers(grad_q, batch, token_at(own, slot), head)
    if first + TILING.rows > own.count:
        total = tl.where((slot < own.count)[:, None], total, 0.0)
    flash.store(rows, slot < tokens, total * scale, TILING)


def backward_queries(
    grad_out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor,
    counts: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float | None,
) -> tuple[CompactQueries, Tensor]:
    """Return the copies and grad_q, given keys and values by slot and the queries' `ranges`."""
    batch, tokens, heads, dim = q.shape
    tiling, grad_q = flash.queries_tiling(dim, 64), q.new_empty(q.shape)
    compacted = CompactQueries.empty(q, lse)
    backward_queries_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        q=view(q),
        grad_out=view(grad_out),
        out=view(out),
        lse_ptr=lse.contiguous(),
        k_desc=flash.describe(keys, tiling),
        v_desc=flash.describe(values, tiling),
        queries_ptr=compacted.q,
        upstream_ptr=compacted.grad_out,
        statistics_ptr=compacted.statistics,
        order_ptr=order,
        counts_ptr=counts,
        ranges_ptr=ranges,
        grad_q=view(grad_q),
        batches=batch,
        tokens=tokens,
        padded=compacted.statistics.shape[-1],
        heads=heads,
        kv_heads=keys.shape[2],
        at_once=2 * config.heads_at_once(tokens, tiling.width),
        scale=scale,
        log2_scale=scale * LOG2_E,
        softcap=softcap,
    )
    return compacted, grad_q
