"""grad_q in a fixed order. As in the forward, one program owns a tile of one head's slots."""

import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, row_pointers, view
from .._shared.triton_tools.softmax import LOG2_E
from . import config
from .compact import CompactQueries, compact_keys
from .order import order_of, token_at
from .ranges import range_walk


@flash.Kernel
def backward_queries_kernel(
    q: View,
    grad_out: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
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
    if first < own.count:
        slot, kv_head = first + flash.rows(TILING), head // (heads // kv_heads)
        queries = flash.fetch(row_pointers(q, batch, slot, head), slot < own.count, TILING)
        upstream = flash.fetch(row_pointers(grad_out, batch, slot, head), slot < own.count, TILING)
        statistics = flash.load_statistics(statistics_ptr, own_head, slot, padded, slot < own.count)
        walk = range_walk(ranges_ptr + 2 * own_head.to(tl.int64) * tokens, own, first, True, TILING)
        keys = flash.Keys((k_desc,), v_desc, batch, kv_head, kv_head)
        total = flash.differentiate_queries(
            queries, upstream, statistics, keys, walk, log2_scale, TILING, softcap
        )
    slot = first + flash.rows(TILING)
    total = tl.where((slot < own.count)[:, None], total * scale, 0.0)
    flash.store(
        row_pointers(grad_q, batch, token_at(own, slot), head), slot < tokens, total, TILING
    )


def backward_queries(
    compacted: CompactQueries,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    counts: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Return grad_q, given addressable k and v and the queries' `ranges`."""
    batch, tokens, heads, dim = compacted.q.shape
    tiling, grad_q = flash.queries_tiling(dim, 64), k.new_empty(compacted.q.shape)
    keys, values = compact_keys(k, v, order, counts)
    backward_queries_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        q=view(compacted.q),
        grad_out=view(compacted.grad_out),
        k_desc=flash.describe(keys, tiling),
        v_desc=flash.describe(values, tiling),
        statistics_ptr=compacted.statistics,
        order_ptr=order,
        counts_ptr=counts,
        ranges_ptr=ranges,
        grad_q=view(grad_q),
        batches=batch,
        tokens=tokens,
        padded=compacted.statistics.shape[-1],
        heads=heads,
        kv_heads=k.shape[2],
        at_once=2 * config.heads_at_once(tokens, tiling.width),
        scale=scale,
        log2_scale=scale * LOG2_E,
        softcap=softcap,
    )
    return grad_q
