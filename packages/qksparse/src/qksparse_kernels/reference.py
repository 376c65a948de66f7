"""QK-sparse and hash attention in plain PyTorch: the definition, and the CPU path.

Dropping is hashing with one bucket. `dense_attn` defines the method. `sort`, `forward` and
`backward` are the operators' form of it, in memory linear in T.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor

from . import maths
from ._shared.checks import precise_dtype
from ._shared.references import masked_attention
from ._shared.scoring import Pair, Scoring, pack_parameters

POSITION_BITS = 31
"""An entry of an order is `bucket << POSITION_BITS | position`."""

DROPPED = 2**31
"""The bucket of a dropped token in an order, which sorts after every other."""


class Grouping(NamedTuple):
    """Which pairs count, in the operators' form."""

    order: Tensor  # this and `counts` come from `sort`
    counts: Tensor
    offsets: Tensor | None = None
    allow_self: bool = True
    long_runs: bool = False  # to expect thousands of keys for a query; it only picks tile sizes
    positions: Tensor | None = None  # `[B,T,Hkv]`, if they are not the tokens' indices


def visible_pairs(
    q_bucket: Tensor, k_bucket: Tensor, offsets: Tensor | None, allow_self: bool, first: int = 0
) -> Tensor:
    """Which keys each query sees, as `[B,H,Tq,Tk]`, for the queries from position `first` on."""
    ratio, device = q_bucket.shape[2] // k_bucket.shape[2], q_bucket.device
    i = first + torch.arange(q_bucket.shape[1], device=device)[:, None]
    j = torch.arange(k_bucket.shape[1], device=device)
    q_bucket = rearrange(q_bucket, "b i h -> b h i 1")
    k_bucket = repeat(k_bucket, "b j g -> b (g r) 1 j", r=ratio)
    visible = (q_bucket == k_bucket) & (q_bucket >= 0) & (j <= i if allow_self else j < i)
    if offsets is None:
        return visible
    offsets = offsets.to(device, torch.int64)
    same = torch.bucketize(i, offsets, right=True) == torch.bucketize(j, offsets, right=True)
    return visible & same & (i < offsets[-1])


def _by_head(x: Tensor, heads: int) -> Tensor:
    return repeat(x, "b t g ... -> b (g r) t ...", r=heads // x.shape[2])


def _pairs(scoring: Scoring, heads: int, query: Tensor, key: Tensor) -> Pair:
    """The `at` of `[B,H,Tq,Tk]`, from positions that broadcast to `[B,H,Tq]` and `[B,H,Tk]`."""
    head = torch.arange(heads, device=key.device)[:, None, None]
    return scoring.pair(head, query[..., None], key[..., None, :])


def dense_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    **parameters: float | None,
) -> Tensor:
    """Causal attention within buckets, by a `[T,T]` mask. A negative bucket drops its token."""
    visible = visible_pairs(q_bucket, k_bucket, offsets, allow_self)
    heads, position = q.shape[2], torch.arange(q.shape[1], device=q.device)
    scoring = Scoring.of(maths, scale, heads, pack_parameters(maths, parameters))
    at = _pairs(scoring, heads, position, position)
    q, k, v = (_by_head(x, heads) for x in (q, k, v))
    return masked_attention.attend(q, k, v, visible, scoring, at)[0].transpose(1, 2)


def lsh(x: Tensor, rotations: Tensor) -> Tensor:
    """The argmax of [xR, -xR], as int32 `[B,T,H]`."""
    precise = precise_dtype(x.dtype)
    turned = einsum(x.to(precise), rotations.to(precise), "b t h d, h d n -> b t h n")
    return torch.cat([turned, -turned], dim=-1).argmax(-1).int().contiguous()


def sort(
    q_labels: Tensor, k_labels: Tensor, offsets: Tensor | None, are_masks: bool
) -> tuple[Tensor, Tensor]:
    """Order each head's tokens by bucket, then position. Padding is dropped.

    Returns the entries `[B,H+Hkv,T]`, queries' heads first, and how many of each head's are kept.
    The dropped ones follow those, in any order.
    """
    labels = [torch.where(x != 0, 0, -1) if are_masks else x.long() for x in (q_labels, k_labels)]
    bucket = torch.cat(labels, dim=2).transpose(1, 2)
    position = torch.arange(bucket.shape[2], device=bucket.device)
    kept = bucket >= 0 if offsets is None else (bucket >= 0) & (position < offsets[-1])
    entries = torch.where(kept, bucket, DROPPED) << POSITION_BITS | position
    return entries.sort().values.contiguous(), kept.sum(-1, dtype=torch.int32).contiguous()


