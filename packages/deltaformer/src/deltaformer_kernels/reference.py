"""DeltaFormer in plain PyTorch.

`dense_values` and `dense_attn` are the definition, differentiated by autograd. `forward`,
`backward` and `decode` are the CPU path: they have the kernels' signatures and follow their
algorithm, a chunk of queries at a time, so that memory stays linear in T.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from einops import rearrange, reduce, repeat
from torch import Tensor
from torch.linalg import solve_triangular, vecdot

from . import maths
from ._shared.checks import precise_dtype
from ._shared.scoring import Pair, Scoring, pack_parameters

_CHUNK_SCORES = 2**24  # the most scores that a chunk of queries should hold


def _heads_first(x: Tensor, heads: int) -> Tensor:
    return repeat(x, "b t h ... -> b (h ratio) t ...", ratio=heads // x.shape[2])


def _solve(strict: Tensor, rhs: Tensor, upper: bool = False) -> Tensor:
    """(I + strict)⁻¹·rhs, for a strictly triangular matrix."""
    return solve_triangular(strict, rhs, upper=upper, unitriangular=True)


def _pairs(scoring: Scoring, q: Tensor, k: Tensor) -> Pair:
    """The `at` of `[B,H,Tq,Tk]`, where the queries are the last of the keys' tokens."""
    head, key = (torch.arange(n, device=q.device) for n in (q.shape[1], k.shape[2]))
    return scoring.pair(head[:, None, None], key[len(key) - q.shape[2] :, None], key)


def _causal_softmax(q: Tensor, k: Tensor, scale: float, strict: bool, parameters: Any) -> Tensor:
    scoring = Scoring.of(maths, scale, q.shape[2], pack_parameters(maths, parameters))
    q, k = _heads_first(q, q.shape[2]), _heads_first(k, q.shape[2])
    scores = scoring.scores(q @ k.mT, _pairs(scoring, q, k))
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(-int(strict))
    visible = visible & ~scores.isneginf()
    p = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return p.to(q.dtype)


def dense_values(
    w: Tensor, k: Tensor, v: Tensor, beta: Tensor, scale: float, **parameters: Any
) -> Tensor:
    """u_t = v_t - β_t·(P·u)_t, where P is the softmax over strictly earlier tokens."""
    p = _causal_softmax(w, k, scale, True, parameters)
    beta, v = (_heads_first(x, w.shape[2]).to(precise_dtype(w.dtype)) for x in (beta, v))
    return rearrange(_solve(beta[..., None] * p, v), "b h t d -> b t h d").to(w.dtype)


def dense_attn(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, scale: float, **parameters: Any
) -> Tensor:
    """Ordinary causal attention, with u in the place of v."""
    u = _heads_first(dense_values(q, k, v, beta, scale, **parameters), q.shape[2])
    return rearrange(_causal_softmax(q, k, scale, False, parameters) @ u, "b h t d -> b t h d")


def _sequences(
    x: Tensor, offsets: Tensor | None, lengths: Tensor | None
) -> Iterator[tuple[slice, slice]]:
    """Index the rows and tokens of each sequence, or of the whole batch if it is plain."""
    if offsets is not None:
        spans = [(slice(None), slice(*ends)) for ends in pairwise(offsets.tolist())]
    elif lengths is not None:
        spans = [(slice(row, row + 1), slice(0, n)) for row, n in enumerate(lengths.tolist())]
    else:
        spans = [(slice(None), slice(None))]
    return (span for span in spans if x[span].numel())


