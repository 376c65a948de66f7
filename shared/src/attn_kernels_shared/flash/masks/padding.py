"""A walk that leaves out some tokens of the other side, such as padding, wherever they stand.

Its table has for each token twice the count of those left out before it, plus 1 if it is left out
itself. Two of its numbers thus tell whether a tile needs a mask.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.sizes import ceil_div
from ...tile_ops.registers import numbers
from .ranges import Walk

_RUN = tl.constexpr(4096)  # of the table, for one program


class PaddingMaskWalk(NamedTuple):
    """The walk of a kernel with a `padding_mask`: a `Walk`'s fields, then a row of the table."""

    steps: tl.tensor
    origin: tl.tensor
    start: tl.tensor
    end: tl.tensor
    common_start: tl.tensor
    common_end: tl.tensor
    padding_ptr: tl.tensor


@triton.jit(do_not_specialize=["tokens", "length"])
def padding_kernel(
    keep_ptr: tl.tensor, table_ptr: tl.tensor, tokens: tl.tensor, length: tl.tensor
) -> None:
    """Each program counts all that is left out before its run, so that none waits for another."""
    runs, lane = tl.cdiv(length, _RUN), tl.arange(0, _RUN)
    row, own = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * _RUN
    keep_ptr += row * tokens
    before, left_out = 0 * lane, 0 * lane
    for first in tl.range(0, own + 1, _RUN, loop_unroll_factor=4):
        before += left_out
        left_out = (tl.load(keep_ptr + first + lane, first + lane < tokens, 1) == 0).to(tl.int32)
    entry = 2 * (tl.sum(before) + tl.cumsum(left_out)) - left_out
    tl.store(table_ptr + row * length + own + lane, entry, own + lane < length)


def padding_table(keep: Tensor, padded: int) -> Tensor:
    """Return int32 `[B,padded+1]` for bool `[B,T]`, with `padded` from `padded_tokens`."""
    (batch, tokens), length = keep.shape, padded + 1
    table = keep.new_empty(batch, length, dtype=torch.int32)
    padding_kernel[(batch * ceil_div(length, _RUN.value),)](
        keep.contiguous(), table, tokens, length, num_warps=16, enable_fp_fusion=True
    )
    return table


@triton.jit
def with_padding_mask(walk: Walk, padding_ptr: tl.tensor) -> PaddingMaskWalk:
    return PaddingMaskWalk(*walk, padding_ptr)


@triton.jit
def has_padding(padding_ptr: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Whether one of `SIZE` tokens from `first` on is left out."""
    return tl.load(padding_ptr + first) >> 1 != tl.load(padding_ptr + first + SIZE) >> 1


@triton.jit
def fill_padding(
    x: tl.tensor, fill: tl.constexpr, walk: PaddingMaskWalk, first: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    column = numbers(1, x, TILING)
    return tl.where((tl.load(walk.padding_ptr + first + column) & 1 == 0)[None, :], x, fill)
