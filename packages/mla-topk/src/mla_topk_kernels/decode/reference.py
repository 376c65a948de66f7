"""The paged latent cache and decoding in plain PyTorch: the definition, and the CPU path.

An FP8 row is 512 e4m3 values, an fp32 scale for each 128 of them, and 64 rotary channels in bf16.
Scales are written as powers of two, because FlashMLA on Blackwell reads only their exponents.
"""

import math

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from .._shared.checks import precise_dtype
from .._shared.references.fp8 import E4M3_MAX, up_to_power_of_two
from .._shared.scoring import Scoring
from ..softmax import pairs, softmax_with_sink

VALUES, SCALED_TOGETHER, ROTARY = 512, 128, 64
SCALES_AT = VALUES
ROTARY_AT = SCALES_AT + 4 * (VALUES // SCALED_TOGETHER)
ROW_BYTES = ROTARY_AT + 2 * ROTARY
LEAST_PEAK = 1e-30  # a group of zeros still gets a scale to divide by

_CHUNK_ELEMENTS = 2**24


def pack(kv: Tensor) -> Tensor:
    """Turn `[T,576]` into FP8 rows, uint8 `[T,656]`."""
    groups = kv[:, :VALUES].float().unflatten(1, (-1, SCALED_TOGETHER))
    peaks = groups.abs().amax(2).clamp_min(LEAST_PEAK)
    # Divided by a number, CUDA would multiply by its inverse instead.
    scales = up_to_power_of_two(peaks / torch.full_like(peaks, E4M3_MAX))
    values = (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
    parts = values, scales, kv[:, VALUES:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)


def unpack(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn FP8 rows `[...,656]` into `[...,576]`."""
    values = rows[..., :SCALES_AT].view(torch.float8_e4m3fn).to(precise_dtype(dtype))
    scales = rows[..., SCALES_AT:ROTARY_AT].view(torch.float32)
    values = (values.unflatten(-1, (-1, SCALED_TOGETHER)) * scales[..., None]).flatten(-2)
    return torch.cat([values, rows[..., ROTARY_AT:].view(torch.bfloat16)], -1).to(dtype)


def _locate(cache: Tensor, slots: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Which slots the cache has, and the pages and offsets of those."""
    pages, page_size, _ = cache.shape
    valid = (slots >= 0) & (slots < pages * page_size)
    return valid, (slots[valid] // page_size, slots[valid] % page_size)


def write(cache: Tensor, kv: Tensor, slots: Tensor) -> None:
    """Store each row of `kv` in its slot, if the cache has that."""
    valid, at = _locate(cache, slots)
    cache[at] = pack(kv[valid]) if cache.dtype == torch.uint8 else kv[valid].to(cache.dtype)


def gathered_attention(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scoring: Scoring,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The definition of `out` and `lse`, in q's dtype.

    `positions` `[T,K+1]` has the keys', and then the query's. Plain maths needs none.
    """
    positions = F.pad(slots, (0, 1)) if positions is None else positions
    where = pairs(scoring, q.shape[1], positions[:, -1] + 1, positions[:, :-1])
    valid, at = _locate(cache, slots)
    chosen = cache[at]
    kv = q.new_zeros(*slots.shape, q.shape[2])
    kv[valid] = unpack(chosen, q.dtype) if cache.dtype == torch.uint8 else chosen.to(q.dtype)
    scores = scoring.scores(einsum(q, kv, "t h d, t s d -> t h s"), where).to(
        precise_dtype(q.dtype)
    )
    sink = scores.new_full(q.shape[1:2], -math.inf) if sink is None else sink
    p, lse = softmax_with_sink(scores.masked_fill(~valid[:, None], -math.inf), sink)
    return einsum(p.to(q.dtype), kv[..., :dim_v], "t h s, t s d -> t h d"), lse


def decode(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scoring: Scoring,
    num_splits: int | None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gathered_attention` in fp32 or better, a chunk of queries at a time. It makes no splits."""
    precise = precise_dtype(q.dtype)
    out, lse = q.new_empty(*q.shape[:2], dim_v), q.new_empty(q.shape[:2], dtype=precise)
    size = max(1, _CHUNK_ELEMENTS // max(1, slots.shape[1] * sum(q.shape[1:])))
    for chunk in (slice(first, first + size) for first in range(0, len(q), size)):
        inputs = q[chunk].to(precise), cache, slots[chunk]
        own = None if positions is None else positions[chunk]
        out[chunk], lse[chunk] = gathered_attention(*inputs, sink, dim_v, scoring, own)
    return out, lse
