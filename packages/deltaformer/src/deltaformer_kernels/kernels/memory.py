"""Where a program's rows are in `[B,T,H,...]` tensors.

Inputs may be views. Results are contiguous. Rows of other sequences, which may hold NaN, are read
as zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._shared import tile_ops
from .._shared.flash import Place
from .._shared.triton_tools.addressing import View, row_pointers
from .tiles import Tile


class Rows(NamedTuple):
    """A tile's worth of one head's tokens, from position `first` of a sequence on.

    It holds only scalars, so that it takes no vector registers during a loop.
    """

    tile: Tile
    head: tl.tensor
    first: tl.tensor
    tokens: tl.tensor
    heads: tl.tensor


@triton.jit
def previous(rows: Rows, TILING: tl.constexpr) -> Rows:
    return Rows(rows.tile, rows.head, rows.first - TILING.rows, rows.tokens, rows.heads)


@triton.jit
def is_real(rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    """Which rows are tokens of the sequence."""
    positions = rows.first + tile_ops.rows(TILING)
    return (positions >= 0) & (positions < rows.tile.length)


@triton.jit
def by_token(ptr: tl.tensor, rows: Rows, SIZE: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Point at the rows of a contiguous `[B,T,H,SIZE]`."""
    token = rows.tile.batch.to(tl.int64) * rows.tokens + rows.tile.start + rows.first
    return (
        ptr + (token * rows.heads + rows.head) * SIZE + tile_ops.rows(TILING) * (rows.heads * SIZE)
    )


@triton.jit
def by_head(ptr: tl.tensor, rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    """Point at the rows of a contiguous `[B,H,T]`."""
    head = rows.tile.batch.to(tl.int64) * rows.heads + rows.head
    return ptr + (head * rows.tokens + rows.tile.start + rows.first) + tile_ops.rows(TILING)


@triton.jit
def fetch_input(x: View, rows: Rows, ratio: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """`tile_ops.fetch` from an input that has one head for every `ratio` of q's."""
    token = rows.tile.start + rows.first + tile_ops.rows(TILING)
    pointers = row_pointers(x, rows.tile.batch, token, rows.head // ratio)
    return tile_ops.fetch(pointers, is_real(rows, TILING), TILING)


@triton.jit
def fetch_result(ptr: tl.tensor, rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    return tile_ops.fetch(by_token(ptr, rows, TILING.dim, TILING), is_real(rows, TILING), TILING)


@triton.jit
def store_result(ptr: tl.tensor, rows: Rows, values: tl.tensor, TILING: tl.constexpr) -> None:
    tile_ops.store(by_token(ptr, rows, TILING.dim, TILING), is_real(rows, TILING), values, TILING)


@triton.jit
def load_beta(ptr: tl.tensor, rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    return tl.load(by_token(ptr, rows, 1, TILING), is_real(rows, TILING), 0.0).to(tl.float32)


@triton.jit
def locate_padding(rows: Rows, TILING: tl.constexpr) -> tuple[Rows, tl.tensor]:
    """The rows in which this tile must zero any padding, and which of them are."""
    tile = rows.tile
    rows = Rows(tile, rows.head, tile.index * TILING.rows, rows.tokens, rows.heads)
    positions = rows.first + tile_ops.rows(TILING)
    return rows, (positions >= tile.length) & (positions < tile.extent)


@triton.jit
def zero_padding(ptr: tl.tensor, rows: Rows, TILING: tl.constexpr) -> None:
    rows, is_padding = locate_padding(rows, TILING)
    tile_ops.store(
        by_token(ptr, rows, TILING.dim, TILING), is_padding, tile_ops.zeros(TILING), TILING
    )


@triton.jit
def position_at(start: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A token's position in the sequence that has this start."""
    return token - start


@triton.jit
def place_of(rows: Rows) -> Place:
    return Place(rows.head, rows.tile.start + rows.first, rows.tile.start, rows.tile.start)
