"""A walk that leaves out some tokens of the other side, such as padding, wherever they stand.

Its table has for each token twice the count of those left out before it, plus 1 if it is left out
itself. Two of its numbers thus tell whether a tile needs a mask.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...tile_ops.registers import numbers
from .ranges import Walk


class PaddingMaskWalk(NamedTuple):
    """The walk of a kernel with a `padding_mask`: a `Walk`'s fields, then a row of the table."""

    steps: tl.tensor
    origin: tl.tensor
    start: tl.tensor
    end: tl.tensor
    common_start: tl.tensor
    common_end: tl.tensor
    padding_ptr: tl.tensor


def padding_table(keep: Tensor, padded: int) -> Tensor:
    """Return int32 `[B,padded+1]` for bool `[B,T]`, with `padded` from `padded_tokens`."""
    left_out = F.pad(~keep, (0, padded + 1 - keep.shape[1])).int()
    return 2 * left_out.cumsum(1, dtype=torch.int32) - left_out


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
