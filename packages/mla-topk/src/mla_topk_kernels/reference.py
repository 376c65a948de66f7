"""Sparse MLA and its target in plain PyTorch.

`masked_attention` and `masked_target` are the definition: dense attention under a mask,
differentiated by autograd. `forward`, `backward` and `target` are the CPU path: they have the
kernels' signatures and gather as they do, a chunk of queries at a time.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from ._shared.checks import precise_dtype
from ._shared.offsets import has_repeats, key_rows, without_spare_slots

_CHUNK_ELEMENTS = 2**24  # the most that a chunk's gathered rows and scores should hold
REPEATED = "indices must not name a key twice in one row"


def chosen_keys(rows: Tensor, keys: int) -> Tensor:
    """Turn `key_rows` into a bool `[T,S]`."""
    return rows.new_zeros(len(rows), keys + 1, dtype=torch.bool).scatter_(1, rows, True)[:, :-1]


def _masked_scores(q: Tensor, kv: Tensor, rows: Tensor, scale: float) -> Tensor:
    """`[T,H,S]`, with -inf for the keys that a query did not choose."""
    scores = (scale * einsum(q, kv, "t h d, s d -> t h s")).to(precise_dtype(q.dtype))
    return scores.masked_fill(~chosen_keys(rows, len(kv))[:, None], -math.inf)


def softmax_with_sink(scores: Tensor, sink: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys' probabilities and lse, for `[T,H,S]`. An empty row gives zeros."""
    logits = torch.cat([scores, sink[:, None].expand(len(scores), -1, 1)], dim=-1)
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    p = logits.softmax(-1).masked_fill(empty, 0)[..., :-1]
    return p, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def masked_attention(
    q: Tensor, kv: Tensor, rows: Tensor, sink: Tensor, dim_v: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`. `rows` comes from `key_rows`; a sink of -inf is no sink."""
    p, lse = softmax_with_sink(_masked_scores(q, kv, rows, scale), sink)
    return einsum(p.to(q.dtype), kv[:, :dim_v], "t h s, s d -> t h d"), lse


def probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """exp(scores - lse), or zeros where lse is infinite."""
    return (scores - lse.masked_fill(lse.isneginf(), math.inf)[..., None]).exp()


def own_probabilities(scores: Tensor, lse: Tensor) -> Tensor:
    """`probabilities` for the lse of these scores and a sink, however large they are.

    A large lse has rounded the logarithm of the sum away, so it gives only the keys' share.
    """
    of_keys = scores.logsumexp(-1, keepdim=True)
    return torch.where(of_keys.isneginf(), 0, scores.softmax(-1) * probabilities(of_keys, lse))


def sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero."""
    return -torch.where(lse.isfinite(), (sink - lse).exp() * delta, 0).sum(0)


def refuse_repeats(rows: Tensor, keys: int) -> None:
    if has_repeats(rows, keys):
        raise ValueError(f"{REPEATED}, got one that does")


def distinct_rows(indices: Tensor, key_ranges: Tensor) -> Tensor:
    """Refuse repeats, and return the row of kv that each slot names, or -1 if it is ignored."""
    rows = key_rows(indices, key_ranges, ignored := 2**31 - 1)
    refuse_repeats(rows, ignored)
    return rows.masked_fill(rows == ignored, -1).int().contiguous()


def normalized(mass: Tensor) -> Tensor:
    """Divide each row by its sum. An empty row stays zero."""
    total = mass.sum(-1, keepdim=True)
    return mass / total.masked_fill(total == 0, 1)


def masked_target(
    q: Tensor, kv: Tensor, rows: Tensor, lse: Tensor, scale: float, normalize: bool
) -> Tensor:
    """Each slot's probability, summed over heads."""
    mass = probabilities(_masked_scores(q, kv, rows, scale), lse).sum(1)
    mass = F.pad(mass, (0, 1)).gather(1, rows)
    return normalized(mass) if normalize else mass


def _gathered(
    q: Tensor, kv: Tensor, indices: Tensor, key_ranges: Tensor, scale: float
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each chunk of n queries: its rows `[n,K]`, their latents `[n,K,D]`, scores `[n,H,K]`."""
    if not indices.numel():
        return
    tokens, heads, dim = q.shape
    latents = F.pad(kv.to(precise_dtype(q.dtype)), (0, 0, 0, 1))  # ignored slots read zeros
    size = max(1, _CHUNK_ELEMENTS // (indices.shape[1] * (dim + heads)))
    for chunk in (slice(first, first + size) for first in range(0, tokens, size)):
        rows = without_spare_slots(key_rows(indices[chunk], key_ranges[chunk], len(kv)), len(kv))
        keys = latents[rows]
        scores = scale * (q[chunk].to(keys.dtype) @ keys.mT)
        yield chunk, rows, keys, scores.masked_fill((rows == len(kv))[:, None], -math.inf)


def forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `out` and `lse`, then the log-sum-exp and the maximum of the keys' scores alone.

    `indices` and `key_ranges` are int32, and `scale` is positive.
    """
    out = q.new_zeros(*q.shape[:2], dim_v)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=precise_dtype(q.dtype))
    max_logits, sink = lse.clone(), lse.new_full((), -math.inf) if sink is None else sink
    for chunk, rows, keys, scores in _gathered(q, kv, indices, key_ranges, scale):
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
    scale: float,
    with_mass: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q and kv, delta = grad_out·out - grad_lse, and the mass.

    `lse` includes the sink here. The mass is the unnormalised target, or empty without `with_mass`.
    """
    grad_q, delta, dim_v = q.new_zeros(q.shape), -grad_lse.contiguous(), out.shape[2]
    grad_kv = lse.new_zeros(len(kv) + 1, kv.shape[1])
    for chunk, rows, keys, scores in _gathered(q, kv, indices, key_ranges, scale):
        has_keys = (rows < len(kv)).any(1)[:, None, None]
        upstream = torch.where(has_keys, grad_out[chunk], 0).to(keys.dtype)
        p, grad_p = own_probabilities(scores, lse[chunk]), upstream @ keys[..., :dim_v].mT
        delta[chunk] += (p * grad_p).sum(-1)
        grad_scores = torch.where(has_keys, scale * p * (grad_p - delta[chunk, :, None]), 0)
        grad_q[chunk] = grad_scores @ keys
        grad_keys = grad_scores.mT @ q[chunk].to(keys.dtype)
        grad_keys[..., :dim_v] += p.mT @ upstream
        grad_kv.index_add_(0, rows.flatten(), grad_keys.flatten(0, 1))
    mass = target(q, kv, indices, key_ranges, lse, scale, False) if with_mass else lse.new_empty(0)
    return grad_q, grad_kv[:-1].to(kv.dtype, copy=True), delta, mass


def target(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    lse: Tensor,
    scale: float,
    normalize: bool,
) -> Tensor:
    """Return `[T,K]`, as `masked_target` does."""
    mass = lse.new_zeros(indices.shape)
    for chunk, rows, _, scores in _gathered(q, kv, indices, key_ranges, scale):
        own = probabilities(scores, lse[chunk]).sum(1)
        mass[chunk, : rows.shape[1]] = own.masked_fill(rows == len(kv), 0)
    return normalized(mass) if normalize else mass
