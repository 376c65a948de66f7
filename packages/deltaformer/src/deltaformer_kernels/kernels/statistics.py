"""The backward's numbers for each query, fp32 `[B,H,3,padded]`: lse, delta and grad_own.

The loop over queries reads the first two by tiles that are counted from a sequence's end, and the
copy engine must start at a multiple of 16 bytes. So each sequence is shifted to end at one.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._shared import tile_ops
from .memory import Rows

_UNIT = tl.constexpr(4)


class Statistics(NamedTuple):
    """Pointers, one for each of a program's rows."""

    lse: tl.tensor
    delta: tl.tensor
    grad_own: tl.tensor  # the gradient of the token's product with its own key


def new_statistics(lse: Tensor, offsets: Tensor | None) -> Tensor:
    batch, heads, tokens = lse.shape
    shifts = _UNIT.value * (1 if offsets is None else len(offsets))
    return lse.new_empty(batch, heads, 3, tile_ops.padded_tokens(tokens + shifts))


@triton.jit
def lse_at(rows: Rows, padded: tl.tensor) -> tl.tensor:
    """What to add to a token's place in its row of the batch, to find its lse."""
    tile = rows.tile
    shift = _UNIT * (tile.sequence - tile.batch) + (-(tile.start + tile.length) & _UNIT - 1)
    return (tile.batch * rows.heads + rows.head) * 3 * padded + shift


@triton.jit
def statistics_of(
    ptr: tl.tensor, rows: Rows, padded: tl.tensor, TILING: tl.constexpr
) -> Statistics:
    lse = ptr + (lse_at(rows, padded) + rows.tile.start + rows.first) + tile_ops.rows(TILING)
    return Statistics(lse, lse + padded, lse + 2 * padded)
