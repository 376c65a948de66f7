"""A program's own rows, as `[rows]` vectors and `[rows,width]` tiles, in Triton or Gluon.

In Gluon they all have the layout of a product's accumulator, so they combine elementwise.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..triton_tools.addressing import load_rows, store_rows
from . import smem


@gluon.constexpr_function
def product_layout(columns: int, warps: int, groups: int = 1, itemsize: int = 2) -> Any:
    """The accumulator of a Hopper product whose columns are shared out among warp `groups`."""
    instruction = [16, columns // groups, 32 // itemsize]
    return gl.NVMMADistributedLayout([3, 0], [warps // groups, groups], instruction)


@gluon.constexpr_function
def _memory_layout(rows: int, width: int, warps: int, groups: int) -> Any:
    """The accumulator's rows, but eight neighbouring channels to a lane: 16-byte accesses."""
    down, own = warps // groups, width // groups
    far_channels = [[0, 1 << bit] for bit in range(5, own.bit_length() - 1)]
    far_rows = [[16 << bit, 0] for bit in range(down.bit_length() - 1)]
    lower_rows = [[16 * down, 0]] if rows > 16 * down else []
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], *far_channels, [8, 0], *lower_rows],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=far_rows + [[0, own << bit] for bit in range(groups.bit_length() - 1)],
        block_bases=[],
        shape=[rows, width],
    )


@gluon.jit
def _addresses(
    pointers: tl.tensor, valid: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    layout: tl.constexpr = _memory_layout(TILING.rows, TILING.width, TILING.warps, TILING.groups)
    pointers = gl.multiple_of(gl.convert_layout(pointers, gl.SliceLayout(1, layout)), 16)
    valid = gl.convert_layout(valid, gl.SliceLayout(1, layout))
    channels = gl.arange(0, TILING.width, gl.SliceLayout(0, layout))[None, :]
    return pointers[:, None] + channels, valid[:, None] & (channels < TILING.dim)


@triton.jit
def rows(TILING: tl.constexpr) -> tl.tensor:
    """Number the program's rows from 0.

    In Gluon each call's result is new to the compiler. So what a kernel derives from it again
    after a loop is recomputed there, and takes no registers during the loop.
    """
    if TILING.gluon:
        layout: tl.constexpr = product_layout(TILING.width, TILING.warps, TILING.groups)
        numbers = gl.arange(0, TILING.rows, gl.SliceLayout(1, layout))
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], tl.int32, False, 1)
    else:
        return tl.arange(0, TILING.rows)


@triton.jit
def zeros(TILING: tl.constexpr) -> tl.tensor:
    """An fp32 accumulator."""
    if TILING.gluon:
        layout: tl.constexpr = product_layout(TILING.width, TILING.warps, TILING.groups)
        return gl.full([TILING.rows, TILING.width], 0, tl.float32, layout)
    else:
        return tl.full([TILING.rows, TILING.width], 0, tl.float32)


@triton.jit
def fetch(pointers: tl.tensor, valid: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Start loading rows, with zeros for those not valid. A loop or `arrive` awaits them."""
    if TILING.gluon:
        pointers, mask = _addresses(pointers, valid, TILING)
        return gl.load(pointers, mask, 0.0)
    else:
        return load_rows(pointers, valid, TILING.dim)


@triton.jit
def fetch_parts(pointers: tl.tensor, valid: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """`fetch` q or k: as a pair, if the tiling has a tail."""
    tile = fetch(pointers, valid, TILING)
    if TILING.tail_dim:
        TAIL: tl.constexpr = TILING.tail
        tile = tile, fetch(pointers + TILING.dim, valid, TAIL)
    return tile


@triton.jit
def arrive(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Finish a `fetch`, for a tile that is to combine with the others elementwise."""
    if TILING.gluon:
        tile = gl.convert_layout(tile, product_layout(TILING.width, TILING.warps, TILING.groups))
    return tile


@triton.jit
def as_rows(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Let a sum over the channels of a fetched tile combine with the other `[rows]` vectors."""
    if TILING.gluon:
        layout: tl.constexpr = product_layout(TILING.width, TILING.warps, TILING.groups)
        x = gl.convert_layout(x, gl.SliceLayout(1, layout))
    return x


@triton.jit
def along(AXIS: tl.constexpr, x: tl.tensor, tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Let a vector stand for the rows of a tile (AXIS=0), or for its columns (AXIS=1)."""
    if TILING.gluon:
        x = gl.convert_layout(x, gl.SliceLayout(1 - AXIS, tile.type.layout))
    return x


@triton.jit
def numbers(AXIS: tl.constexpr, tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Number a tile's rows (AXIS=0) or its columns (AXIS=1) from 0."""
    if TILING.gluon:
        return gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout))
    else:
        return tl.arange(0, tile.shape[AXIS])


@triton.jit
def laid_out(x: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Let a tile combine with the result of a product of its shape."""
    if TILING.gluon:
        x = gl.convert_layout(x, product_layout(x.shape[1], TILING.warps))
    return x


@triton.jit
def halves(x: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's left and right columns."""
    left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    return laid_out(left, TILING), laid_out(right, TILING)


@triton.jit
def beside(left: tl.tensor, right: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Undo `halves`."""
    both = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return laid_out(both, TILING)


@triton.jit
def shuffled(x: tl.tensor) -> tl.tensor:
    """In each run of 16 columns, move column 8j + 2c + e to 4c + 2j + e, within its thread."""
    by_run = x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2)
    return by_run.permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def hold(tile: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Keep a tile for several products. In Gluon it moves to shared memory."""
    if TILING.gluon:
        tile = smem.buffer_of(tile)
        smem.fence()
    return tile


@gluon.constexpr_function
def _finite_pairs(kind: Any) -> str:
    """`finite` for two values in one register, if `kind` is Gluon's type of a 16-bit tile."""
    if not hasattr(kind, "layout") or kind.scalar.primitive_bitwidth != 16:
        return ""
    pair, infinity = ("bf16x2", 0x7F807F80) if kind.scalar.is_bf16() else ("f16x2", 0x7C007C00)
    return (
        f"{{ .reg .b32 a, b; abs.{pair} a, $1; mov.b32 b, {infinity};"
        f"set.lt.u32.{pair} a, a, b; and.b32 $0, $1, a; }}"
    )


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """Put zeros in the place of what is not finite."""
    code: tl.constexpr = _finite_pairs(x.type)
    if code != "":  # the compiler would take each register apart, in three times the instructions
        return tl.inline_asm_elementwise(code, "=r,r", [x], x.dtype, is_pure=True, pack=2)
    else:
        return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, 0.0).to(x.dtype)


@triton.jit
def nan_if_nonfinite(x: tl.tensor) -> tl.tensor:
    """NaN for each row that is not finite, and else 0."""
    return tl.sum(x.to(tl.float32) * 0, 1)


@triton.jit
def store(pointers: tl.tensor, valid: tl.tensor, values: tl.tensor, TILING: tl.constexpr) -> None:
    """Round and store the valid rows."""
    if TILING.gluon:
        values = values.to(pointers.dtype.element_ty)
        pointers, mask = _addresses(pointers, valid, TILING)
        gl.store(pointers, gl.convert_layout(values, pointers.type.layout), mask)
    else:
        store_rows(pointers, valid, values, TILING.dim)
