"""A walk that leaves out some tokens of the other side, such as padding, wherever they stand.

A row of `holes` has for each token twice the count of those left out before it, plus 1 if it is
left out itself. Two of its numbers thus tell whether a tile needs a mask.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from .walk import Walk


class Holed(NamedTuple):
    """The walk of a kernel whose tiling has `holes`: a `Walk`'s fields, then a row of them."""

    steps: tl.tensor
    origin: tl.tensor
    start: tl.tensor
    end: tl.tensor
    common_start: tl.tensor
    common_end: tl.tensor
    holes_ptr: tl.tensor


def holes_of(keep: Tensor, padded: int) -> Tensor:
    """Return int32 `[B,padded+1]` for bool `[B,T]`, with `padded` from `padded_tokens`."""
    left_out = F.pad(~keep, (0, padded + 1 - keep.shape[1])).int()
    return 2 * left_out.cumsum(1, dtype=torch.int32) - left_out


@triton.jit
def holed(walk: Walk, holes_ptr: tl.tensor) -> Holed:
    return Holed(*walk, holes_ptr)


@triton.jit
def has_holes(holes_ptr: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Whether one of `SIZE` tokens from `first` on is left out."""
    return tl.load(holes_ptr + first) >> 1 != tl.load(holes_ptr + first + SIZE) >> 1


@triton.jit
def fill_holes(
    x: tl.tensor, fill: tl.constexpr, walk: Holed, first: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    if TILING.gluon:
        column = gl.arange(0, TILING.step, gl.SliceLayout(0, x.type.layout))
    else:
        column = tl.arange(0, TILING.step)
    return tl.where((tl.load(walk.holes_ptr + first + column) & 1 == 0)[None, :], x, fill)
