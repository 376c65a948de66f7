"""Ordinary keys and values in a transformers cache."""

from typing import Any

from torch import Tensor

from .layout import Layout


def with_cached(k: Tensor, v: Tensor, layout: Layout, cache: Any, layer_idx: int) -> list[Tensor]:
    """Store k and v `[B,T,Hkv,D]` in any cache. Return all that the call sees, `[B,S,Hkv,D]`."""
    if cache is None:
        return [k, v]
    cached = cache.update(k.transpose(1, 2), v.transpose(1, 2).to(k.dtype), layer_idx)
    return [x.transpose(1, 2) for x in cached] if layout.continues else [k, v]
