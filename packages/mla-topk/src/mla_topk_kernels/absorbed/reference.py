"""Sparse MLA and its target in plain PyTorch.

`masked_attention` and `masked_target` are the definition: dense attention under a mask,
differentiated by autograd. `forward`, `backward` and `target` are the CPU path: they have the
kernels' signatures and gather as they do, a chunk of queries at a time.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from .._shared.checks import precise_dtype
from .._shared.offsets import key_rows, without_spare_slots
from .._shared.scoring import Scoring
from ..softmax import (
    all_pairs,
    masked_scores,
    normalized,
    own_probabilities,
    pairs,
    probabilities,
    refuse_repeats,
    softmax_with_sink,
)

_CHUNK_ELEMENTS = 2**24  # the most that a chunk's gathered rows and scores should hold


def _products(q: Tensor, kv: Tensor) -> Tensor:
    return einsum(q, kv, "t h d, s d -> t h s")


def masked_attention(
    q: Tensor,
    kv: Tensor,
    rows: Tensor,
    sink: Tensor,
    dim_v: int,
    scale: float,
    ends: Tensor | None = None,
    **parameters: float | None,
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`. `rows` comes from `key_rows`; a sink of -inf is no sink."""
    scores = masked_scores(_products(q, kv), rows, *all_pairs(q, len(kv), scale, ends, parameters))
    p, lse = softmax_with_sink(scores, sink)
    return einsum(p.to(q.dtype), kv[:, :dim_v], "t h s, s d -> t h d"), lse


def distinct_rows(indices: Tensor, key_ranges: Tensor) -> Tensor:
    """Refuse repeats, and return the row of kv that each slot names, or -1 if it is ignored."""
    rows = key_rows(indices, key_ranges, ignored := 2**31 - 1)
    refuse_repeats(rows, ignored)
    return rows.masked_fill(rows == ignored, -1).int().contiguous()


def masked_target(
    q: Tensor,
    kv: Tensor,
    rows: Tensor,
    lse: Tensor,
    scale: float,
    normalize: bool,
    ends: Tensor | None = None,
    **parameters: float | None,
) -> Tensor:
    """Each slot's probability, summed over heads."""
    scores = masked_scores(_products(q, kv), rows, *all_pairs(q, len(kv), scale, ends, parameters))
    mass = F.pad(probabilities(scores, lse).sum(1), (0, 1)).gather(1, rows)
    return normalized(mass) if normalize else mass


def _gathered(
    q: Tensor, kv: Tensor, indices: Tensor, key_ranges: Tensor, scoring: Scoring
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Any]]:
    """For each chunk: its rows `[n,K]`, their latents, scores `[n,H,K]`, and a call for slopes."""
    if not indices.numel():
        return
    tokens, heads, dim = q.shape
    latents = F.pad(kv.to(precise_dtype(q.dtype)), (0, 0, 0, 1))  # ignored slots read zeros
    size = max(1, _CHUNK_ELEMENTS // (indices.shape[1] * (dim + heads)))
    for chunk in (slice(first, first + size) for first in range(0, tokens, size)):
        rows = without_spare_slots(key_rows(indices[chunk], key_ranges[chunk], len(kv)), len(kv))
        keys = latents[rows]
        products, at = (
            q[chunk].to(keys.dtype) @ keys.mT,
            pairs(scoring, heads, key_ranges[chunk, 1], rows),
        )
        scores = scoring.scores(products, at).masked_fill((rows == len(kv))[:, None], -math.inf)
        yield chunk, rows, keys, scores, partial(scoring.slopes, products, at)


def forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `out` and `lse`, then the log-sum-exp and the maximum of the keys' scores alone.

    `indices` and `key_ranges` are int32, and the scale is positive.
    """
    out = q.new_zeros(*q.shape[:2], dim_v)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=precise_dtype(q.dtype))
    max_logits, sink = lse.clone(), lse.new_full((), -math.inf) if sink is None else sink
    for chunk, rows, keys, scores, _ in _gathered(q, kv, indices, key_ranges, scoring):
        refuse_repeats(rows, len(kv))
        lse[chunk], max_logits[chunk] = scores.logsumexp(-1), scores.amax(-1)
        out[chunk] = own_probabilities(scores, lse[chunk].logaddexp(sink)) @ keys[..., :dim_v]
    return out, lse.logaddexp(sink), lse, max_logits


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    with_mass: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q and kv, delta = grad_out·out - grad_lse, and the mass.

    `lse` includes the sink here. The mass is the unnormalised target, or empty without `with_mass`.
    """
    grad_q, delta, dim_v = q.new_zeros(q.shape), -grad_lse.contiguous(), out.shape[2]
    grad_kv = lse.new_zeros(len(kv) + 1, kv.shape[1])
    for chunk, rows, keys, scores, slopes in _gathered(q, kv, indices, key_ranges, scoring):
        has_keys = (rows < len(kv)).any(1)[:, None, None]
        upstream = torch.where(has_keys, grad_out[chunk], 0).to(keys.dtype)
        p, grad_p = own_probabilities(scores, lse[chunk]), upstream @ keys[..., :dim_v].mT
        delta[chunk] += (p * grad_p).sum(-1)
        grad_scores = torch.where(
            has_keys & (p != 0), p * (grad_p - delta[chunk, :, None]) * slopes(), 0
        )
        grad_q[chunk] = grad_scores @ keys
        grad_keys = grad_scores.mT @ q[chunk].to(keys.dtype)
        grad_keys[..., :dim_v] += p.mT @ upstream
        grad_kv.index_add_(0, rows.flatten(), grad_keys.flatten(0, 1))
    mass = (
        target(q, kv, indices, key_ranges, lse, scoring, False) if with_mass else lse.new_empty(0)
    )
    return grad_q, grad_kv[:-1].to(kv.dtype, copy=True), delta, mass


def target(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    lse: Tensor,
    scoring: Scoring,
    normalize: bool,
) -> Tensor:
    """Return `[T,K]`, as `masked_target` does."""
    mass = lse.new_zeros(indices.shape)
    for chunk, rows, _, scores, _ in _gathered(q, kv, indices, key_ranges, scoring):
        own = probabilities(scores, lse[chunk]).sum(1)
        mass[chunk, : rows.shape[1]] = own.masked_fill(rows == len(kv), 0)
    return normalized(mass) if normalize else mass
