"""Triton kernels and their launchers, which mirror the functions of `reference`.

Two schedules run FlashAttention's loops under a mask of bits, which both make from `marks`:

    masked    on contiguous tiles of keys. Its time grows with T², but it is faster for short rows
    union     on the keys that a few neighbouring queries chose, which it gathers, in linear time

`union` leaves the queries whose lists are most of what they see to `masked`.
`decode` serves a few queries on a cache.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from . import config, masked, union
from .decode import decode

__all__ = ["decode", "masked", "schedule", "union"]


def schedule(indices: Tensor | None, longest: int, dim: int) -> Any:
    """The `forward`, `backward` and `target` for queries that see up to `longest` keys."""
    if indices is None or not config.gathers(indices.shape[1], longest, dim):
        return masked
    forward, backward = (partial(x, longest=longest) for x in (union.forward, union.backward))
    return SimpleNamespace(forward=forward, backward=backward, target=union.target)
