"""Reading the result of `sort` inside a kernel, and the order in which programs take tiles."""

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


@triton.jit
def take_turns(
    tiles: tl.tensor, heads: tl.tensor, at_once: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This program's head, counted through all batches, and its tile."""
    program = tl.program_id(0)
    leader = program // (tiles * at_once) * at_once
    peers, turn = tl.minimum(at_once, heads - leader), program - leader * tiles
    return leader + turn % peers, turn // peers
