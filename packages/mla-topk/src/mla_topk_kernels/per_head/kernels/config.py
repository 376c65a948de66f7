"""Which kernels a call gets, and their tile sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from ..._shared.flash.config import PORTABLE
from ..._shared.runtime.card import architecture
from ..._shared.runtime.sizes import ceil_div, padded_dim, power_of_two
from ..._shared.tile_ops import Tiling

SCRATCH_BYTES = 512 * 2**20  # for one slab's mask, or its probabilities
SLAB_UNIT = 128  # every tile's rows divide this
RUN = 2048  # the slots or tiles that the kernels around the loops read at once
MARK_WINDOW = 2**17  # the keys whose marks a program holds in shared memory
PICK_WARPS = 16  # four slots a thread take few enough registers for full occupancy
CROWDED = 0.85  # the share of the visible keys from which the masked kernels are the faster
CROWDED_RUN = 512  # the queries that are judged together, so that few tiles get both kernels
_ENOUGH_PROGRAMS = 128  # to fill a GPU

# The most channels in the tiles of a key and its value: (forward, backward, grad_q when split).
HOPPER = {
    256: (
        Tiling(rows=128, step=64, warps=8, stages=2, max_registers=128, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=3, gluon=True),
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

# The same keys: the union's (forward, backward).
HOPPER_UNION = {
    128: (
        Tiling(rows=64, step=128, warps=4, stages=2, max_registers=168, gluon=True),
        Tiling(rows=128, step=128, warps=8, stages=1, gluon=True),
    ),
    256: (HOPPER[256][0], Tiling(rows=128, step=64, warps=8, stages=1, gluon=True)),
    320: (
        Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
        Tiling(rows=128, step=64, warps=8, stages=1, gluon=True),
    ),
    512: (HOPPER[512][0], Tiling(rows=128, step=64, warps=8, stages=1, gluon=True)),
}


@dataclass(frozen=True, kw_only=True)
class TargetConfig:
    rows: int  # queries, or for the union queries times heads
    keys: int
    channels: int = 64  # in one product
    warps: int
    stages: int
    # The rest is for the union's kernel.
    members: int = 1  # the heads of a query in one product. Spare ones waste their rows
    reuse: int = 1  # the products that share one load of the keys
    prefetches: str = "heads"  # what it loads ahead: the next "tiles", "heads" or "channels"


def _channels(dim: int, dim_v: int) -> int:
    sizes = Tiling(rows=0, step=0, warps=0, stages=0).for_heads(dim, dim_v)
    return 512 if max(sizes.width, sizes.values.width) > 128 else sizes.channels


@cache
def _tilings(arch: int, dim: int, dim_v: int) -> list[Tiling]:
    if arch == 90:
        chosen = HOPPER[max(_channels(dim, dim_v), 256)]
    else:
        forward, backward = PORTABLE[padded_dim(max(dim, dim_v))]
        chosen = forward, backward, replace(backward, step=32, stages=1)  # a word of the mask
    return [replace(tiling.for_heads(dim, dim_v), bit_mask=True) for tiling in chosen]


@cache
def _union_tilings(arch: int, dim: int, dim_v: int) -> list[Tiling]:
    if arch == 90:
        chosen = HOPPER_UNION[min(x for x in HOPPER_UNION if x >= _channels(dim, dim_v))]
    else:
        forward, backward = PORTABLE[padded_dim(max(dim, dim_v))]
        chosen = forward, replace(backward, stages=1)
    return [replace(x.for_heads(dim, dim_v), bit_mask=True, gathered=True) for x in chosen]


def forward_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[0]


def backward_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[1]


def queries_tiling(dim: int, dim_v: int) -> Tiling:
    return _tilings(architecture(), dim, dim_v)[2]


def union_forward_tiling(dim: int, dim_v: int) -> Tiling:
    return _union_tilings(architecture(), dim, dim_v)[0]


def union_backward_tiling(dim: int, dim_v: int) -> Tiling:
    return _union_tilings(architecture(), dim, dim_v)[1]


def target_config(dim: int) -> TargetConfig:
    if architecture() != 90:
        return TargetConfig(rows=64, keys=64, warps=4, stages=1)
    keys, stages = 128 if dim <= 192 else 64, 2 if dim > 128 else 3
    return TargetConfig(rows=128, keys=keys, warps=8, stages=stages)


def _members(ratio: int, most: int = 16) -> int:
    """How many of a KV head's `ratio` query heads share one product.

    It is the largest power of two that pads them by at most one head, or a sixth if that is more.
    """
    members = min(power_of_two(ratio, 1), most)
    while -ratio % members > max(1, ratio // 6):
        members //= 2
    return members


def union_target_config(dim: int, heads: int, kv_heads: int) -> TargetConfig:
    """Programs of one warp group share a multiprocessor, and hide each other's exponentials.

    With few heads the lists are much of the cost, so fewer members make fewer and larger groups.
    """
    ratio, few_heads = heads // kv_heads, heads <= 16
    if architecture() != 90:
        return replace(target_config(dim), members=_members(ratio))
    base = TargetConfig(rows=64, keys=128, warps=4, stages=2)
    if dim > 128:
        # With several members a thread sums two heads in one register. 128 rows still spill a
        # little, but read the keys half as often.
        rows, stages = (128, 3) if ratio > 1 and dim <= 192 else (64, 4)
        return replace(
            base, rows=rows, stages=stages, members=_members(ratio), prefetches="channels"
        )
    members = math.gcd(ratio, 4 if few_heads else 8)
    # If three or more products can share one load of a tile of keys, that gains more than
    # prefetching does. Seven heads are faster as one product, padded to eight.
    if dim > 96 and ratio // members in (3, 4, 5, 6, 8):
        return replace(base, channels=128, stages=1, members=members, reuse=ratio // members)
    members = _members(ratio, 8 if few_heads else 16)
    # Loading the next tile early needs room for storing this one, which shrinks with `members`.
    # It gains most with few KV heads, since a tile then takes few steps.
    early = dim <= 64 or members > 8 or (dim > 96 and members >= 4 and kv_heads <= 4)
    prefetches = "tiles" if early else "heads"
    channels = 32 if -dim % 64 >= 32 else 64
    return replace(base, channels=channels, members=members, prefetches=prefetches)


def target_shares(groups: int) -> int:
    """The programs among which the tiles of each group's union are shared out."""
    return min(max(8, 16 * _ENOUGH_PROGRAMS // groups), 64)


def decode_config(dim: int) -> tuple[int, int]:
    """The stages of the decoding kernel, and the programs that then share a multiprocessor."""
    return (3, 512 // padded_dim(dim)) if architecture() == 90 else (1, 2)


def gathers(topk: int, longest: int, dim: int) -> bool:
    """Whether to take the union's kernels, for queries that see up to `longest` keys.

    On shorter rows a union is most of what its group sees. Contiguous tiles are then up to a fifth
    faster, except for the narrowest and the widest heads.
    """
    return longest > (4 if 64 < dim <= 192 else 3) * topk


def leaves_crowded(most_listed: int, longest: int, tiling: Tiling) -> bool:
    """Whether to look for crowded unions, which costs about 2% if there are none.

    The masked kernels are the faster only on tiles of 128 channels, outside deterministic mode.
    """
    width = max(tiling.width, tiling.values.width)
    return (
        width == 128 and most_listed >= longest and not torch.are_deterministic_algorithms_enabled()
    )


def group_size(programs: int, most: int) -> int:
    """The queries in a group, given the `programs` that there would be with one in each."""
    return max(1, min(most, programs // _ENOUGH_PROGRAMS))


def heads_at_once(tokens: int, tiling: Tiling) -> int:
    """How many heads advance together, tile by tile, so that all their long tiles start early.

    What more of them stream would no longer share the L2 cache.
    """
    return max(1, 2**24 * tiling.step // (tokens * tiling.stage_bytes))


def slabs(tokens: int, bytes_each: int, unit: int = SLAB_UNIT, wanted: int = 0) -> Iterator[range]:
    """Split tokens evenly into as few runs as have room for their scratch.

    The room is the bytes `wanted`, from one to two times `SCRATCH_BYTES`.
    """
    count = ceil_div(tokens * bytes_each, min(max(wanted, SCRATCH_BYTES), 2 * SCRATCH_BYTES))
    size = ceil_div(tokens, count * unit) * unit
    return (range(first, min(first + size, tokens)) for first in range(0, tokens, size))
