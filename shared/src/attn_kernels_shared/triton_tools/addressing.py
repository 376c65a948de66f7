"""How Triton kernels reach `[B,T,H,D]` inputs, which may be views of larger tensors.

A descriptor reads whole tiles, with Hopper's copy engine, and fills what lies past T or D with
zeros. A `View` reads any rows through pointers, and has less CPU overhead.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..runtime.sizes import padded_dim

tile_width = triton.constexpr_function(padded_dim)


def addressable(x: Tensor) -> Tensor:
    """Return `x`, or a copy if its rows are not the 16-byte aligned runs a descriptor needs."""
    *outer, inner = x.stride()
    aligned = (x.data_ptr() | math.gcd(*outer) * x.itemsize) % 16 == 0
    if aligned and inner == 1 and 0 not in outer:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def tile_geometry(x: Tensor, rows: int) -> tuple[list[int], list[int], list[int]]:
    """The shape, strides and block with which to read `rows` tokens of one head at a time."""
    # Heads go before tokens: Triton keeps a tile in shared memory only if its unit axes lead.
    (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, _) = x.shape, x.stride()
    shape, strides = [batch, heads, tokens, dim], [batch_stride, head_stride, token_stride, 1]
    return shape, strides, [1, 1, rows, padded_dim(dim)]


def describe(x: Tensor, rows: int) -> TensorDescriptor:
    """Describe an addressable `x` to be read `rows` tokens of one head at a time."""
    return TensorDescriptor(x, *tile_geometry(x, rows))


@triton.jit
def load_tile(
    desc: tl.tensor_descriptor,
    batch: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """Load `[rows,width]` through a descriptor, from a token and a channel on."""
    return desc.load([batch, head, token, channel]).reshape(
        desc.block_shape[2], desc.block_shape[3]
    )


class View(NamedTuple):
    """A kernel argument. Strides in bytes are all multiples of 16, so none is compiled in."""

    ptr: Any
    batch_bytes: Any
    token_bytes: Any
    head_bytes: Any


def view(x: Tensor) -> View:
    """Pass an addressable `x` to a kernel."""
    (batch, token, head, _), size = x.stride(), x.itemsize
    return View(x, batch * size, token * size, head * size)


@triton.jit
def row_pointers(x: View, batch: tl.tensor, tokens: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Point at the first channel of some tokens of one head."""
    size: tl.constexpr = x.ptr.dtype.element_ty.primitive_bitwidth // 8
    base = batch.to(tl.int64) * x.batch_bytes + head.to(tl.int64) * x.head_bytes
    return tl.multiple_of(x.ptr + base // size + tokens.to(tl.int64) * (x.token_bytes // size), 16)


@triton.jit
def load_rows(rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Load the rows that `rows` points at, with zeros for those not valid and past `DIM`."""
    channels = tl.arange(0, tile_width(DIM))[None, :]
    return tl.load(rows[:, None] + channels, valid[:, None] & (channels < DIM), 0.0)


@triton.jit
def store_rows(rows: tl.tensor, valid: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    """Store the first `DIM` channels of the valid rows."""
    channels = tl.arange(0, values.shape[1])[None, :]
    values = values.to(rows.dtype.element_ty)
    tl.store(rows[:, None] + channels, values, valid[:, None] & (channels < DIM))
