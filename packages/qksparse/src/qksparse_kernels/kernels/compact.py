"""Copy out, in sorted order, the side that a loop streams. One program owns a few slots of a head.

A tile may hold tokens of several sequences, and a masked pair still multiplies its rows by zero.
So the copies that get multiplied are made finite, and a row that was not is marked with NaN where
the mask selects: in its key forward, and in its lse backward. Zeros follow the kept tokens, as far
as a tile can reach.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div, padded_dim
from .._shared.triton_tools.addressing import (
    View,
    addressable,
    load_rows,
    row_pointers,
    store_rows,
    tile_width,
    view,
)
from .order import Order, order_of, token_at

REACH = tl.constexpr(flash.LARGEST_TILE)


class CompactQueries(NamedTuple):
    q: Tensor
    grad_out: Tensor
    statistics: Tensor

    @classmethod
    def empty(cls, q: Tensor, lse: Tensor) -> "CompactQueries":
        batch, tokens, heads, _ = q.shape
        statistics = lse.new_empty(batch, heads, 2, flash.padded_tokens(tokens))
        return cls(_by_head(q), _by_head(q), statistics)


@triton.jit
def mark_and_delta(q: tl.tensor, grad_out: tl.tensor, out: tl.tensor) -> tl.tuple:
    """For each row, what to add to its lse, and its delta."""
    mark = flash.nan_where_spoilt(q) + flash.nan_where_spoilt(grad_out)
    return mark, tl.sum(grad_out.to(tl.float32) * out, 1)


class KeyCopy(NamedTuple):
    """A kernel argument: k and v, and room for them by slot."""

    k: View
    v: View
    k_by_slot: Any
    v_by_slot: Any

    @classmethod
    def of(cls, k: Tensor, v: Tensor) -> "KeyCopy":
        return cls(view(addressable(k)), view(addressable(v)), _by_head(k), _by_head(v))


@triton.jit
def copy_keys(
    copy: KeyCopy,
    own: Order,
    batch: tl.tensor,
    head: tl.tensor,
    kv_heads: tl.tensor,
    first: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Copy one head's slots from `first` on."""
    if first < own.count + REACH:
        slot = first + flash.rows(TILING)
        token, kept = token_at(own, slot), slot < own.count
        keys = flash.fetch(row_pointers(copy.k, batch, token, head), kept, TILING)  # [rows, width]
        values = flash.fetch(row_pointers(copy.v, batch, token, head), kept, TILING)
        row = ((batch * kv_heads + head).to(tl.int64) * own.tokens + slot) * TILING.dim
        keys += (flash.nan_where_spoilt(keys) + flash.nan_where_spoilt(values))[:, None]
        flash.store(copy.k_by_slot + row, slot < own.tokens, keys, TILING)
        flash.store(copy.v_by_slot + row, slot < own.tokens, flash.finite(values), TILING)


@flash.Kernel
def compact_keys_kernel(
    copy: KeyCopy,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    TILING: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(tokens, TILING.rows)
    batch, head = program // kv_heads // tiles, program % kv_heads
    own = order_of(order_ptr, counts_ptr, batch * (heads + kv_heads) + heads + head, tokens)
    copy_keys(copy, own, batch, head, kv_heads, program // kv_heads % tiles * TILING.rows, TILING)


@triton.jit(do_not_specialize=["tokens", "padded", "heads", "kv_heads"])
def compact_queries_kernel(
    q: View,
    grad_out: View,
    out: View,
    lse_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(tokens, ROWS)
    batch, head, first = program // heads // tiles, program % heads, program // heads % tiles * ROWS
    own = order_of(order_ptr, counts_ptr, batch * (heads + kv_heads) + head, tokens)
    if first >= own.count + REACH:
        return
    slot, own_head = first + tl.arange(0, ROWS), (batch * heads + head).to(tl.int64)
    token, kept = token_at(own, slot), slot < own.count
    queries = load_rows(row_pointers(q, batch, token, head), kept, DIM)  # [ROWS, width]
    grad = load_rows(row_pointers(grad_out, batch, token, head), kept, DIM)
    outputs = load_rows(row_pointers(out, batch, token, head), kept, DIM)
    lse = tl.load(lse_ptr + own_head * tokens + token, kept, 0.0)
    mark, delta = mark_and_delta(queries, grad, outputs)

    row = (own_head * tokens + slot) * DIM
    store_rows(queries_ptr + row, slot < tokens, flash.finite(queries), DIM)
    store_rows(grad_ptr + row, slot < tokens, flash.finite(grad), DIM)
    flash.store_statistics(statistics_ptr, own_head, slot, padded, lse + mark, delta)
    width: tl.constexpr = tile_width(DIM)
    tl.store(sums_ptr + (own_head * padded + first) * width + tl.arange(0, ROWS * width), 0.0)


def _by_head(x: Tensor) -> Tensor:
    """An empty `[B,T,H,D]` in which each head's tokens lie together."""
    _, tokens, heads, dim = x.shape
    return x.new_empty_strided(x.shape, (heads * tokens * dim, dim, tokens * dim, 1))


def compact_keys(k: Tensor, v: Tensor, order: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return k and v by slot, as the forward leaves them."""
    batch, tokens, kv_heads, dim = k.shape
    copy, tiling = KeyCopy.of(k, v), flash.forward_tiling(dim, 64)
    compact_keys_kernel(
        batch * kv_heads * ceil_div(tokens, tiling.rows),
        tiling,
        copy=copy,
        order_ptr=order,
        counts_ptr=counts,
        tokens=tokens,
        heads=order.shape[1] - kv_heads,
        kv_heads=kv_heads,
    )
    return copy.k_by_slot, copy.v_by_slot


def compact_queries(
    q: Tensor, grad_out: Tensor, out: Tensor, lse: Tensor, order: Tensor, counts: Tensor
) -> tuple[CompactQueries, Tensor]:
    """Return what the backward streams, by slot, and zeroed sums for the kept queries' gradient."""
    batch, tokens, heads, dim = q.shape
    padded, rows = flash.padded_tokens(tokens), flash.streaming_rows(dim)
    result = CompactQueries.empty(q, lse)
    sums = lse.new_empty(batch, heads, padded, padded_dim(dim))
    compact_queries_kernel[(batch * heads * ceil_div(tokens, rows),)](
        q=view(q),
        grad_out=view(grad_out),
        out=view(out),
        lse_ptr=lse.contiguous(),
        order_ptr=order,
        counts_ptr=counts,
        queries_ptr=result.q,
        grad_ptr=result.grad_out,
        statistics_ptr=result.statistics,
        sums_ptr=sums,
        tokens=tokens,
        padded=padded,
        heads=heads,
        kv_heads=order.shape[1] - heads,
        ROWS=rows,
        DIM=dim,
    )
    return result, sums
