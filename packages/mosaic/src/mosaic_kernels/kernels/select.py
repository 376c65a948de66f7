"""Score every pair of blocks, then pick each row's best.

Scores are written as integers that sort alike. One warp then owns a row, and runs a tournament:
each lane holds the leader of a run of blocks. When a leader is picked, the whole warp rereads that
run for its successor. This works for any N and any count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, addressable, row_pointers, view
from . import config

_LANES = tl.constexpr(32)
_WORST = tl.constexpr(-(2**31))  # below every score
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _sortable(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. As in PyTorch's sort, NaN is largest and -0 is 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores != scores, _LAST, tl.where(bits < 0, -(bits & _LAST), bits))


@triton.jit(do_not_specialize=["rows", "blocks", "kv_heads", "ratio", "gqa"])
def score_kernel(
    q: View,
    k: View,
    keep_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    rows: tl.tensor,  # the query blocks
    blocks: tl.tensor,
    kv_heads: tl.tensor,
    ratio: tl.tensor,
    gqa: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, row_tiles, tiles = tl.program_id(0), tl.cdiv(rows, TILE), tl.cdiv(blocks, TILE)
    group = program // tiles // row_tiles
    batch, kv_head = group // kv_heads, group % kv_heads
    block = program // tiles % row_tiles * TILE + tl.arange(0, TILE)
    other = program % tiles * TILE + tl.arange(0, TILE)
    scores = tl.zeros([TILE, TILE], tl.float32)  # the sum, which ranks as the mean does
    parts: tl.constexpr = (DIM + TILE - 1) // TILE
    for item in range(ratio * parts):
        member, channel = item // parts, item % parts * TILE + tl.arange(0, TILE)[None, :]
        head = tl.where(gqa != 0, kv_head * ratio + member, member * kv_heads + kv_head)
        q_ptrs = row_pointers(q, batch, block, head)[:, None] + channel  # [TILE, TILE]
        k_ptrs = row_pointers(k, batch, other, head // ratio)[:, None] + channel
        queries = tl.load(q_ptrs, (block < rows)[:, None] & (channel < DIM), 0.0)
        keys = tl.load(k_ptrs, (other < blocks)[:, None] & (channel < DIM), 0.0)
        # Three tf32 products together are as accurate as one in fp32.
        scores += tl.dot(queries.to(tl.float32), keys.to(tl.float32).T, input_precision="tf32x3")
    row = (batch.to(tl.int64) * rows + block) * kv_heads + kv_head
    inside = (block < rows)[:, None] & (other < blocks)[None, :]
    scores = _sortable(scores)
    if keep_ptr is not None:
        kept = tl.load(keep_ptr + batch.to(tl.int64) * blocks + other, other < blocks, 0)
        scores = tl.where(kept[None, :], scores, _WORST)
    tl.store(scores_ptr + row[:, None] * blocks + other[None, :], scores, inside)


@triton.jit
def _best(score: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The top score, and the earliest block that has it."""
    top = tl.max(score)
    return top, tl.min(tl.where(score == top, block, _LAST))


@triton.jit(do_not_specialize=["blocks", "block_count"])
def pick_kernel(
    scores_ptr: tl.tensor, lists_ptr: tl.tensor, blocks: tl.tensor, block_count: tl.tensor
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _LANES)
    scores_ptr += row * blocks
    leader_score, leader, run = tl.full([_LANES], _WORST, tl.int32), lane, tl.cdiv(blocks, _LANES)
    for place in tl.range(run, loop_unroll_factor=4):
        own = lane * run + place
        score = tl.load(scores_ptr + own, own < blocks, _WORST)
        leader = tl.where(score > leader_score, own, leader)
        leader_score = tl.maximum(score, leader_score)

    for slot in range(block_count):
        picked_score, pick = _best(leader_score, leader)
        tl.store(lists_ptr + row * block_count + slot, tl.where(picked_score == _WORST, -1, pick))
        next_score, next_block = tl.full([_LANES], _WORST, tl.int32), lane
        owner = pick // run
        end = tl.minimum((owner + 1) * run, blocks)
        for first in range(owner * run, end, _LANES):
            block = first + lane
            score = tl.load(scores_ptr + block, block < end, _WORST)
            unpicked = (score < picked_score) | (score == picked_score) & (block > pick)
            better = unpicked & (score > next_score)
            next_score = tl.where(better, score, next_score)
            next_block = tl.where(better, block, next_block)
        successor_score, successor = _best(next_score, next_block)
        leader_score = tl.where(lane == owner, successor_score, leader_score)
        leader = tl.where(lane == owner, successor, leader)


def select(q: Tensor, k: Tensor, lists: Tensor, gqa: bool, keep: Tensor | None = None) -> Tensor:
    """Fill and return `lists` `[B,N,Hkv,n]`, from addressable pooled q and k."""
    (batch, blocks, kv_heads, dim), rows = k.shape, q.shape[1]
    scores = lists.new_empty(batch, rows, kv_heads, blocks)
    tile = config.SCORE_TILE
    score_kernel[(batch * kv_heads * ceil_div(rows, tile) * ceil_div(blocks, tile),)](
        q=view(q),
        k=view(k),
        keep_ptr=None if keep is None else keep.contiguous(),
        scores_ptr=scores,
        rows=rows,
        blocks=blocks,
        kv_heads=kv_heads,
        ratio=q.shape[2] // kv_heads,
        gqa=int(gqa),
        TILE=tile,
        DIM=dim,
        num_stages=1,
        enable_fp_fusion=True,
    )
    pick_kernel[(batch * rows * kv_heads,)](
        scores, lists, blocks, block_count=lists.shape[-1], num_warps=1, enable_fp_fusion=True
    )
    return lists


def topk(q: Tensor, k: Tensor, block_count: int, gqa: bool, keep: Tensor | None = None) -> Tensor:
    """Launch the selection. See `reference.topk`."""
    lists = k.new_empty(*q.shape[:2], k.shape[2], block_count, dtype=torch.int32)
    return select(addressable(q), addressable(k), lists, gqa, keep)
