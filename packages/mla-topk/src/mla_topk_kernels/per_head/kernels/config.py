"""Which kernels a call gets, and their tile sizes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from ..._shared.flash.config import PORTABLE
from ..._shared.runtime.card import architecture
from ..._shared.runtime.sizes import ceil_div, padded_dim
from ..._shared.tile_ops import Tiling

SCRATCH_BYTES = 512 * 2**20  # for one slab's mask, or its probabilities
SLAB_UNIT = 128  # every tile's rows divide this
RUN = 2048  # the slots or tiles that the kernels around the loops read at once
GATHERED_KEYS = 64
GATHERED_HEADS = 16

# The most channels in the tiles of a key and its value: (forward, backward, grad_q when split).
HOPPER = {
    256: (
        Tiling(rows=128, step=64, warps=8, stages=2, max_registers=128, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=2, gluon=True),
        Tiling(rows=128, step=128, warps=8, stages=2, gluon=True),
    ),
    320: (
        Tiling(rows=128, step=128, warps=8, stages=2, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=2, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=3, gluon=True),
    ),
    512: (
        Tiling(rows=128, step=64, warps=8, stages=2, gluon=True),
        Tiling(rows=64, step=64, warps=8, stages=2, gluon=True),
        Tiling(rows=128, step=32, warps=8, stages=2, gluon=True),
    ),
}


class TargetConfig(NamedTuple):
    queries: int
    keys: int
    channels: int  # in one step of the loop
    warps: int
    stages: int


@cache
def _tilings(arch: int, dim: int, dim_v: int) -> list[Tiling]:
    sizes = Tiling(rows=0, step=0, warps=0, stages=0).for_heads(dim, dim_v)
    channels = sizes.width + sizes.tail_width + sizes.values.width
    widest = max(sizes.width, sizes.values.width)
    if arch == 90:
        chosen = HOPPER[512 if widest > 128 else max(channels, 256)]
    else:
        forward, backward = PORTABLE[padded_dim(max(dim, dim_v))]
        chosen = forward, backward, replace(backward, step=32, stages=1)  # a word of the mask
    return [replace(tiling.for_heads(dim, dim_v), bit_mask=True) for tiling in chosen]


def forward_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[0]


def backward_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[1]


def queries_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[2]


def target_config(dim: int) -> TargetConfig:
    if architecture() == 90:
        return TargetConfig(
            queries=128,
            keys=128 if dim <= 192 else 64,
            channels=64,
            warps=8,
            stages=2 if dim > 128 else 3,
        )
    return TargetConfig(queries=64, keys=64, channels=64, warps=4, stages=1)


def gathers(q: Tensor, k: Tensor, indices: Tensor) -> bool:
    """Whether gathering each query's keys beats computing on all that it sees.

    Tensor cores take about 180 pairs of one head in the time that a key is gathered. Sequences may
    be packed, so only the keys beyond the number of queries are sure to be seen.
    """
    (tokens, heads, _), (keys, kv_heads, _) = q.shape, k.shape
    rows = ceil_div(tokens, SLAB_UNIT) * SLAB_UNIT * heads
    return 180 * kv_heads * indices.numel() < rows * (keys - tokens)


def heads_at_once(tokens: int, tiling: Tiling) -> int:
    """How many heads advance together, tile by tile, so that all their long tiles start early.

    What more of them stream would no longer share the L2 cache.
    """
    return max(1, 2**24 * tiling.step // (tokens * tiling.stage_bytes))


def slabs(tokens: int, bytes_each: int) -> Iterator[range]:
    """Split tokens evenly into as few runs as have room for their scratch."""
    count = ceil_div(tokens * bytes_each, SCRATCH_BYTES)
    size = ceil_div(tokens, count * SLAB_UNIT) * SLAB_UNIT
    return (range(first, min(first + size, tokens)) for first in range(0, tokens, size))
