"""Reading the result of `sort` inside a kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

POSITION_BITS = tl.constexpr(31)
POSITION = tl.constexpr(2**31 - 1)  # an entry's bits that are its position
DROPPED = tl.constexpr(2**62)  # a dropped token's bucket, shifted into place


class Order(NamedTuple):
    """One head's tokens, by slot."""

    entries_ptr: tl.tensor
    count: tl.tensor  # the slots from here on are dropped tokens
    tokens: tl.tensor


@triton.jit
def order_of(
    order_ptr: tl.tensor, counts_ptr: tl.tensor, row: tl.tensor, tokens: tl.tensor
) -> Order:
    """`row` counts through `[B,H+Hkv]`."""
    return Order(order_ptr + row.to(tl.int64) * tokens, tl.load(counts_ptr + row), tokens)


@triton.jit
def token_at(order: Order, slot: tl.tensor) -> tl.tensor:
    """The position of the token in each slot."""
    return (tl.load(order.entries_ptr + slot, slot < order.tokens, 0) & POSITION).to(tl.int32)