def _chunks(
    grouping: Grouping, heads: int, scoring: Scoring
) -> Iterator[tuple[slice, slice, Tensor, Pair]]:
    """Give runs of queries, the keys up to their last, which pairs count, and their positions."""
    order, _, offsets, allow_self, _, positions = grouping
    bucket = order >> POSITION_BITS
    bucket = torch.where(bucket == DROPPED, -1, bucket)
    bucket = bucket.scatter(-1, order % 2**POSITION_BITS, bucket).transpose(1, 2)
    batch, tokens, _ = bucket.shape
    position = torch.arange(tokens, device=order.device)
    position = position if positions is None else _by_head(positions, heads)
    run = max(1, masked_attention.CHUNK_SCORES // max(batch * heads * tokens, 1))
    for first in range(0, tokens, run):
        rows, keys = slice(first, first + run), slice(first + run)
        own = bucket[:, rows, :heads], bucket[:, keys, heads:]
        at = _pairs(scoring, heads, position[..., rows], position[..., keys])
        yield rows, keys, visible_pairs(*own, offsets, allow_self, first), at


def _finite(*tensors: Tensor, heads: int) -> list[Tensor]:
    """Lay tensors out by head, with zeros for what is not finite. Then say which rows had any.

    A masked pair still multiplies its rows by zero, which would spread a NaN across sequences.
    The caller marks such a row in its scores instead, where the mask selects.
    """
    rows = [_by_head(x.to(precise_dtype(x.dtype)), heads) for x in tensors]
    nonfinite = torch.stack([~x.isfinite().all(-1) for x in rows]).any(0)
    return [*(x.nan_to_num(0, 0, 0) for x in rows), nonfinite]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grouping: Grouping,
    scoring: Scoring,
) -> tuple[Tensor, Tensor]:
    """Return the output, and lse `[B,H,T]`, which is -inf for a query that sees nothing."""
    keys, values, nonfinite = _finite(k, v, heads=q.shape[2])
    keys = keys.masked_fill(nonfinite[..., None], torch.nan)
    queries = q.to(keys.dtype).transpose(1, 2)
    out, lse = q.new_empty(q.shape), keys.new_empty(nonfinite.shape)
    for rows, seen, visible, at in _chunks(grouping, q.shape[2], scoring):
        out.transpose(1, 2)[:, :, rows], lse[:, :, rows] = masked_attention.attend(
            queries[:, :, rows], keys[:, :, seen], values[:, :, seen], visible, scoring, at
        )
    return out, lse


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grouping: Grouping,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v."""
    keys, values, _ = _finite(k, v, heads=q.shape[2])
    queries, grad_out, nonfinite = _finite(q, grad_out, heads=q.shape[2])
    delta = (grad_out * out.transpose(1, 2)).sum(-1).masked_fill(nonfinite, torch.nan)
    grad_q, grad_k, grad_v = (torch.zeros_like(queries) for _ in range(3))
    for rows, seen, visible, at in _chunks(grouping, q.shape[2], scoring):
        grad_q[:, :, rows], own_k, own_v = masked_attention.differentiate(
            grad_out[:, :, rows],
            queries[:, :, rows],
            keys[:, :, seen],
            values[:, :, seen],
            visible,
            delta[:, :, rows],
            scoring,
            at,
        )
        grad_k[:, :, seen] += own_k
        grad_v[:, :, seen] += own_v
    grad_q, grad_k, grad_v = (
        x.new_empty(x.shape).copy_(reduce(grad, "b (g r) t d -> b t g d", "sum", g=x.shape[2]))
        for x, grad in ((q, grad_q), (k, grad_k), (v, grad_v))
    )
    return grad_q, grad_k, grad_v


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    ends: Tensor,
    scoring: Scoring,
    k_positions: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """Each query on its bucket's keys among the first `ends` `[B,T,Hkv]` of `[B,S,...]`.

    The queries are the last of `lengths` `[B]` tokens, by default S. The keys' positions
    `[B,S,Hkv]` default to their slots.
    """
    heads, slot = q.shape[2], torch.arange(k.shape[1], device=k.device)
    query = torch.arange(-q.shape[1], 0, device=q.device)
    query = query + (len(slot) if lengths is None else lengths[:, None, None])
    at = _pairs(
        scoring, heads, query, slot if k_positions is None else _by_head(k_positions, heads)
    )
    keys, values, nonfinite = _finite(k, v, heads=heads)
    q_bucket, ends = (_by_head(x, heads)[..., None] for x in (q_bucket, ends))
    visible = (q_bucket == _by_head(k_bucket, heads)[:, :, None]) & (q_bucket >= 0) & (slot < ends)
    queries, keys = (
        q.to(keys.dtype).transpose(1, 2),
        keys.masked_fill(nonfinite[..., None], torch.nan),
    )
    out = masked_attention.attend(queries, keys, values, visible, scoring, at)[0]
    return q.new_empty(q.shape).copy_(out.transpose(1, 2))


def append(
    k: Tensor,
    v: Tensor,
    buckets: Tensor,
    counts: Tensor,
    lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    labels: Tensor,
) -> None:
    """Store each kept key in slot `counts - 1` of its head. The layout is `cache.LayerCache`'s."""
    row, token, head = (buckets >= 0).nonzero(as_tuple=True)
    slot = counts[row, token, head] - 1
    k_cache[row, head, slot], v_cache[row, head, slot] = k[row, token, head], v[row, token, head]
    labels[row, head, 0, slot] = buckets[row, token, head]
    labels[row, head, 1, slot] = (lengths[row] + token).int()
