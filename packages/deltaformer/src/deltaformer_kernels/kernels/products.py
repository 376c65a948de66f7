"""Single products and broadcasts around the loops, in both of `flash`'s dialects."""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from .._shared.tile_ops import smem
from .._shared.tile_ops.registers import laid_out, product_layout


@triton.jit
def afresh(numbers: tl.tensor) -> tl.tensor:
    """As in `tile_ops.rows`: what follows from these is worked out anew, not kept in registers."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], tl.int32, False, 1)


@triton.jit
def places(ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """Number a tile's rows, as `[ROWS,1]`, and its columns, as `[1,COLUMNS]`."""
    if TILING.gluon:
        layout: tl.constexpr = product_layout(COLUMNS, TILING.warps)
        rows = afresh(gl.arange(0, ROWS, gl.SliceLayout(1, layout)))
        return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    else:
        return tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]


@triton.jit
def diagonal_places(TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A square tile's `places`, good only for comparing with each other.

    The bits in which the lanes' columns differ move to the rows, so the columns take no registers.
    """
    row, column = places(TILING.rows, TILING.rows, TILING)
    return row - (column & 6), column & ~6


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """a·b in fp32, plus any `total`. Either side may come from `tile_ops.hold`."""
    if TILING.gluon:
        if isinstance(b, tl.tensor):
            # A narrow tile goes by columns: Triton 3.6's ptxas gets the narrower swizzles wrong.
            swizzle: tl.constexpr = gl.NVMMASharedLayout(128, 16, transposed=b.shape[1] < 64)
            b = gl.allocate_shared_memory(b.dtype, b.shape, swizzle, b)
            smem.fence()
        else:
            b = b.index(0)
        if total is None:
            layout: tl.constexpr = product_layout(b.shape[1], TILING.warps)
            total = gl.full([TILING.rows, b.shape[1]], 0, tl.float32, layout)
        a = smem.as_operand(a, total) if isinstance(a, tl.tensor) else a.index(0)
        return warpgroup_mma(a, b, total)
    else:
        return tl.dot(a, b, total)


@triton.jit
def block_products(a: tl.tensor, b: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """a·b in fp32 for each square block of two `[rows,side]`. In Gluon, a warp has one of 16."""
    ROWS: tl.constexpr = a.shape[0]
    SIDE: tl.constexpr = a.shape[1]
    a, b = a.reshape(ROWS // SIDE, SIDE, SIDE), b.reshape(ROWS // SIDE, SIDE, SIDE)
    if TILING.gluon:
        layout: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [TILING.warps, 1, 1], [1, 16, 8])
        a = gl.convert_layout(a, gl.DotOperandLayout(0, layout, k_width=2))
        b = gl.convert_layout(b, gl.DotOperandLayout(1, layout, k_width=2))
        blocks = mma_v2(a, b, gl.full(a.shape, 0, tl.float32, layout))
    else:
        blocks = tl.dot(a, b)
    return laid_out(blocks.reshape(ROWS, SIDE), TILING)


@triton.jit
def pair_products(a: tl.tensor, b: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """a·bᵀ in fp32, for tiles from `tile_ops.hold`."""
    if TILING.gluon:
        layout: tl.constexpr = product_layout(TILING.rows, TILING.warps)
        total = gl.full([TILING.rows, TILING.rows], 0, tl.float32, layout)
        return warpgroup_mma(a.index(0), b.index(0).permute([1, 0]), total, use_acc=False)
    else:
        return tl.dot(a, b.T)
