"""A kernel's tile sizes and launch options."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..runtime.sizes import padded_dim

LARGEST_TILE = 128


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How one kernel is compiled."""

    rows: int  # that a program owns: queries forward, keys backward
    step: int  # the tokens of the other side that one step of its loop reads
    warps: int
    stages: int
    max_registers: int | None = None  # a cap that lets one more program share a multiprocessor
    gluon: bool = False
    dim: int = 0  # the head size
    width: int = 0  # and the channels of a tile
    block_size: int = 0  # the tokens in each block of a listed walk
    alignment: int = 1  # a walk's tiles start at multiples of this
    tail_dim: int = 0  # q's and k's channels after the first `dim`, in a second tile
    value_dim: int = 0  # v's head size, if it is not `dim`
    bit_mask: bool = False  # whether the walk is a `BitMaskWalk`
    gathered: bool = False  # whether that is a `GatheredWalk`, over a list of single keys
    padding_mask: bool = False  # whether it is a `PaddingMaskWalk`
    split: bool = False  # whether the backward is two kernels, so that neither needs atomic adds
    fp8: bool = False  # whether the forward's products are in e4m3
    room_for_q: bool = False  # whether the forward has registers to spare for q
    descending: bool = False  # whether a run goes from its last tile to its first

    def _for(self, dim: int) -> "Tiling":
        return replace(self, dim=dim, width=padded_dim(dim), tail_dim=0, value_dim=0)

    @cached_property
    def tail(self) -> "Tiling":
        """For the second tile of q and k."""
        return self._for(self.tail_dim)

    @cached_property
    def values(self) -> "Tiling":
        """For v, the output and their gradients."""
        return self._for(self.value_dim or self.dim)

    @property
    def tail_width(self) -> int:
        return self.tail.width if self.tail_dim else 0

    @property
    def channels(self) -> int:
        """Of a key's tiles and its value's together."""
        return self.width + self.tail_width + self.values.width

    @property
    def q_in_registers(self) -> bool:
        """That saves shared memory and reading it, but the product cannot skip a tile's zeros."""
        return self.room_for_q and 4 * self.dim > 3 * self.width and not self.tail_dim

    @property
    def itemsize(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def stage_bytes(self) -> int:
        """The size of the tiles that one step reads."""
        return self.itemsize * self.step * self.channels

    @property
    def groups(self) -> int:
        """In Gluon, the warp groups that share the same rows, and so divide their columns."""
        return max(1, 16 * self.warps // self.rows)

    def with_padding_mask(self, wanted: bool) -> "Tiling":
        return replace(self, padding_mask=True) if wanted else self

    def as_split(self) -> "Tiling":
        """Split a backward. Without sums, only the statistics' 16 bytes constrain its alignment."""
        return replace(self, split=True, alignment=min(self.alignment, 4))

    def for_this_mode(self) -> "Tiling":
        """Split a backward, if deterministic algorithms are required."""
        return self.as_split() if torch.are_deterministic_algorithms_enabled() else self

    def for_heads(self, dim: int, value_dim: int) -> "Tiling":
        """Fill in the head sizes. Tiles are powers of two, so 192 channels are 128 and a tail."""
        whole_rows = not self.gluon or self.groups == 1  # groups that share rows take no tail
        first = 128 if 128 < dim <= 192 and whole_rows else dim
        return replace(self._for(first), tail_dim=dim - first, value_dim=value_dim)


def largest_tile(block_size: int | None) -> int:
    """Tiles must divide a kernel's blocks, whose size is a multiple of 16, if it has any."""
    return math.gcd(block_size or 0, LARGEST_TILE)


def streaming_rows(dim: int) -> int:
    """The tokens that the memory-bound kernels before and after the loops handle at once."""
    return 4096 // padded_dim(dim)
