"""Score every pair of blocks, then pick each row's best.

Scores are written as integers that sort alike. One warp then owns a row, and picks one block at a
time: the best that ranks below its last pick. A pick rereads the row from the cache, which is
little beside attending to the block, and works for any N and any count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.addressing import View, addressable, load_rows, row_pointers, view
from .._shared.launching import Launcher
from .._shared.sizes import ceil_div
from . import config

_WORST = tl.constexpr(-(2**63))
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _sortable(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats. As in PyTorch's sort, NaN is largest and -0 is 0."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores != scores, _LAST, tl.where(bits < 0, -(bits & _LAST), bits))


@Launcher
@triton.jit(do_not_specialize=["blocks", "kv_heads", "ratio", "gqa"])
def score_kernel(
    q: View,
    k: View,
    scores_ptr: tl.tensor,
    blocks: tl.tensor,
    kv_heads: tl.tensor,
    ratio: tl.tensor,
    gqa: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(blocks, TILE)
    group = program // tiles // tiles
    batch, kv_head = group // kv_heads, group % kv_heads
    block = program // tiles % tiles * TILE + tl.arange(0, TILE)
    other = program % tiles * TILE + tl.arange(0, TILE)
    scores = tl.zeros([TILE, TILE], tl.float32)  # the sum, which ranks as the mean does
    for member in range(ratio):
        head = tl.where(gqa != 0, kv_head * ratio + member, member * kv_heads + kv_head)
        queries = load_rows(row_pointers(q, batch, block, head), block < blocks, DIM)
        keys = load_rows(row_pointers(k, batch, other, head // ratio), other < blocks, DIM)
        # Three tf32 products together are as accurate as one in fp32.
        scores += tl.dot(queries.to(tl.float32), keys.to(tl.float32).T, input_precision="tf32x3")
    row = (batch.to(tl.int64) * blocks + block) * kv_heads + kv_head
    inside = (block < blocks)[:, None] & (other < blocks)[None, :]
    tl.store(scores_ptr + row[:, None] * blocks + other[None, :], _sortable(scores), inside)


@Launcher
@triton.jit(do_not_specialize=["blocks", "block_count"])
def pick_kernel(
    scores_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    blocks: tl.tensor,
    block_count: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # A rank holds the score, then the block's number reversed, so that no two are equal.
    last_pick = tl.full([], -(_WORST + 1), tl.int64)
    for slot in range(block_count):
        best = tl.full([CHUNK], _WORST, tl.int64)
        for first in range(0, blocks, CHUNK):
            block = first + tl.arange(0, CHUNK)
            score = tl.load(scores_ptr + row * blocks + block, block < blocks)
            rank = score.to(tl.int64) << 32 | (_LAST - block)
            best = tl.where((block < blocks) & (rank < last_pick) & (rank > best), rank, best)
        last_pick = tl.max(best)
        pick = tl.where(last_pick == _WORST, -1, _LAST - (last_pick & _LAST))
        tl.store(lists_ptr + row * block_count + slot, pick)


def select(q: Tensor, k: Tensor, lists: Tensor, gqa: bool) -> Tensor:
    """Fill and return `lists` `[B,N,Hkv,n]`, from addressable pooled q and k."""
    batch, blocks, kv_heads, dim = k.shape
    scores, tile = lists.new_empty(batch, blocks, kv_heads, blocks), config.score_tile(dim)
    score_kernel(
        batch * kv_heads * ceil_div(blocks, tile) ** 2,
        view(q),
        view(k),
        scores_ptr=scores,
        blocks=blocks,
        kv_heads=kv_heads,
        ratio=q.shape[2] // kv_heads,
        gqa=int(gqa),
        TILE=tile,
        DIM=dim,
        num_stages=1,
    )
    rows = batch * blocks * kv_heads
    pick_kernel(rows, scores, lists, blocks, lists.shape[-1], config.PICK_CHUNK, num_warps=1)
    return lists


def topk(q: Tensor, k: Tensor, block_count: int, gqa: bool) -> Tensor:
    """Launch the selection. See `reference.topk`."""
    lists = k.new_empty(*k.shape[:3], block_count, dtype=torch.int32)
    return select(addressable(q), addressable(k), lists, gqa)
