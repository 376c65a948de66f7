"""Shared memory for the Gluon loops: a ring of stages that the copy engine fills."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

# Both were renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

OPERAND = tl.constexpr(gl.NVMMASharedLayout(128, 16))  # a tile that the tensor cores read


@gluon.jit
def allocate(desc: tl.tensor_descriptor, TILING: tl.constexpr) -> gl.shared_memory_descriptor:
    """Room for one tile of a `[B,T,H,D]` in each stage."""
    shape: tl.constexpr = [TILING.stages, 1, 1, TILING.step, TILING.width]
    return gl.allocate_shared_memory(desc.dtype, shape, desc.layout)


@gluon.jit
def tile_in(tiles: gl.shared_memory_descriptor, stage: tl.tensor) -> gl.shared_memory_descriptor:
    """One stage's tile, as a matrix."""
    return tiles.index(stage).reshape([tiles.shape[3], tiles.shape[4]])


@gluon.jit
def share(tile: tl.tensor) -> gl.shared_memory_descriptor:
    """Put a tile where the tensor cores can read it, once `publish` has been called."""
    return gl.allocate_shared_memory(tile.dtype, tile.shape, OPERAND, tile)


@gluon.jit
def publish() -> None:
    """Let the tensor cores and the copy engine see what all threads wrote to shared memory."""
    fence_async_shared()
    barrier()


@gluon.jit
def open_barriers(TILING: tl.constexpr) -> gl.shared_memory_descriptor:
    """One barrier for each stage, which completes a phase whenever the stage has been filled."""
    filled = gl.allocate_shared_memory(tl.int64, [TILING.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(tl.constexpr(TILING.stages)):
        mbarrier.init(filled.index(stage), count=1)
    return filled


@gluon.jit
def close_barriers(filled: gl.shared_memory_descriptor, TILING: tl.constexpr) -> None:
    for stage in gl.static_range(tl.constexpr(TILING.stages)):
        mbarrier.invalidate(filled.index(stage))
