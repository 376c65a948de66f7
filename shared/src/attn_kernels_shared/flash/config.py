"""The loops' tile sizes, by architecture, head size and block size."""

from dataclasses import replace
from functools import cache

from ..runtime.card import architecture
from ..runtime.sizes import padded_dim
from ..tile_ops import Tiling, largest_tile

# (tile width, largest tile): (forward, backward). Forward, several programs share a multiprocessor,
# so that one's exponentials run under another's products. That beats overlapping them within one.
HOPPER = {
    (64, 128): (
        Tiling(rows=128, step=128, warps=8, stages=2, max_registers=128, gluon=True),
        Tiling(rows=128, step=64, warps=4, stages=3, gluon=True),
    ),
    (64, 64): (
        Tiling(rows=64, step=64, warps=4, stages=2, max_registers=96, gluon=True),
        Tiling(rows=64, step=64, warps=4, stages=2, max_registers=168, gluon=True),
    ),
    (128, 128): (
        Tiling(rows=128, step=64, warps=8, stages=2, max_registers=128, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=3, gluon=True),
    ),
    (128, 64): (
        Tiling(rows=64, step=64, warps=4, stages=2, max_registers=168, room_for_q=True, gluon=True),
        Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
    ),
    (256, 128): (
        Tiling(rows=128, step=64, warps=8, stages=2, gluon=True),
        Tiling(rows=64, step=64, warps=8, stages=2, gluon=True),
    ),
    (256, 64): (
        Tiling(rows=64, step=32, warps=4, stages=2, gluon=True),
        Tiling(rows=64, step=64, warps=8, stages=2, gluon=True),
    ),
}

# The same keys, for `differentiate_queries`. Elsewhere it takes the portable backward's tiling.
HOPPER_QUERIES = {
    (64, 128): Tiling(rows=64, step=64, warps=4, stages=2, max_registers=128, gluon=True),
    (64, 64): Tiling(rows=64, step=64, warps=4, stages=2, max_registers=128, gluon=True),
    (128, 128): Tiling(rows=128, step=128, warps=8, stages=2, gluon=True),
    (128, 64): Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
    (256, 128): Tiling(rows=128, step=32, warps=8, stages=2, gluon=True),
    (256, 64): Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
}

# The same keys, for the forward in FP8.
HOPPER_FP8 = {
    (64, 128): Tiling(rows=64, step=128, warps=4, stages=2, max_registers=128, gluon=True),
    (64, 64): Tiling(rows=64, step=64, warps=4, stages=2, max_registers=96, gluon=True),
    (128, 128): Tiling(rows=64, step=128, warps=4, stages=2, max_registers=168, gluon=True),
    (128, 64): Tiling(rows=64, step=64, warps=4, stages=2, max_registers=128, gluon=True),
    (256, 128): Tiling(rows=128, step=128, warps=8, stages=2, gluon=True),
    (256, 64): Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
}

# The same keys, for blocks that are too small for Hopper's own products: (forward, backward).
HOPPER_NARROW = {
    (64, 32): (
        Tiling(rows=32, step=32, warps=1, stages=2),
        Tiling(rows=32, step=32, warps=2, stages=3),
    ),
    (128, 32): (
        Tiling(rows=32, step=32, warps=2, stages=3),
        Tiling(rows=32, step=32, warps=2, stages=2),
    ),
    (256, 32): (
        Tiling(rows=32, step=32, warps=4, stages=2),
        Tiling(rows=32, step=32, warps=4, stages=2),
    ),
    **{
        (width, 16): tuple(Tiling(rows=16, step=16, warps=n, stages=2) for n in (1, 2))
        for width in (64, 128, 256)
    },
}

# By tile width, for everything else. These are chosen to fit 99 KiB, and are not tuned.
PORTABLE = {
    64: (Tiling(rows=64, step=64, warps=4, stages=2), Tiling(rows=64, step=32, warps=4, stages=2)),
    128: (Tiling(rows=64, step=32, warps=4, stages=2), Tiling(rows=32, step=32, warps=4, stages=2)),
    256: (Tiling(rows=32, step=32, warps=4, stages=2), Tiling(rows=32, step=16, warps=8, stages=2)),
}


@cache
def _tilings(arch: int, dim: int, block_size: int | None) -> list[Tiling]:
    width, tile = padded_dim(dim), largest_tile(block_size)
    tilings = []
    chosen: tuple[Tiling, ...] = *PORTABLE[width], *PORTABLE[width][::-1]
    if arch == 90 and tile >= 64:
        chosen = *HOPPER[width, tile], HOPPER_QUERIES[width, tile], HOPPER_FP8[width, tile]
    elif arch == 90:
        chosen = *HOPPER_NARROW[width, tile], *chosen[2:]
    for tiling in chosen:
        rows, step = min(tiling.rows, tile), min(tiling.step, tile)
        sizes = replace(tiling, dim=dim, width=width, block_size=block_size or rows)
        tilings.append(replace(sizes, rows=rows, step=step))
    tilings[1] = replace(tilings[1], alignment=16)  # sums are kept in groups of 16 rows
    tilings[3] = replace(tilings[3], fp8=True)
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


def fp8_tiling(dim: int, block_size: int) -> Tiling:
    """The current GPU's tiling for `attend` in FP8, over listed blocks."""
    return _tilings(architecture(), dim, block_size)[3]
