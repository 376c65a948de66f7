"""Tile sizes and launch options, by architecture, head size and block size."""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch

from ..runtime.card import architecture
from ..runtime.sizes import padded_dim

LARGEST_TILE = 128


@dataclass(frozen=True)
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
    marked: bool = False  # whether the walk comes from `marked`
    holes: bool = False  # or from `holed`
    ordered: bool = False  # whether `differentiate` leaves grad_q to `differentiate_queries`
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
    def stage_bytes(self) -> int:
        """The size of the tiles that one step reads."""
        return 2 * self.step * (self.width + self.tail_width + self.values.width)

    @property
    def groups(self) -> int:
        """In Gluon, the warp groups that share the same rows, and so divide their columns."""
        return max(1, 16 * self.warps // self.rows)

    def with_holes(self, holes: bool) -> "Tiling":
        return replace(self, holes=True) if holes else self

    def in_order(self) -> "Tiling":
        """Make a backward `ordered`. Without sums, only the statistics' 16 bytes align its walk."""
        return replace(self, ordered=True, alignment=min(self.alignment, 4))

    def for_this_mode(self) -> "Tiling":
        """Make a backward `ordered`, if deterministic algorithms are required."""
        return self.in_order() if torch.are_deterministic_algorithms_enabled() else self

    def for_heads(self, dim: int, value_dim: int) -> "Tiling":
        """Fill in the head sizes. Tiles are powers of two, so 192 channels are 128 and a tail."""
        whole_rows = not self.gluon or self.groups == 1  # groups that share rows take no tail
        first = 128 if 128 < dim <= 192 and whole_rows else dim
        return replace(self._for(first), tail_dim=dim - first, value_dim=value_dim)


# (tile width, largest tile): (forward, backward). Forward, several programs share a multiprocessor,
# so that one's exponentials run under another's products. That beats overlapping them within one.
HOPPER = {
    (64, 128): (Tiling(128, 128, 8, 2, 128, True), Tiling(128, 64, 4, 3, None, True)),
    (64, 64): (Tiling(64, 64, 4, 2, 96, True), Tiling(64, 64, 4, 2, 168, True)),
    (128, 128): (Tiling(128, 64, 8, 2, 128, True), Tiling(128, 64, 8, 2, None, True)),
    (128, 64): (Tiling(64, 64, 4, 2, None, True), Tiling(64, 64, 4, 2, None, True)),
    (256, 128): (Tiling(128, 64, 8, 2, None, True), Tiling(64, 64, 8, 2, None, True)),
    (256, 64): (Tiling(64, 32, 4, 2, None, True), Tiling(64, 64, 8, 2, None, True)),
}

# The same keys, for `differentiate_queries`. Elsewhere it takes the portable backward's tiling.
HOPPER_QUERIES = {
    (64, 128): Tiling(64, 64, 4, 2, 128, True),
    (64, 64): Tiling(64, 64, 4, 2, 128, True),
    (128, 128): Tiling(128, 128, 8, 2, None, True),
    (128, 64): Tiling(64, 64, 4, 2, None, True),
    (256, 128): Tiling(128, 32, 8, 2, None, True),
    (256, 64): Tiling(64, 64, 4, 2, None, True),
}

# By tile width, for everything else. These are chosen to fit 99 KiB, and are not tuned.
PORTABLE = {
    64: (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    128: (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2)),
    256: (Tiling(32, 32, 4, 2), Tiling(32, 16, 8, 2)),
}


def largest_tile(block_size: int | None) -> int:
    """Tiles must divide a kernel's blocks, whose size is a multiple of 16, if it has any."""
    return math.gcd(block_size or 0, LARGEST_TILE)


def streaming_rows(dim: int) -> int:
    """The tokens that the memory-bound kernels before and after the loops handle at once."""
    return 4096 // padded_dim(dim)


@cache
def _tilings(arch: int, dim: int, block_size: int | None) -> list[Tiling]:
    width, tile = padded_dim(dim), largest_tile(block_size)
    tilings = []
    chosen = *PORTABLE[width], PORTABLE[width][1]
    if arch == 90 and tile >= 64:
        chosen = *HOPPER[width, tile], HOPPER_QUERIES[width, tile]
    for tiling in chosen:
        rows, step = min(tiling.rows, tile), min(tiling.step, tile)
        sizes = replace(tiling, dim=dim, width=width, block_size=block_size or rows)
        tilings.append(replace(sizes, rows=rows, step=step))
    tilings[1] = replace(tilings[1], alignment=16)  # sums are kept in groups of 16 rows
    return tilings


def forward_tiling(dim: int, block_size: int | None = None) -> Tiling:
    """The current GPU's tiling for `attend`."""
    return _tilings(architecture(), dim, block_size)[0]


def backward_tiling(dim: int, block_size: int | None = None) -> Tiling:
    """The current GPU's tiling for `differentiate`."""
    return _tilings(architecture(), dim, block_size)[1]


def queries_tiling(dim: int, block_size: int | None = None) -> Tiling:
    """The current GPU's tiling for `differentiate_queries`."""
    return _tilings(architecture(), dim, block_size)[2]
