"""fp32 sums that many programs add to: `[padded_tokens,width]` for each head.

Each 16×8 patch is stored in the order in which a warp's accumulator holds it. A warp then adds
512 consecutive bytes an instruction, the form that L2 takes fastest, and needs no shuffle first.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..runtime.sizes import ceil_div
from .tiling import LARGEST_TILE


def padded_tokens(tokens: int, block_size: int | None = None) -> int:
    """The rows of one head's sums or statistics.

    Any tile that starts within `tokens` fits, and so does all of a part-filled listed block.
    """
    whole_blocks = ceil_div(tokens, block_size or 1) * (block_size or 1)
    return ceil_div(max(tokens + LARGEST_TILE, whole_blocks), LARGEST_TILE) * LARGEST_TILE


@gluon.constexpr_function
def _patch_layout(down: int, across: int, warps: int) -> Any:
    """Where an accumulator's values are, once ordered by patch. Warps go down, then across."""
    bits = [[1 << bit] for bit in range((down * across * 128).bit_length() - 1)]
    row, groups = 6 + across.bit_length(), max(1, warps // down)
    own, lower = row + 1 - groups.bit_length(), row + (warps // groups).bit_length() - 1
    return gl.DistributedLinearLayout(
        reg_bases=bits[:2] + bits[7:own] + bits[lower:],
        lane_bases=bits[2:7],
        warp_bases=bits[row:lower] + bits[own:row],
        block_bases=[],
        shape=[down * across * 128],
    )


@triton.jit
def by_patch(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Flatten an accumulator in the order of the sums. No value leaves its thread."""
    down: tl.constexpr = tile.shape[0] // 16
    across: tl.constexpr = tile.shape[1] // 8
    flat = tile.reshape(down, 2, 8, across, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(tile.numel)
    if TILING.gluon:
        layout: tl.constexpr = _patch_layout(down, across, TILING.warps)
        flat = gl.convert_layout(flat, layout, assert_trivial=True)
    return flat


@triton.jit
def add_to_sums(ptr: tl.tensor, tile: tl.tensor, TILING: tl.constexpr) -> None:
    """Add a tile at `ptr`, which must point at a row whose number is a multiple of 16."""
    flat = by_patch(tile, TILING)
    if TILING.gluon:
        gl.atomic_add(ptr + gl.arange(0, tile.numel, flat.type.layout), flat, sem="relaxed")
    else:
        tl.atomic_add(ptr + tl.arange(0, tile.numel), flat, sem="relaxed")


@triton.jit
def read_sums(ptr: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Read `[ROWS,WIDTH]` back in the ordinary order. For plain Triton kernels."""
    patches = tl.load(ptr + tl.arange(0, ROWS * WIDTH)).reshape(ROWS // 16, WIDTH // 8, 8, 4, 2, 2)
    return patches.permute(0, 4, 2, 1, 3, 5).reshape(ROWS, WIDTH)


def row_major(sums: Tensor) -> Tensor:
    """`read_sums` on the host, for one head's `[rows,width]`."""
    patches = sums.view(len(sums) // 16, -1, 8, 4, 2, 2)
    return patches.permute(0, 4, 2, 1, 3, 5).reshape(sums.shape)
