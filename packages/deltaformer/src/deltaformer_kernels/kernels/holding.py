"""`tile_ops.hold` in two halves, so that other work can run while a tile is on its way.

In Gluon the tile is copied straight to shared memory, and takes no registers.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from .._shared.tile_ops import smem
from .._shared.tile_ops.registers import product_layout
from .._shared.triton_tools.addressing import View, row_pointers
from .memory import Rows, fetch_input
from .products import afresh

# It was renamed after Triton 3.6.
_start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@triton.jit
def start_input(x: View, rows: Rows, ratio: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Start holding what `fetch_input` gives. It may be used after `finish_holding`."""
    if TILING.gluon:
        layout: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [TILING.warps, 1], [1, 0])
        positions = rows.first + afresh(gl.arange(0, TILING.rows, gl.SliceLayout(1, layout)))
        channels = gl.arange(0, TILING.width, gl.SliceLayout(0, layout))[None, :]
        pointers = row_pointers(x, rows.tile.batch, rows.tile.start + positions, rows.head // ratio)
        real = (positions >= 0) & (positions < rows.tile.length)
        smem_buffer = smem.buffer(TILING.rows, TILING.width, x.ptr.dtype.element_ty)
        mask = real[:, None] & (channels < TILING.dim)  # the rest is filled with zeros
        _start_copy(smem_buffer.index(0), pointers[:, None] + channels, mask)
        async_copy.commit_group()
        return smem_buffer
    else:
        return fetch_input(x, rows, ratio, TILING)


@triton.jit
def start_result(ptr: tl.tensor, rows: Rows, TILING: tl.constexpr) -> tl.tensor:
    """Likewise for `fetch_result`."""
    head_bytes = TILING.dim * ptr.dtype.element_ty.primitive_bitwidth // 8
    token_bytes = rows.heads.to(tl.int64) * head_bytes
    x = View(ptr, rows.tokens * token_bytes, token_bytes, head_bytes)
    return start_input(x, rows, 1, TILING)


@triton.jit
def finish_holding(TILING: tl.constexpr) -> None:
    """Wait for all the tiles that were started."""
    if TILING.gluon:
        async_copy.wait_group(0)
        smem.fence()


@triton.jit
def read_held(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Let a held tile combine with the accumulators elementwise."""
    if TILING.gluon:
        tile = tile.index(0).load(product_layout(TILING.width, TILING.warps))
    return tile
