"""How tiles of `[B,T,H,D]` tensors are read and written.

Inputs come through tensor descriptors, which know nothing of sequences. A tile that crosses an
end brings in foreign rows, NaN perhaps: mask them with `tl.where`, never by multiplying.
Results are contiguous and go through masked pointers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import Tile


@triton.jit
def load_rows(
    desc: tl.tensor_descriptor, tile: Tile, head: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """Load one head's rows from position `first` of the tile's sequence on."""
    rows = desc.load([tile.batch, head, tile.start + first, 0])
    return rows.reshape(desc.block_shape[2], desc.block_shape[3])


class Rows(NamedTuple):
    """A run of one head's tokens in a contiguous `[B,T,H]`, or as rows of a `[B,T,H,D]`.

    The 64-bit part of the address is a scalar, which keeps it out of the vector registers.
    """

    base: tl.tensor  # int64
    steps: tl.tensor  # int32 [BLOCK]
    valid: tl.tensor  # bool [BLOCK]


@triton.jit
def locate(
    tile: Tile,
    head: tl.tensor,
    first: tl.tensor,
    valid: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
) -> Rows:
    """Locate one head's tokens from position `first` of the tile's sequence on."""
    base = (tile.batch.to(tl.int64) * tokens + tile.start + first) * heads + head
    return Rows(base, tl.arange(0, valid.shape[0]) * heads, valid)


@triton.jit
def stat_index(tile: Tile, head: tl.tensor, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Index the sequence's first token in `[B,H,T]`, the layout of per-row statistics."""
    return (tile.batch.to(tl.int64) * heads + head) * tokens + tile.start


@triton.jit
def load_beta(ptr: tl.tensor, rows: Rows) -> tl.tensor:
    """Load from a contiguous `[B,T,H]` in fp32, with zeros for the rows not valid."""
    return tl.load(ptr + rows.base + rows.steps, rows.valid, 0.0).to(tl.float32)


@triton.jit
def read_rows(ptr: tl.tensor, rows: Rows, DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """Load from a contiguous `[B,T,H,DIM]`, with zeros for the rows not valid."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    pointers = ptr + rows.base * DIM + (rows.steps[:, None] * DIM + channels)
    return tl.load(pointers, rows.valid[:, None] & (channels < DIM), 0.0)


@triton.jit
def store_rows(ptr: tl.tensor, rows: Rows, values: tl.tensor, DIM: tl.constexpr) -> None:
    """Store to the valid rows of a contiguous `[B,T,H,DIM]`."""
    channels = tl.arange(0, values.shape[1])[None, :]
    pointers = ptr + rows.base * DIM + (rows.steps[:, None] * DIM + channels)
    tl.store(pointers, values.to(ptr.dtype.element_ty), rows.valid[:, None] & (channels < DIM))


@triton.jit
def locate_padding(
    tile: Tile, head: tl.tensor, tokens: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr
) -> Rows:
    """Locate the padding that this tile must zero."""
    positions = tile.index * BLOCK + tl.arange(0, BLOCK)
    is_padding = (positions >= tile.length) & (positions < tile.extent)
    return locate(tile, head, tile.index * BLOCK, is_padding, tokens, heads)
