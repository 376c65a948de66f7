"""What `fp8=True` rounds, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared.checks import precise_dtype
from ._shared.layers import without_padding
from ._shared.references.fp8 import E4M3_MAX, up_to_power_of_two


def key_mean(k: Tensor, keep: Tensor | None) -> Tensor:
    """`[B,Hkv,D]`, for keys that are zero in padding. It is 0 where it would not be finite."""
    count = max(k.shape[1], 1) if keep is None else keep.sum(1)[:, None, None]
    return (k.sum(1, dtype=precise_dtype(k.dtype)) / count).nan_to_num(0, 0, 0)


def _in_e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).to(x.dtype)


def _rounded(x: Tensor, run: int) -> Tensor:
    """Round `[B,T,H,D]` to e4m3, under a power of two for each head and `run` of tokens."""
    runs = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % run)).unflatten(1, (-1, run))
    largest = runs.nan_to_num(0, 0, 0).abs().amax((2, 4), keepdim=True)
    scale = up_to_power_of_two((largest / E4M3_MAX).clamp(min=2.0**-60))
    return (_in_e4m3(runs / scale + 0 * runs) * scale).flatten(1, 2)[:, : x.shape[1]]


def rounded_inputs(
    q: Tensor, k: Tensor, v: Tensor, block_size: int, keep: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Round each query, and each block of values and of keys less their mean.

    q and k get D more channels, which add the exact product of a query with that mean back.
    """
    q, k, v = (x.to(precise_dtype(x.dtype)) for x in (q, k, v))
    k, v = without_padding(k, keep), without_padding(v, keep)
    mean, run = key_mean(k, keep)[:, None].expand_as(k), math.gcd(block_size, 64)
    q, k = torch.cat([_rounded(q, 1), q], 3), torch.cat([_rounded(k - mean, run), mean], 3)
    return q, k, _rounded(v, run)


def rounded_probabilities(p: Tensor) -> Tensor:
    """Round each row under the scale that makes its largest 256."""
    scale = p.amax(-1, keepdim=True) / 256 if p.numel() else 1
    return _in_e4m3(p / scale) * scale
