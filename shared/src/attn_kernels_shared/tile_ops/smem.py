"""Shared memory for the Gluon loops: a ring of stages that the copy engine (TMA) fills.

A loop refills a stage just after it has started the next step's first products. All its warps must
meet for that, and there they leave the tensor cores busy while they do.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
)

# These were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_start_loads = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def operand_layout(columns: int, bits: int = 16, rank: int = 2) -> Any:
    """That of a tile which the tensor cores read."""
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank=rank)


@gluon.jit
def allocate(desc: tl.tensor_descriptor, TILING: tl.constexpr) -> gl.shared_memory_descriptor:
    """Shared memory for one tile of a `[B,T,H,D]` in each stage."""
    shape: tl.constexpr = [TILING.stages, 1, 1, desc.block_shape[2], desc.block_shape[3]]
    return gl.allocate_shared_memory(desc.dtype, shape, desc.layout)


@gluon.jit
def tile_in(tiles: gl.shared_memory_descriptor, stage: tl.tensor) -> gl.shared_memory_descriptor:
    """One stage's tile, as a matrix."""
    tile = tiles.index(stage)
    if len(tile.shape) > 2:
        tile = tile.reshape([tile.shape[2], tile.shape[3]])
    return tile


@gluon.constexpr_function
def copy_layout(warps: int) -> Any:
    """Eight lanes take 128 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def read(tile: gl.shared_memory_descriptor) -> tl.tensor:
    """Bring a tile into the registers, to change it and store it back."""
    return tile.load(copy_layout(gl.num_warps()))


@gluon.jit
def start_tile(
    descs: tl.tuple,
    at: tl.tuple,
    arrived: gl.shared_memory_descriptor,
    rings: tl.tuple,
    stage: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """Start copying the tile `at` a batch, head and token, and its tail if it has one."""
    for part in gl.static_range(len(descs)):
        place = [at[0], at[1], at[2], part * descs[0].block_shape[3]]
        start_copy(descs[part], place, arrived, rings[part].index(stage), wanted)


@gluon.jit
def start_rows(tile: gl.shared_memory_descriptor, pointers: tl.tensor, DIM: tl.constexpr) -> None:
    """Start gathering rows of `DIM` channels. Hopper's copy engine cannot, so the threads do."""
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, copy_layout(gl.num_warps())))[None, :]
    if tile.shape[1] > DIM:
        _start_loads(tile, pointers[:, None] + channels, channels < DIM)
    else:
        _start_loads(tile, pointers[:, None] + channels)


@gluon.jit
def arrive_after_rows(arrived: gl.shared_memory_descriptor) -> None:
    """Have each thread arrive at a stage's barrier once its part of `start_rows` has landed."""
    async_copy.mbarrier_arrive(arrived, increment_count=False)


@gluon.constexpr_function
def piece_sizes(dim: int, width: int) -> tuple[int, ...]:
    """The fewest runs of channels, each a power of two, that cover `dim` with little to spare."""
    rest = max(16, 1 << (dim - width // 2 - 1).bit_length())
    return (width,) if not dim > width // 2 > rest else (width // 2, rest)


@gluon.jit
def start_product(
    rows: tl.tuple, columns: tl.tuple, layout: tl.constexpr, dim: tl.constexpr = 0
) -> tl.tensor:
    """Start rows·columnsᵀ, for tiles in shared memory and their tails if they have them.

    Given the tiles' `dim`, it skips most of the zeros that fill them up to a power of two.
    """
    PIECES: tl.constexpr = piece_sizes(dim, rows[0].shape[1])
    total = gl.full([rows[0].shape[0], columns[0].shape[0]], 0, tl.float32, layout)
    for i in gl.static_range(len(PIECES)):
        a = rows[0].slice(i * PIECES[0], PIECES[i], 1)
        b = columns[0].slice(i * PIECES[0], PIECES[i], 1)
        total = warpgroup_mma(a, b.permute([1, 0]), total, use_acc=i > 0, is_async=True)
    if len(rows) > 1:
        total = warpgroup_mma(rows[1], columns[1].permute([1, 0]), total, is_async=True)
    return total


@gluon.jit
def as_operand(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Let a tile in the registers be the left side of a product that adds to `total`."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, total.type.layout, k_width=2))


@gluon.jit
def hidden_zero(first: tl.tensor) -> tl.tensor:
    """0 for any token, though the compiler cannot tell, with which a loop indexes a `buffer`.

    Given a constant, it would hold every product's addresses in registers across the loop.
    """
    return first >> 31


@gluon.jit
def buffer(
    rows: tl.constexpr, width: tl.constexpr, dtype: tl.constexpr
) -> gl.shared_memory_descriptor:
    """Shared memory for one tile, behind an index that a loop can hide from the compiler."""
    layout: tl.constexpr = operand_layout(width, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, [1, rows, width], layout)


@gluon.jit
def buffer_of(tile: tl.tensor) -> gl.shared_memory_descriptor:
    """Put a tile where the tensor cores can read it, once `fence` has been called."""
    place = buffer(tile.shape[0], tile.shape[1], tile.dtype)
    place.index(0).store(tile)
    return place


@gluon.jit
def fence() -> None:
    """Let the tensor cores and the copy engine see what all threads wrote to shared memory."""
    fence_async_shared()
    barrier()


@gluon.jit
def open_barriers(TILING: tl.constexpr) -> gl.shared_memory_descriptor:
    """One barrier for each stage, which completes a phase whenever the stage has been filled."""
    filled = gl.allocate_shared_memory(tl.int64, [TILING.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(tl.constexpr(TILING.stages)):
        mbarrier.init(filled.index(stage), count=32 * TILING.warps if TILING.gathered else 1)
    return filled


@gluon.jit
def close_barriers(filled: gl.shared_memory_descriptor, TILING: tl.constexpr) -> None:
    barrier()
    for stage in gl.static_range(tl.constexpr(TILING.stages)):
        mbarrier.invalidate(filled.index(stage))
