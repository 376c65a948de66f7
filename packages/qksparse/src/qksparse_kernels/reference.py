"""QK-sparse and hash attention in plain PyTorch: the definition, and the CPU path.

Dropping is hashing with one bucket. `dense_attn` defines the method. `sort`, `forward` and
`backward` are the operators' form of it, in memory linear in T.
"""

from collections.abc import Iterator

import torch
from einops import einsum, rearrange, reduce, repeat
from torch import Tensor

from ._shared.checks import precise_dtype
from ._shared.references import masked_attention

POSITION_BITS = 31
"""An entry of an order is `bucket << POSITION_BITS | position`."""

DROPPED = 2**31
"""The bucket of a dropped token in an order, which sorts after every other."""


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


def dense_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention within buckets, by a `[T,T]` mask. A negative bucket drops its token."""
    visible = visible_pairs(q_bucket, k_bucket, offsets, allow_self)
    q, k, v = (_by_head(x, visible.shape[1]) for x in (q, k, v))
    return masked_attention.attend(q, k, v, visible, scale, softcap)[0].transpose(1, 2)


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
    order: Tensor, heads: int, offsets: Tensor | None, allow_self: bool
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Give runs of queries, the keys up to their last, and which of those pairs count."""
    bucket = order >> POSITION_BITS
    bucket = torch.where(bucket == DROPPED, -1, bucket)
    bucket = bucket.scatter(-1, order % 2**POSITION_BITS, bucket).transpose(1, 2)
    batch, tokens, _ = bucket.shape
    run = max(1, masked_attention.CHUNK_SCORES // max(batch * heads * tokens, 1))
    for first in range(0, tokens, run):
        rows, keys = slice(first, first + run), slice(first + run)
        own = bucket[:, rows, :heads], bucket[:, keys, heads:]
        yield rows, keys, visible_pairs(*own, offsets, allow_self, first)


def _finite(*tensors: Tensor, heads: int) -> list[Tensor]:
    """Lay tensors out by head, with zeros for what is not finite. Then say which rows had any.

    A masked pair still multiplies its rows by zero, which would spread a NaN across sequences.
    The caller marks such a row in its scores instead, where the mask selects.
    """
    rows = [_by_head(x.to(precise_dtype(x.dtype)), heads) for x in tensors]
    spoilt = torch.stack([~x.isfinite().all(-1) for x in rows]).any(0)
    return [*(x.nan_to_num(0, 0, 0) for x in rows), spoilt]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and lse `[B,H,T]`, which is -inf for a query that sees nothing.

    `long_runs` says to expect thousands of keys for a query. It only picks the kernels' tiles.
    """
    keys, values, spoilt = _finite(k, v, heads=q.shape[2])
    keys = keys.masked_fill(spoilt[..., None], torch.nan)
    queries = q.to(keys.dtype).transpose(1, 2)
    out, lse = q.new_empty(q.shape), keys.new_empty(spoilt.shape)
    for rows, seen, visible in _chunks(order, q.shape[2], offsets, allow_self):
        out.transpose(1, 2)[:, :, rows], lse[:, :, rows] = masked_attention.attend(
            queries[:, :, rows], keys[:, :, seen], values[:, :, seen], visible, scale, softcap
        )
    return out, lse


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v."""
    keys, values, _ = _finite(k, v, heads=q.shape[2])
    queries, grad_out, spoilt = _finite(q, grad_out, heads=q.shape[2])
    delta = (grad_out * out.transpose(1, 2)).sum(-1).masked_fill(spoilt, torch.nan)
    grad_q, grad_k, grad_v = (torch.zeros_like(queries) for _ in range(3))
    for rows, seen, visible in _chunks(order, q.shape[2], offsets, allow_self):
        grad_q[:, :, rows], own_k, own_v = masked_attention.differentiate(
            grad_out[:, :, rows],
            queries[:, :, rows],
            keys[:, :, seen],
            values[:, :, seen],
            visible,
            delta[:, :, rows],
            scale,
            softcap,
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
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """Each query on its bucket's keys among the first `ends` `[B,T,Hkv]` of `[B,S,...]`."""
    heads, slot = q.shape[2], torch.arange(k.shape[1], device=k.device)
    keys, values, spoilt = _finite(k, v, heads=heads)
    q_bucket, ends = (_by_head(x, heads)[..., None] for x in (q_bucket, ends))
    visible = (q_bucket == _by_head(k_bucket, heads)[:, :, None]) & (q_bucket >= 0) & (slot < ends)
    queries, keys = q.to(keys.dtype).transpose(1, 2), keys.masked_fill(spoilt[..., None], torch.nan)
    out = masked_attention.attend(queries, keys, values, visible, scale, softcap)[0]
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
