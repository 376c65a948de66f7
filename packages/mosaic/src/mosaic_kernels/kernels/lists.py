"""Turn a caller's indices into rising lists of distinct, valid blocks, and say which start first.

One warp owns one row. Programs that run together then read the same stretch of keys, which
matters once a head's keys outgrow L2.

A row that is far longer than the others, as when text sees every block, would end the launch alone
if it started late. So such rows go first, and the rest keep their order, in which neighbours share
keys in L2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import config


class Lists(NamedTuple):
    """What the forward takes."""

    blocks: Tensor | None = None  # [B,N,Hkv,n]: see `reference.distinct_blocks`
    counts: Tensor | None = None  # [B,N,Hkv], or None if all the rows are full
    turns: Tensor | None = None  # the order in which the rows of a [B,Hkv,N] start


NO_LISTS = Lists()


@triton.jit(do_not_specialize=["blocks", "slots"])
def lists_kernel(
    indices_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
) -> None:
    """Mark the chosen among 32 words of blocks, list them, and go on from the next one chosen."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, 32)
    indices_ptr, lists_ptr = indices_ptr + row * slots, lists_ptr + row * slots
    count, origin = 0, 0
    while origin < blocks:
        words, following = tl.zeros([32], tl.int32), blocks
        for first in range(0, slots, 32):
            block = tl.load(indices_ptr + first + lane, first + lane < slots, -1)
            own = tl.where((block >= origin) & (block < blocks), block - origin, -1)[None, :]
            words |= tl.reduce_or(tl.where(own >> 5 == lane[:, None], 1 << (own & 31), 0), 1)
            following = tl.minimum(
                following, tl.min(tl.where(block >= origin + 1024, block, blocks))
            )
        each = tl.sum(words[:, None] >> lane[None, :] & 1, 1)
        place = count + tl.cumsum(each) - each
        for bit in range(32):
            tl.store(lists_ptr + place, origin + 32 * lane + bit, words >> bit & 1 != 0)
            place += words >> bit & 1
        count, origin = count + tl.sum(each), following
    for first in range(count, slots, 32):
        tl.store(lists_ptr + first + lane, -1, first + lane < slots)
    tl.store(counts_ptr + row, count)


@triton.jit(do_not_specialize=["rows", "blocks", "kv_heads"])
def turns_kernel(
    counts_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    kv_heads: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """One program lists the rows of over twice the mean length, and then the others."""
    total, placed = tl.full([], 0, tl.int64), 0
    for first in range(0, rows, CHUNK):
        row = first + tl.arange(0, CHUNK)
        total += tl.sum(tl.load(counts_ptr + row, row < rows, 0))
    for short in tl.static_range(2):
        for first in range(0, rows, CHUNK):
            row = first + tl.arange(0, CHUNK)
            group, block = row // blocks, row % blocks
            own = (group // kv_heads * blocks + block) * kv_heads + group % kv_heads
            is_short = tl.load(counts_ptr + own, row < rows, 0) <= 2 * total // rows
            listed = ((is_short == short) & (row < rows)).to(tl.int32)
            tl.store(turns_ptr + placed + tl.cumsum(listed, 0) - 1, row, listed != 0)
            placed += tl.sum(listed)


def distinct_blocks(block_indices: Tensor, key_blocks: int) -> Lists:
    """Launch both kernels."""
    indices = block_indices.contiguous()
    lists, counts = torch.empty_like(indices), indices.new_empty(indices.shape[:3])
    lists_kernel[(counts.numel(),)](
        indices_ptr=indices,
        lists_ptr=lists,
        counts_ptr=counts,
        blocks=key_blocks,
        slots=indices.shape[3],
        num_warps=1,
        enable_fp_fusion=True,
    )
    if indices.shape[3] <= config.UNEVEN_SLOTS:
        return Lists(lists, counts)
    turns = torch.empty_like(counts)
    turns_kernel[(1,)](
        counts_ptr=counts,
        turns_ptr=turns,
        rows=counts.numel(),
        blocks=counts.shape[1],
        kv_heads=counts.shape[2],
        CHUNK=config.INVERT_CHUNK,
        num_warps=config.INVERT_WARPS,
        enable_fp_fusion=True,
    )
    return Lists(lists, counts, turns)
