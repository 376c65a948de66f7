"""Tile sizes and limits."""

from typing import NamedTuple

from torch import Tensor

from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import padded_dim, power_of_two
from .._shared.tile_ops import Tiling

SCRATCH_BYTES = 896 * 2**20  # for the scores of the slabs in flight
ORDERED_PROGRAMS = 1024  # of `dense_keys`: enough for uneven ones to even out


class ScoreConfig(NamedTuple):
    columns: int  # queries times heads in a program
    key_block: int
    keys_per_program: int
    warps: int
    stages: int


def tile_channels(dim: int, element_size: int) -> int:
    """Rows are at least 128 bytes: Triton 3.6 has compiled narrower tiles wrongly on Hopper."""
    return power_of_two(dim, 128 // element_size)


def score_config(row_bytes: int, heads: int) -> ScoreConfig:
    """q and three key tiles fill half of Hopper's shared memory, so two programs take turns.

    Each query takes registers for its address, so a program has at most 32.
    """
    if architecture() != 90:  # these fit 99 KiB
        columns, key_block, stages = 128, 64 if row_bytes <= 256 else 16, 2
    else:
        columns, key_block, stages = (256, 64, 3) if row_bytes <= 256 else (128, 64, 2)
    return ScoreConfig(
        columns=min(columns, 32 * heads),
        key_block=key_block,
        keys_per_program=4096,
        warps=4,
        stages=stages,
    )


def select_capacity(topk: int) -> int:
    """The chosen keys that `select` makes room for in shared memory."""
    return 2048 if topk <= 2048 else 8192


def backward_heads(heads: int, dim: int, wgmma: bool) -> int:
    """The heads that one program of `backward` owns: as many as its registers hold grad_q for."""
    if dim > 192 and not wgmma:
        return 16  # TileLang cannot reduce the accumulator that 32 would give there
    return min(power_of_two(heads, 16), 64 if dim <= 128 else 32)


def dense_tiling(dim: int) -> Tiling:
    """For `dense_backward`. Its rows are the heads of a few queries, and its steps are keys."""
    width = padded_dim(dim)
    if architecture() == 90 and width <= 128:
        return Tiling(rows=128, step=64, warps=8, stages=3, gluon=True, dim=dim, width=width)
    return Tiling(rows=16, step=32, warps=4, stages=2, dim=dim, width=width)


def ordered_keys(dim: int) -> int:
    """The keys that a program of `dense_keys` owns."""
    return 128 if architecture() == 90 and dim <= 128 else 64 if dim <= 128 else 32


def is_short(q: Tensor, keys: int, topk: int, wgmma: bool) -> bool:
    """Whether a backward over all keys beats gathering the chosen ones, and scattering to them.

    A slot takes as long as about 115 pairs of a head and a key, and causality skips half the pairs.
    """
    tokens, heads, dim = q.shape
    fits = wgmma and dim <= 128 and 2 * tokens * keys <= SCRATCH_BYTES
    return fits and power_of_two(heads, 4) * keys <= 230 * topk