def _chunks(keys: Tensor, first: int = 0) -> list[slice]:
    """Split the positions of `[B,H,T,D]` from `first` on."""
    batch, heads, tokens, _ = keys.shape
    size = max(16, min(256, _CHUNK_SCORES // (batch * heads * tokens)))
    return [slice(start, min(start + size, tokens)) for start in range(first, tokens, size)]


def _strict_softmax(q: Tensor, k: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """Return P, lse and the gate's logit for the last tokens of a sequence.

    A first token has P = 0, lse = 0 and a logit of +inf.
    """
    scores = scoring.scores(q @ k.mT, _pairs(scoring, q, k))
    first = k.shape[2] - q.shape[2]
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(first - 1)
    own, earlier = scores.diagonal(first, -2, -1), scores.masked_fill(~visible, -math.inf)
    has_past = ~earlier.isneginf().all(-1)
    row_max = torch.where(has_past, earlier.amax(-1), 0)
    p = (earlier - row_max[..., None]).exp()
    row_sum = p.sum(-1)
    gate_logit = torch.where(own.isneginf(), own, (own - row_max) - row_sum.log())
    row_sum = torch.where(has_past, row_sum, 1)
    return p / row_sum[..., None], row_max + row_sum.log(), gate_logit


def _extend(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, u: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill in the last rows of `u`, one for each query. Return their a, lse and gate logit."""
    first = k.shape[2] - q.shape[2]
    parts = []
    for chunk in _chunks(k, first):
        new = slice(chunk.start - first, chunk.stop - first)
        p, lse, gate_logit = _strict_softmax(q[:, :, new], k[:, :, : chunk.stop], scoring)
        a = p[..., : chunk.start] @ u[:, :, : chunk.start]
        weight = beta[:, :, new, None]
        u[:, :, chunk] = _solve(weight * p[..., chunk], v[:, :, new] - weight * a)
        parts.append((a + p[..., chunk] @ u[:, :, chunk], lse, gate_logit))
    a, lse, gate_logit = (torch.cat(part, dim=2) for part in zip(*parts, strict=True))
    return a, lse, gate_logit


def _read(a: Tensor, u: Tensor, gate_logit: Tensor) -> Tensor:
    """Causal attention over u is (1 - g)·a + g·u, g being the weight of a token's own key."""
    return (-gate_logit).sigmoid()[..., None] * a + gate_logit.sigmoid()[..., None] * u


def _select(span: tuple[slice, slice], q: Tensor, *others: Tensor) -> list[Tensor]:
    return [_heads_first(x[span], q.shape[2]).to(precise_dtype(q.dtype)) for x in (q, *others)]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scoring: Scoring,
    gated: bool,
    keep_a: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Compute the output, and what the backward needs.

    Args:
        q, k, v, beta: As for `deltaformer_attn`.
        scoring: With a positive scale.
        offsets: int32 `[N+1]` for packed sequences, or None.
        lengths: int32 `[B]` for rows that end in padding, or None.
        gated: False fixes the gate at 1, which makes the output u.
        keep_a: False returns an empty `a`, when no backward will follow.

    Returns:
        `out`, `u` and `a`, each `[B,T,H,D]`, then `lse` and `gate_logit`, each `[B,H,T]`. All
        are zero in padding. The last two are in the units of the implementation that made them.
    """
    out, u, a = (q.new_zeros(q.shape) for _ in range(3))
    stats_shape = (q.shape[0], q.shape[2], q.shape[1])
    lse, gate_logit = (q.new_zeros(stats_shape, dtype=precise_dtype(q.dtype)) for _ in range(2))
    for span in _sequences(q, offsets, lengths):
        q_s, k_s, v_s, beta_s = _select(span, q, k, v, beta)
        u_s = torch.empty_like(q_s)
        a_s, lse_s, logit_s = _extend(q_s, k_s, v_s, beta_s, u_s, scoring)
        if not gated:
            logit_s.fill_(math.inf)
        out[span], u[span], a[span] = (
            x.transpose(1, 2) for x in (_read(a_s, u_s, logit_s), u_s, a_s)
        )
        lse.mT[span], gate_logit.mT[span] = lse_s.mT, logit_s.mT
    return out, u, a if keep_a else q.new_empty(0), lse, gate_logit


def _sequence_backward(
    scoring: Scoring,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    grad_out: Tensor,
    gate_logit: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gate, rest = gate_logit.sigmoid(), (-gate_logit).sigmoid()
    grad_logit = vecdot(grad_out, u - a) * gate * rest
    grad_q, grad_k = torch.empty_like(q), torch.zeros_like(k)
    grad_v, direct = gate[..., None] * grad_out, rest[..., None] * grad_out
    for chunk in reversed(_chunks(k)):
        seen, weight = slice(0, chunk.stop), beta[:, :, chunk, None]
        queries, keys = q[:, :, chunk], k[:, :, seen]
        p = _strict_softmax(queries, keys, scoring)[0]
        # grad_a = (1 - g)·grad_out - β·grad_v and grad_v = g·grad_out + Pᵀ·grad_a
        rhs = direct[:, :, chunk] - weight * grad_v[:, :, chunk]
        grad_a = _solve(weight * p[..., chunk].mT, rhs, upper=True)
        grad_v[:, :, seen] += p.mT @ grad_a
        grad_p = grad_a @ u[:, :, seen].mT
        delta = vecdot(p, grad_p) + grad_logit[:, :, chunk]  # the first term is grad_a·a
        grad_scores = p * (grad_p - delta[..., None])
        grad_scores.diagonal(chunk.start, -2, -1).copy_(grad_logit[:, :, chunk])
        slopes = scoring.slopes(queries @ keys.mT, _pairs(scoring, queries, keys))
        grad_products = torch.where(grad_scores == 0, 0, grad_scores * slopes)
        grad_q[:, :, chunk] = grad_products @ keys
        grad_k[:, :, seen] += grad_products.mT @ queries
    return grad_q, grad_k, grad_v, -vecdot(grad_v, a)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    lse: Tensor,
    gate_logit: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and β, given what `forward` returned."""
    grad_q, grad_k, grad_v, grad_beta = grads = [x.new_zeros(x.shape) for x in (q, k, k, beta)]
    for span in _sequences(q, offsets, lengths):
        tensors = _select(span, q, k, beta, u, a, grad_out, gate_logit.mT)
        for grad, part in zip(grads, _sequence_backward(scoring, *tensors), strict=True):
            grad[span] = reduce(part, "b (h ratio) t ... -> b t h ...", "sum", h=grad.shape[2])
    return grad_q, grad_k, grad_v, grad_beta


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    counts: Tensor | None,
    k_cache: Tensor,
    u_cache: Tensor,
    lengths: Tensor,
    scoring: Scoring,
) -> Tensor:
    """Append the first `counts[b]` tokens of each row (default all) to a cache, in place.

    The cache is `k_cache` `[B,S,Hkv,D]`, `u_cache` `[B,S,H,D]` and int32 `lengths` `[B]`.
    """
    out = q.new_zeros(q.shape)
    counts = torch.full_like(lengths, q.shape[1]) if counts is None else counts
    for span in _sequences(q, None, counts):
        row = span[0]
        first, end = int(lengths[row]), int(lengths[row] + counts[row])
        k_cache[row, first:end] = k[span]
        q_s, v_s, beta_s = _select(span, q, v, beta)
        u_s, k_s = _select((row, slice(0, end)), u_cache, k_cache)
        u_s = u_s.clone()  # it may be a view of the cache
        a_s, _, logit_s = _extend(q_s, k_s, v_s, beta_s, u_s, scoring)
        u_cache[row, first:end] = u_s[:, :, first:].transpose(1, 2)
        out[span] = _read(a_s, u_s[:, :, first:], logit_s).transpose(1, 2)
    lengths += counts
    return out
