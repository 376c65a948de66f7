"""Invert the selection for the backward: which query blocks chose each key block.

One program does a counting sort for one KV head. It also cuts lists of over twice the mean length
into parts, so that a block that everyone chose does not leave one multiprocessor working alone. A
part is a row `(key block, start, end)` of a table. The first part of each block comes last in the
table, the longer before the shorter, so that a launch ends evenly. The further parts are the
longest, so they go first, and spare rows between name block -1.

Where a head's queries outgrow L2, every list is cut into a few equal parts. Choosers are filed in
nearly rising order, so the programs that run together then read the same stretch of the queries.

A head's inverse is that table, then the query blocks that its ranges point at, then the sort's
cursors, and from the end backwards a flag for each list that was cut. They share a tensor, since
each allocation has half the CPU overhead of a launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.sizes import ceil_div
from . import config

_CHUNK = tl.constexpr(config.INVERT_CHUNK)
_LEAST_STRETCH = tl.constexpr(config.LEAST_STRETCH)
_CLASSES = tl.constexpr(16)


class Inverse(NamedTuple):
    """A selection, and who chose each block."""

    lists: Tensor  # [B,N,Hkv,n]
    tables: Tensor  # [B,Hkv,length]
    parts: int  # the rows of each table


@triton.jit
def is_whole(
    tables_ptr: tl.tensor, length: tl.tensor, group: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """Whether one part holds all of a block's choosers. `group` counts through all KV heads."""
    return tl.load(tables_ptr + (group.to(tl.int64) + 1) * length - 1 - block) == 0


@triton.jit
def _store_part(
    ptr: tl.tensor, block: tl.tensor, start: tl.tensor, end: tl.tensor, valid: tl.tensor
) -> None:
    tl.store(ptr, block, valid)
    tl.store(ptr + 1, start, valid)
    tl.store(ptr + 2, end, valid)


@triton.jit(
    do_not_specialize=[
        "kv_heads",
        "rows",
        "blocks",
        "slots",
        "least",
        "stretches",
        "parts",
        "length",
    ]
)
def invert_kernel(
    lists_ptr: tl.tensor,  # of distinct blocks, where -1 is none
    inverse_ptr: tl.tensor,
    kv_heads: tl.tensor,
    rows: tl.tensor,  # the query blocks
    blocks: tl.tensor,
    slots: tl.tensor,
    least: tl.tensor,  # the choosers that a part can always hold
    stretches: tl.tensor,  # the most parts into which every list is cut
    parts: tl.tensor,
    length: tl.tensor,  # of one KV head's inverse
) -> None:
    group, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _CHUNK)
    lists_ptr += (group // kv_heads * rows * kv_heads + group % kv_heads) * slots
    inverse_ptr += group * length
    cursors_ptr = inverse_ptr + length - 2 * blocks

    for first in range(0, parts, _CHUNK):
        tl.store(cursors_ptr + first + lanes, 0, first + lanes < blocks)
        tl.store(inverse_ptr + (first + lanes) * 3, -1, first + lanes < parts)
    for filing in tl.static_range(2):  # count each block's choosers, then file them
        tl.debug_barrier()
        for first in range(0, rows * slots, _CHUNK):
            chooser, slot = (first + lanes) // slots, (first + lanes) % slots
            chosen = tl.load(lists_ptr + chooser * kv_heads * slots + slot, chooser < rows, -1)
            place = tl.atomic_add(cursors_ptr + chosen, 1, chosen >= 0, sem="relaxed")
            if filing:
                tl.store(inverse_ptr + place, chooser, chosen >= 0)
        if not filing:
            tl.debug_barrier()
            _lay_out(cursors_ptr, inverse_ptr, blocks, least, stretches, parts, _CHUNK // 8)


@triton.jit
def _by_length(lengths: tl.tensor) -> tl.tensor:
    """Each one's place in a stable sort into a few classes, the longest first."""
    kind = _CLASSES - 1 - lengths * (_CLASSES - 1) // tl.maximum(tl.max(lengths), 1)
    members = (kind[:, None] == tl.arange(0, _CLASSES)[None, :]).to(tl.int32)
    sizes = tl.sum(members, 0)
    return tl.sum(members * (tl.cumsum(members, 0) - 1 + (tl.cumsum(sizes, 0) - sizes)[None, :]), 1)


@triton.jit
def _lay_out(
    cursors_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    blocks: tl.tensor,
    least: tl.tensor,
    stretches: tl.tensor,
    parts: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Replace each block's count by where its list starts, and write the table of parts."""
    total, filed, further_parts = 0, 3 * parts, 0
    for first in range(0, blocks, CHUNK):
        block = first + tl.arange(0, CHUNK)
        total += tl.sum(tl.load(cursors_ptr + block, block < blocks, 0, cache_modifier=".cg"))
    longest = tl.maximum(2 * tl.cdiv(total, blocks), least)
    stretches = tl.maximum(tl.minimum(stretches, total // blocks // _LEAST_STRETCH), 1)
    for first in range(0, blocks, CHUNK):
        block = first + tl.arange(0, CHUNK)
        count = tl.load(cursors_ptr + block, block < blocks, 0, cache_modifier=".cg")
        end = filed + tl.cumsum(count, 0)
        size = tl.minimum(tl.maximum(tl.cdiv(count, stretches), least), longest)
        start, further = end - count, tl.maximum(count - 1, 0) // size
        tl.store(cursors_ptr + block, start, block < blocks)
        tl.store(cursors_ptr + 2 * blocks - 1 - block, further, block < blocks)
        row = parts_ptr + (parts - blocks + first + _by_length(tl.minimum(count, size))) * 3
        _store_part(row, block, start, tl.minimum(start + size, end), block < blocks)
        for _ in range(tl.max(further)):
            start += size
            cut = (start < end).to(tl.int32)
            row = parts_ptr + (further_parts + tl.cumsum(cut, 0) - 1) * 3
            _store_part(row, block, start, tl.minimum(start + size, end), start < end)
            further_parts += tl.sum(cut)
        filed += tl.sum(count)


def invert(lists: Tensor, blocks: int, stretches: int = 1) -> Inverse:
    """Invert contiguous lists of `blocks` key blocks.

    In deterministic mode a block's choosers stay whole, and rise.
    """
    batch, rows, kv_heads, slots = lists.shape
    deterministic = torch.are_deterministic_algorithms_enabled()
    least = rows if deterministic else config.LEAST_PART
    stretches = max(1, min(stretches, rows * slots // blocks // config.LEAST_STRETCH))
    further = min(blocks * (stretches - 1) + blocks // 2, rows * slots // least)
    parts = blocks if deterministic else blocks + further
    length = ceil_div(3 * parts + rows * slots + 2 * blocks, 4) * 4  # so that any head's is aligned
    tables = lists.new_empty(batch, kv_heads, length)
    invert_kernel[(batch * kv_heads,)](
        lists_ptr=lists,
        inverse_ptr=tables,
        kv_heads=kv_heads,
        rows=rows,
        blocks=blocks,
        slots=slots,
        least=least,
        stretches=stretches,
        parts=parts,
        length=length,
        num_warps=config.INVERT_WARPS,
        enable_fp_fusion=True,
    )
    if deterministic:  # the kernel files them as they happen to come
        chosen = lists.where(lists >= 0, blocks).transpose(1, 2).flatten(2)
        filed = tables[..., 3 * parts :][..., : rows * slots]
        filed.copy_(chosen.argsort(stable=True) // max(slots, 1))
    return Inverse(lists, tables, parts)
