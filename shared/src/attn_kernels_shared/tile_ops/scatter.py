"""fp32 sums that many programs add single rows to.

L2 adds fastest when eight neighbouring lanes cover one 128-byte line. An accumulator gets there
with one exchange between lanes if each run of 16 channels is stored shuffled: channel 8j + 2c + e
goes to place 4c + 2j + e.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .registers import along, numbers, shuffled


@gluon.constexpr_function
def _line_layout(rows: int, width: int, warps: int) -> Any:
    """A shuffled accumulator after that exchange. Its warps go down, and then across."""
    down = min(warps, rows // 16)
    own = width * down // warps
    far_channels = [[0, 1 << bit] for bit in range(5, own.bit_length() - 1)]
    far_rows = [[16 << bit, 0] for bit in range(down.bit_length() - 1)]
    across = [[0, own << bit] for bit in range((warps // down).bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [1, 0], [8, 0], *far_channels],
        lane_bases=[[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]],
        warp_bases=far_rows + across,
        block_bases=[],
        shape=[rows, width],
    )


@gluon.jit
def line_rows(TILING: tl.constexpr) -> tl.tensor:
    """Number the rows of a step's `by_line` tiles, whatever their width."""
    layout: tl.constexpr = _line_layout(TILING.step, 128, TILING.warps)
    return gl.arange(0, TILING.step, gl.SliceLayout(1, layout))


@triton.jit
def by_line(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Put an accumulator in the order of the sums, for `add_to_rows`."""
    tile = shuffled(tile)
    if TILING.gluon:
        tile = gl.convert_layout(tile, _line_layout(tile.shape[0], tile.shape[1], TILING.warps))
    return tile


@gluon.jit
def _keep_order() -> None:
    """ptxas moves neither an add nor a product across this."""
    gl.inline_asm_elementwise("bar.warp.sync -1; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def add_to_rows(pointers: tl.tensor, lines: tl.tensor, TILING: tl.constexpr) -> None:
    """Add a tile from `by_line`. That stalls the warps, so start products before it."""
    place = numbers(1, lines, TILING)[None, :]
    pointers = tl.multiple_of(along(0, pointers, lines, TILING), 16)[:, None] + place
    if TILING.gluon:
        _keep_order()
    tl.atomic_add(pointers, lines, sem="relaxed")
    if TILING.gluon:
        _keep_order()


@triton.jit
def read_rows(pointers: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Read rows back in the ordinary order. For plain Triton kernels."""
    tile = tl.load(pointers[:, None] + tl.arange(0, WIDTH)[None, :], valid[:, None], 0.0)
    by_run = tile.reshape(tile.shape[0], WIDTH // 16, 4, 2, 2)
    return by_run.permute(0, 1, 3, 2, 4).reshape(tile.shape[0], WIDTH)
