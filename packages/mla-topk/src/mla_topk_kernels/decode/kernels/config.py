"""Which kernel a call gets, and how its keys are split."""

from functools import cache

import torch
from torch import Tensor

from ..._shared.runtime.card import architecture
from ..._shared.runtime.sizes import ceil_div

MOST_SPLITS = 32
TILE = 64  # split s takes the slots of tiles s, s + splits, and so on
PORTABLE_HEADS, PORTABLE_KEYS = 16, 32
MERGE_WARPS = 1  # more would sum the splits through shared memory

_REPEATABLE_SPLITS = 4
_START_AND_END = 3  # of a program, in the time of a tile


def fits_hopper_kernel(q: Tensor, cache: Tensor, dim_v: int) -> bool:
    unpacks = cache.dtype != torch.uint8 or q.dtype == torch.bfloat16
    return architecture() == 90 and dim_v == 512 and q.shape[2] in (512, 576) and unpacks


@cache
def _fastest_splits(blocks: int, tiles: int, multiprocessors: int) -> int:
    def time(splits: int) -> int:
        waves = ceil_div(blocks * splits, multiprocessors)
        return waves * (ceil_div(tiles, splits) + _START_AND_END)

    return min(range(1, min(tiles, MOST_SPLITS) + 1), key=time)


def splits_for(q: Tensor, topk: int, heads_at_once: int, wanted: int | None) -> int:
    """The programs that share one query's slots, for one block of its heads."""
    tiles = ceil_div(topk, TILE)
    if wanted is None and q.is_cuda and not torch.are_deterministic_algorithms_enabled():
        multiprocessors = torch.cuda.get_device_properties(q.device).multi_processor_count
        return _fastest_splits(len(q) * ceil_div(q.shape[1], heads_at_once), tiles, multiprocessors)
    return min(wanted or _REPEATABLE_SPLITS, tiles, MOST_SPLITS)
