"""The indexer in plain PyTorch.

`dense_scores` and `dense_kl` are the definition, differentiated by autograd. The other functions
are the CPU path: they have the kernels' signatures, and work on a chunk of queries at a time.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from . import maths
from ._shared.checks import precise_dtype, warn
from ._shared.offsets import has_repeats, key_rows, without_spare_slots
from ._shared.references.fp8 import E4M3_MAX, up_to_power_of_two
from ._shared.references.ties import first_equal
from ._shared.runtime.sizes import power_of_two

_CHUNK_ELEMENTS = 2**24  # the most that a chunk's intermediates should hold


def _slopes() -> list[float]:
    """The activation's slope for each sign, which must be all there is to it."""
    x = torch.tensor([-1, 1, -4, 4, -0.25, 0.25], dtype=torch.float64, device="cpu")
    slopes = maths.times_slope(torch.ones_like(x), x, torch)
    if not (maths.activation(x, torch).allclose(x * slopes) and slopes[2:].equal(slopes[:-2])):
        raise ValueError("maths.py needs activation(x) = x·slope(x), with one slope for each sign")
    return slopes[:2].tolist()


SLOPES = _slopes()


def dense_scores(q: Tensor, weights: Tensor, k: Tensor, scale: float) -> Tensor:
    """score[t,s] = Σ_h weights[t,h]·ReLU(scale·q[t,h]·k[s]), for every pair."""
    products = maths.activation(scale * einsum(q, k, "t h d, s d -> t h s"), torch)
    return (weights[..., None] * products.to(precise_dtype(q.dtype))).sum(1)


