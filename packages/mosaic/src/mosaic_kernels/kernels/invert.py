"""Invert the selection for the backward: which query blocks chose each key block.

One program does a counting sort for one KV head. It also cuts long lists into parts, so that a
block that everyone chose does not leave one multiprocessor working alone. A part is a row
`(key block, start, end)` of a table. The first part of each block comes last in the table, in
order; the further parts are the longest, so they go first, and spare rows between name block -1.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._shared.launching import Launcher
from . import config


class Inverse(NamedTuple):
    choosers: Tensor  # [B,Hkv,N·n]: query blocks, by the key block that they chose
    parts: Tensor  # [B,Hkv,parts,3]


@triton.jit
def _store_part(
    ptr: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor, valid: tl.tensor
) -> None:
    tl.store(ptr, block, valid)
    tl.store(ptr + 1, start, valid)
    tl.store(ptr + 2, end, valid)


@Launcher
@triton.jit(do_not_specialize=["blocks", "kv_heads", "slots", "longest", "parts"])
def invert_kernel(
    lists_ptr: tl.tensor,
    cursors_ptr: tl.tensor,
    choosers_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    blocks: tl.tensor,
    kv_heads: tl.tensor,
    slots: tl.tensor,
    longest: tl.tensor,
    parts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    lists_ptr += (program // kv_heads * blocks * kv_heads + program % kv_heads) * slots
    cursors_ptr += program * blocks
    choosers_ptr += program * blocks * slots
    parts_ptr += program * parts * 3

    for first in range(0, parts, CHUNK):
        tl.store(cursors_ptr + first + lanes, 0, first + lanes < blocks)
        tl.store(parts_ptr + (first + lanes) * 3, -1, first + lanes < parts)
    for filing in tl.static_range(2):  # count each block's choosers, then file them
        tl.debug_barrier()
        for first in range(0, blocks * slots, CHUNK):
            chooser, slot = (first + lanes) // slots, (first + lanes) % slots
            chosen = tl.load(lists_ptr + chooser * kv_heads * slots + slot, chooser < blocks, -1)
            place = tl.atomic_add(cursors_ptr + chosen, 1, chosen >= 0, sem="relaxed")
            if filing:
                tl.store(choosers_ptr + place, chooser, chosen >= 0)
        if not filing:
            tl.debug_barrier()
            _lay_out(cursors_ptr, parts_ptr, blocks, longest, parts, CHUNK // 8)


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
    filed, further_parts = 0, 0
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


def invert(lists: Tensor) -> Inverse:
    """Invert lists `[B,N,Hkv,n]` of distinct blocks, where -1 is none."""
    batch, blocks, kv_heads, slots = lists.shape
    longest = config.longest_list(slots)
    parts = blocks + blocks * slots // longest
    inverse = Inverse(
        lists.new_empty(batch, kv_heads, blocks * slots), lists.new_empty(batch, kv_heads, parts, 3)
    )
    invert_kernel(
        batch * kv_heads,
        lists_ptr=lists,
        cursors_ptr=lists.new_empty(batch, kv_heads, blocks),
        choosers_ptr=inverse.choosers,
        parts_ptr=inverse.parts,
        blocks=blocks,
        kv_heads=kv_heads,
        slots=slots,
        longest=longest,
        parts=parts,
        CHUNK=config.INVERT_CHUNK,
        num_warps=16,
    )
    return inverse
