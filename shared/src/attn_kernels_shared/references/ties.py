"""Making equal keys tie in a reference.

A matrix product on the CPU rounds each column its own way, so equal keys can score differently.
"""

import torch
from torch import Tensor


def first_equal(keys: Tensor) -> Tensor:
    """For each row of `[...,S,D]`, the first with the same bits, whose score it is to take."""
    rows = torch.arange(keys.shape[-2], device=keys.device).expand(keys.shape[:-1])
    if keys.numel() == 0:
        return rows
    bits = keys.detach().flatten(0, -2).contiguous().view(torch.uint8)
    kind = bits.unique(dim=0, return_inverse=True)[1].view(rows.shape)
    first = rows.new_empty(*rows.shape[:-1], rows.numel())
    return first.scatter_reduce_(-1, kind, rows, "amin", include_self=False).gather(-1, kind)