def _kl(logits: Tensor, valid: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's Σ target·(log target - log p), and its gradient for the logits."""
    target = torch.where(valid, target, 0).to(logits.dtype)
    log_p = logits.masked_fill(~valid, torch.finfo(logits.dtype).min).log_softmax(-1)
    loss = (target.xlogy(target) - target * log_p.masked_fill(target == 0, 0)).sum(-1)
    return loss, log_p.exp() * target.sum(-1, keepdim=True) - target


def dense_kl(
    q: Tensor, weights: Tensor, k: Tensor, rows: Tensor, target: Tensor, scale: float
) -> Tensor:
    """Each query's loss. `rows` comes from `key_rows`."""
    logits = F.pad(dense_scores(q, weights, k, scale), (0, 1)).gather(1, rows)
    return _kl(logits, rows < len(k), target)[0]


def _chunks(tokens: int, per_token: int) -> Iterator[slice]:
    size = max(1, _CHUNK_ELEMENTS // max(1, per_token))
    return (slice(first, first + size) for first in range(0, tokens, size))


def topk(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    key_ranges: Tensor,
    count: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return each query's best `count` indices, and the softmax of their scores.

    `key_ranges` lies within k, `scale` is positive, and `k_scale` multiplies each key's score.
    """
    precise = precise_dtype(q.dtype)
    indices = key_ranges.new_full((len(q), count), -1)
    probs = q.new_zeros(indices.shape, dtype=precise)
    k, positions = k.to(precise), torch.arange(len(k), device=q.device)
    twins = first_equal(k)
    for chunk in _chunks(len(q), q.shape[1] * len(k)):
        scores = dense_scores(q[chunk].to(precise), weights[chunk].to(precise), k, scale)
        scores = scores[:, twins] if k_scale is None else scores[:, twins] * k_scale
        rows = key_rows(positions[None], key_ranges[chunk], len(k))
        scores = F.pad(scores, (0, 1), value=-math.inf).gather(1, rows)
        scores, order = (x[:, :count] for x in scores.sort(descending=True, stable=True))
        ignored = rows.gather(1, order) == len(k)
        indices[chunk, : len(k)] = order.masked_fill(ignored, -1)
        probs[chunk, : len(k)] = scores.softmax(-1).masked_fill(ignored, 0)
    return indices, probs


def _gathered(
    q: Tensor, k: Tensor, indices: Tensor, key_ranges: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each chunk of n queries: its rows `[n,K]`, their keys `[n,K,D]`, q·k `[n,H,K]`."""
    padded = F.pad(k.to(precise_dtype(q.dtype)), (0, 0, 0, 1))  # ignored slots read zeros
    for chunk in _chunks(len(q), indices.shape[1] * sum(q.shape[1:])):
        rows = without_spare_slots(key_rows(indices[chunk], key_ranges[chunk], len(k)), len(k))
        if has_repeats(rows, len(k)):
            warn("indices name a key twice in one row, so it counts twice")
        keys = padded[rows]
        yield chunk, rows, keys, q[chunk].to(keys.dtype) @ keys.mT


def kl_loss(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    target: Tensor,
    probs: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return each query's loss, and its gradient for the chosen scores. `probs` is not used."""
    loss, grad_scores = target.new_zeros(len(q)), target.new_zeros(target.shape)
    for chunk, rows, _, products in _gathered(q, k, indices, key_ranges):
        logits = scale * (
            weights[chunk, :, None].to(products.dtype) * maths.activation(products, torch)
        ).sum(1)
        slots = chunk, slice(rows.shape[1])
        loss[chunk], grad_scores[slots] = _kl(logits, rows < len(k), target[slots])
    return loss, grad_scores


def backward(
    grad_scores: Tensor,
    row_factor: Tensor,
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, weights and k, the last two unrounded.

    Those of the scores are `row_factor[:, None] * grad_scores`, with zeros in ignored slots.
    """
    grad_q, grad_weights = q.new_zeros(q.shape), grad_scores.new_zeros(weights.shape)
    grad_k = grad_scores.new_zeros(len(k) + 1, k.shape[1])
    for chunk, rows, keys, products in _gathered(q, k, indices, key_ranges):
        upstream = (scale * row_factor[chunk, None] * grad_scores[chunk, : rows.shape[1]])[:, None]
        active, ignored = maths.times_slope(upstream, products, torch), (rows == len(k))[:, None]
        grad_weights[chunk] = (active * products).masked_fill(ignored, 0).sum(-1)
        weighted = (active * weights[chunk, :, None].to(keys.dtype)).masked_fill(ignored, 0)
        grad_q[chunk] = weighted @ keys
        grad_k.index_add_(0, rows.flatten(), (weighted.mT @ q[chunk].to(keys.dtype)).flatten(0, 1))
    return grad_q, grad_weights, grad_k[:-1].clone()


def dense_kl_loss(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    key_ranges: Tensor,
    target: Tensor,
    scale: float,
    with_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`kl_loss` over every visible key, then `backward` for the losses' sum, or empty tensors."""
    loss, grad_q = target.new_zeros(len(q)), q.new_zeros(q.shape)
    grad_weights, grad_k = target.new_zeros(weights.shape), target.new_zeros(k.shape)
    k, index = k.to(target.dtype), torch.arange(target.shape[1], device=q.device)[None]
    for chunk in _chunks(len(q), q.shape[1] * len(k)):
        queries, factors = q[chunk].to(k.dtype), scale * weights[chunk, :, None].to(k.dtype)
        rows, products = key_rows(index, key_ranges[chunk], len(k)), queries @ k.T  # [n,H,S]
        scores = F.pad((factors * maths.activation(products, torch)).sum(1), (0, 1))
        loss[chunk], by_index = _kl(scores.gather(1, rows), rows < len(k), target[chunk])
        if with_gradients:
            by_key = torch.zeros_like(scores).scatter(1, rows, by_index)[:, None, :-1]
            seen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, rows, True)[:, None, :-1]
            active = maths.times_slope(by_key, products, torch)
            grad_weights[chunk] = scale * (active * products).masked_fill(~seen, 0).sum(-1)
            # A pair that does not count multiplies by zero, which would spread a NaN.
            weighted = (active * factors).masked_fill(~seen, 0)
            grad_q[chunk] = weighted @ k.nan_to_num(0, 0, 0)
            grad_k += einsum(weighted, queries.nan_to_num(0, 0, 0), "t h s, t h d -> s d")
    if not with_gradients:
        return loss, q.new_empty(0), loss.new_empty(0), loss.new_empty(0)
    return loss, grad_q, grad_weights, grad_k


def rotated_size(dim: int) -> int:
    """A Hadamard matrix's size: the next power of two, and at least an FP8 row of 16 bytes."""
    return power_of_two(dim, 16)


def _rotate(x: Tensor) -> Tensor:
    """Multiply by the orthogonal Hadamard matrix."""
    matrix = pair = x.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(pair, matrix)
    return x @ matrix * len(matrix) ** -0.5


def quantize(x: Tensor, ue8m0: bool = False, hadamard: bool = True) -> tuple[Tensor, Tensor]:
    """Pad each row with zeros, and rotate it if `hadamard`. Return it in e4m3, and its scale."""
    padded = F.pad(x.float(), (0, rotated_size(x.shape[-1]) - x.shape[-1]))
    rotated = _rotate(padded) if hadamard else padded
    if ue8m0:
        rotated = rotated.bfloat16().float()
        scale = up_to_power_of_two(rotated.abs().amax(-1).clamp_min(1e-4) / E4M3_MAX)
    else:
        scale = rotated.abs().amax(-1).clamp_min(1e-30) / E4M3_MAX
    return (rotated / scale[..., None]).to(torch.float8_e4m3fn), scale
