"""Reading the result of `sort` inside a kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._shared.flash import Place
from ..reference import Grouping

POSITION_BITS = tl.constexpr(31)
POSITION = tl.constexpr(2**31 - 1)  # an entry's bits that are its position
DROPPED = tl.constexpr(2**62)  # a dropped token's bucket, shifted into place


class Sorted(NamedTuple):
    """A kernel argument: the tensors of a `Grouping`, and one side's `ranges`."""

    order_ptr: Any
    counts_ptr: Any
    ranges_ptr: Any
    positions_ptr: Any

    @classmethod
    def of(cls, grouping: Grouping, ranges: Tensor | None, is_plain: bool = True) -> "Sorted":
        positions = None if is_plain else grouping.positions
        positions = None if positions is None else positions.mT.contiguous()
        return cls(grouping.order, grouping.counts, ranges, positions)


class Order(NamedTuple):
    """One head's tokens, by slot."""

    entries_ptr: tl.tensor
    count: tl.tensor  # the slots from here on are dropped tokens
    tokens: tl.tensor


@triton.jit
def order_of(by_slot: Sorted, row: tl.tensor, tokens: tl.tensor) -> Order:
    """`row` counts through `[B,H+Hkv]`."""
    entries_ptr = by_slot.order_ptr + row.to(tl.int64) * tokens
    return Order(entries_ptr, tl.load(by_slot.counts_ptr + row), tokens)


@triton.jit
def token_at(order: Order, slot: tl.tensor) -> tl.tensor:
    """The index of the token in each slot."""
    return (tl.load(order.entries_ptr + slot, slot < order.tokens, 0) & POSITION).to(tl.int32)


@triton.jit
def position_at(side: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """A slot's position, for a side of `place_of`: an `Order`, and any table of positions."""
    token = token_at(side[0], slot)
    if len(side) > 1:
        token = tl.load(side[1] + token)
    return token


@triton.jit
def place_of(by_slot: Sorted, program: tl.tuple, sizes: tl.tuple, OWNS_KEYS: tl.constexpr) -> Place:
    """For the program at a batch, a query head and a first slot, given T, H and Hkv."""
    batch, head, first = program
    tokens, heads, kv_heads = sizes
    row, kv_head = batch * (heads + kv_heads), head // (heads // kv_heads)
    queries: tl.tuple = (order_of(by_slot, row + head, tokens),)
    keys: tl.tuple = (order_of(by_slot, row + heads + kv_head, tokens),)
    if by_slot.positions_ptr is not None:
        table = by_slot.positions_ptr + (batch * kv_heads + kv_head).to(tl.int64) * tokens
        queries, keys = (queries[0], table), (keys[0], table)
    if OWNS_KEYS:
        return Place(head, first, keys, queries)
    else:
        return Place(head, first, queries, keys)
