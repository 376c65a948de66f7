"""Invert the selection for the backward: which query blocks chose each key block.

One program does a counting sort for one KV head. It also cuts long lists into parts, so that a
block that everyone chose does not leave one multiprocessor working alone. A part is a row
`(key block, start, end)` of a table. The first part of each block comes last in the table, in
order; the further parts are the longest, so they go first, and spare rows between name block -1.

A head's inverse is that table, then the query blocks that its ranges point at, then the sort's
cursors. They share a tensor, since each allocation takes the host half as long as a launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import config

_CHUNK = tl.constexpr(config.INVERT_CHUNK)


class Sizes(NamedTuple):
    blocks: Any = 0
    slots: Any = 0
    longest: Any = 0  # the most choosers in a part
    parts: Any = 0
    length: Any = 0  # of one KV head's inverse


def sizes_of(lists: Tensor, whole: bool) -> Sizes:
    """The sizes for lists `[B,N,Hkv,n]`, whose inverses may be kept `whole`."""
    _, blocks, _, slots = lists.shape
    longest = blocks if whole else config.longest_list(slots)
    parts = blocks + blocks * slots // longest
    return Sizes(blocks, slots, longest, parts, 3 * parts + blocks * slots + blocks)


def put_in_order(inverse: Tensor, lists: Tensor, sizes: Sizes) -> None:
    """Sort each block's choosers, which `invert` files as they happen to come."""
    chosen = lists.where(lists >= 0, sizes.blocks).transpose(1, 2).reshape(len(inverse), -1)
    filed = inverse[:, 3 * sizes.parts :][:, : chosen.shape[1]]
    filed.copy_(chosen.argsort(stable=True) // max(sizes.slots, 1))


@triton.jit
def _store_part(
    ptr: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor, valid: tl.tensor
) -> None:
    tl.store(ptr, block, valid)
    tl.store(ptr + 1, start, valid)
    tl.store(ptr + 2, end, valid)


@triton.jit
def invert(
    lists_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    sizes: Sizes,
) -> None:
    """Invert one KV head's lists of distinct blocks, where -1 is none. `group` counts all heads."""
    blocks, slots, longest, parts, length = sizes
    group, lanes = group.to(tl.int64), tl.arange(0, _CHUNK)
    lists_ptr += (group // kv_heads * blocks * kv_heads + group % kv_heads) * slots
    inverse_ptr += group * length
    cursors_ptr = inverse_ptr + length - blocks

    for first in range(0, parts, _CHUNK):
        tl.store(cursors_ptr + first + lanes, 0, first + lanes < blocks)
        tl.store(inverse_ptr + (first + lanes) * 3, -1, first + lanes < parts)
    for filing in tl.static_range(2):  # count each block's choosers, then file them
        tl.debug_barrier()
        for first in range(0, blocks * slots, _CHUNK):
            chooser, slot = (first + lanes) // slots, (first + lanes) % slots
            chosen = tl.load(lists_ptr + chooser * kv_heads * slots + slot, chooser < blocks, -1)
            place = tl.atomic_add(cursors_ptr + chosen, 1, chosen >= 0, sem="relaxed")
            if filing:
                tl.store(inverse_ptr + place, chooser, chosen >= 0)
        if not filing:
            tl.debug_barrier()
            _lay_out(cursors_ptr, inverse_ptr, blocks, longest, parts, _CHUNK // 8)


@triton.jit
def _lay_out(
    cursors_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    blocks: tl.tensor,
    longest: tl.tensor,
    parts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Replace each block's count by where its list starts, and write the table of parts."""
    filed, further_parts = 3 * parts, 0
    for first in range(0, blocks, CHUNK):
        block = first + tl.arange(0, CHUNK)
        count = tl.load(cursors_ptr + block, block < blocks, 0, cache_modifier=".cg")
        end = filed + tl.cumsum(count, 0)
        start, further = end - count, tl.maximum(count - 1, 0) // longest
        tl.store(cursors_ptr + block, start, block < blocks)
        row = parts_ptr + (parts - blocks + block) * 3
        _store_part(row, block, start, tl.minimum(start + longest, end), block < blocks)
        row = parts_ptr + (further_parts + tl.cumsum(further, 0) - further) * 3
        for part in range(tl.max(further)):
            start += longest
            _store_part(row + part * 3, block, start, tl.minimum(start + longest, end), start < end)
        filed += tl.sum(count)
        further_parts += tl.sum(further)
