"""The paged key cache and selecting from it, in plain PyTorch: the definition, and the CPU path.

An FP8 page holds all its keys in e4m3, and then their fp32 scales.
"""

import torch
from torch import Tensor

from .. import reference

SCALE_BYTES = 4


def keys_and_scales(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of an FP8 cache: uint8 `[pages,page_size,D]`, and fp32 `[pages,page_size]`."""
    page_size, dim = cache.shape[1], cache.shape[2] - SCALE_BYTES
    keys, scales = cache.flatten(1).split([page_size * dim, page_size * SCALE_BYTES], 1)
    return keys.unflatten(1, (page_size, dim)), scales.view(torch.float32)


def write(cache: Tensor, k: Tensor, slots: Tensor, ue8m0: bool, hadamard: bool) -> None:
    """Store each row of `k` in its slot, if the cache has that."""
    pages, page_size, _ = cache.shape
    valid = (slots >= 0) & (slots < pages * page_size)
    at = slots[valid] // page_size, slots[valid] % page_size
    if cache.dtype == torch.uint8:
        (keys, scales), (rounded, scale) = (
            keys_and_scales(cache),
            reference.quantize(k[valid], ue8m0, hadamard),
        )
        keys[at], scales[at] = rounded.view(torch.uint8), scale
    else:
        cache[at] = k[valid].to(cache.dtype)


def read(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor | None]:
    """The keys in some valid slots, and their scales if they have any."""
    at = slots // cache.shape[1], slots % cache.shape[1]
    if cache.dtype != torch.uint8:
        return cache[at], None
    keys, scales = keys_and_scales(cache)
    return keys[at].view(torch.float8_e4m3fn), scales[at]


def visible_keys(cache: Tensor, table: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The indices and slots of a request's first keys, but for those on pages that don't exist."""
    pages, page_size, _ = cache.shape
    index = torch.arange(max(0, min(length, len(table) * page_size)), device=cache.device)
    page = table[index // page_size]
    valid = (page >= 0) & (page < pages)
    return index[valid].int(), (page * page_size + index % page_size)[valid].int()


def topk(
    q: Tensor,
    weights: Tensor,
    q_scale: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    requests: Tensor | None,
    count: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return each query's best `count` indices in rising order, and their slots."""
    indices, slots = (lengths.new_full((len(q), count), -1) for _ in range(2))
    if not (count and cache.numel() and page_table.numel()):
        return indices, slots
    weights = weights if q_scale is None else weights * q_scale
    for t, request in enumerate(range(len(q)) if requests is None else requests.tolist()):
        if 0 <= request < len(page_table):
            index, slot = visible_keys(cache, page_table[request], int(lengths[t]))
            every, own = index.new_tensor([[0, len(index)]]), slice(t, t + 1)
            inputs = q[own], weights[own], *read(cache, slot), every, min(count, len(index))
            best = reference.topk(*inputs, scale)[0][0].sort().values
            indices[t, : len(best)], slots[t, : len(best)] = index[best], slot[best]
    return indices, slots
