"""Launching one kernel source as Triton or as Gluon, and the order in which its programs run."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..triton_tools.addressing import tile_geometry
from .smem import operand_layout
from .tiling import Tiling

_STATISTICS_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)


class Kernel:
    """Decorates a kernel with a `TILING` parameter, in the place of `triton.jit`.

    Parameters annotated `tl.int32` are sizes: a new value never recompiles. They and the
    descriptors cannot be grouped in tuples: Triton would specialise the former on their values, and
    version 3.6 cannot launch the latter.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        parameters = inspect.signature(source).parameters.values()
        sizes = [p.name for p in parameters if p.annotation is tl.int32]
        self._triton = triton.jit(source, do_not_specialize=sizes)
        self._gluon = gluon.jit(source, do_not_specialize=sizes)

    def __call__(self, programs: int, tiling: Tiling, **arguments: Any) -> None:
        (self._gluon if tiling.gluon else self._triton)[(programs,)](
            **arguments,
            TILING=tiling,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            maxnreg=tiling.max_registers,
            enable_fp_fusion=True,
        )


@cache
def _tile_layout(columns: int, itemsize: int) -> Any:
    return operand_layout(columns, 8 * itemsize, 4)


def describe(x: Tensor, tiling: Tiling, tile: tuple[int, int] | None = None) -> Any:
    """Describe an addressable `[B,T,H,D]` for the loop to stream, by default a step at a time."""
    (rows, columns), (shape, strides, _) = tile or (tiling.step, tiling.width), tile_geometry(x, 0)
    geometry = shape, strides, [1, 1, rows, columns]
    if tiling.gluon:
        return GluonDescriptor(x, *geometry, _tile_layout(columns, tiling.itemsize))
    return TensorDescriptor(x, *geometry)


def describe_tail(x: Tensor, tiling: Tiling) -> Any:
    """`describe` the tail of q or k, or give None if the tiling has none."""
    return describe(x, tiling.tail) if tiling.tail_dim else None


def describe_statistics(statistics: Tensor, tiling: Tiling) -> Any:
    """Describe the statistics that `store_statistics` wrote."""
    geometry = [statistics.numel()], [1], [tiling.step]
    if tiling.gluon:
        return GluonDescriptor(statistics, *geometry, _STATISTICS_LAYOUT)
    return TensorDescriptor(statistics, *geometry)


@triton.jit
def take_turns(
    tiles: tl.tensor, heads: tl.tensor, at_once: tl.tensor, program: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and tile, where `at_once` heads advance together, tile by tile."""
    if program is None:
        program = tl.program_id(0)
    leader = program // (tiles * at_once) * at_once
    peers, turn = tl.minimum(at_once, heads - leader), program - leader * tiles
    return leader + turn % peers, turn // peers
