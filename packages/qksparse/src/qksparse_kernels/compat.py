"""The calls of the paper's research code, as thin wrappers. They may sync with the host.

Its two files, for dropping and for hashing, each have an `attention` and an `attention_fn`. The
second file's are `hash_attention` and `hash_attention_fn` here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import maths
from ._shared import checks
from ._shared.scoring import Scoring
from .ops import (
    check_rate,
    hash_sparse_attn,
    lsh_buckets,
    qk_sparse_attn,
    random_keep,
    random_rotations,
    unit_keys,
)

__all__ = [
    "attention",
    "attention_fn",
    "compact",
    "dynamic_sparse_attention",
    "hash_attention",
    "hash_attention_fn",
    "pad_index",
]

_KEY_PADDING = 10**9


def _check_compacted(q: Tensor, k: Tensor, v: Tensor, **per_token: Tensor) -> None:
    """Check `[B,H,T,D]` inputs, and `[B,H,T]` ones whose names start with q or k."""
    checks.check_shape("q", q, "B H Tq D")
    batch, heads, queries, dim = q.shape
    checks.check_shape("k", k, "B H Tk D", B=batch, H=heads, D=dim)
    sizes = {"B": batch, "H": heads, "Tq": queries, "Tk": k.shape[2], "D": dim}
    checks.check_shape("v", v, "B H Tk D", **sizes)
    for name, x in per_token.items():
        checks.check_shape(name, x, f"B H T{name[0]}", **sizes)
    checks.check_same_device(q=q, k=k, v=v, **per_token)


def _merged(
    qkv: tuple[Tensor, Tensor, Tensor],
    q_idx: Tensor,
    k_idx: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    scale: float | None,
) -> Tensor:
    """Attend within buckets where `q_idx >= k_idx`, by merging both sides into one sequence."""
    q, k, v = qkv
    if not Scoring.of(maths, 1.0, q.shape[1]).is_plain:
        raise ValueError("maths.py is edited, and this call cannot give it the tokens' positions")
    positions = torch.cat([k_idx.long(), q_idx.long()], dim=2)  # a key goes before its query
    place = positions.argsort(dim=2, stable=True).argsort(dim=2)
    k_place, q_place = place.split([k.shape[2], q.shape[2]], dim=2)

    def spread(x: Tensor, places: Tensor, fill: int = 0) -> Tensor:
        merged = x.new_full((*place.shape, x.shape[-1]), fill)
        return merged.scatter(2, places[..., None].expand_as(x), x).transpose(1, 2)

    out = hash_sparse_attn(
        spread(q, q_place),
        spread(k, k_place),
        spread(v, k_place),
        spread(torch.where(q_idx >= 0, q_bucket, -1)[..., None], q_place, -1)[..., 0],
        spread(torch.where(k_idx < _KEY_PADDING, k_bucket, -1)[..., None], k_place, -1)[..., 0],
        scale=scale,
    )
    return out.transpose(1, 2).gather(2, q_place[..., None].expand_as(q))


def _at_any_lengths(
    op: Callable[..., Tensor],
    qkv: tuple[Tensor, Tensor, Tensor],
    labels: tuple[Tensor, Tensor],
    dropped: int,
) -> Tensor:
    """Call an op on `[B,T,H,D]`, with the shorter side filled up at its end by dropped tokens."""
    q, k, v = qkv
    checks.check_shape("q", q, "B Tq H D")
    checks.check_shape("k", k, "B Tk H D")
    extra = k.shape[1] - q.shape[1]

    def filled(x: Tensor, count: int, value: int = 0) -> Tensor:
        if count <= 0:
            return x
        x = x.int() if x.dtype == torch.uint8 else x  # which cannot hold -1
        return F.pad(x, [0, 0] * (x.ndim - 2) + [0, count], value=value)

    inputs = filled(q, extra), filled(k, -extra), filled(v, -extra)
    out = op(*inputs, filled(labels[0], extra, dropped), filled(labels[1], -extra, dropped))
    return out[:, : q.shape[1]]


def attention(
    q: Tensor, k: Tensor, v: Tensor, q_idx: Tensor, k_idx: Tensor, sm_scale: Any, *rest: Any
) -> Tensor:
    """Attention on compacted q `[B,H,Tq,D]`, and k and v `[B,H,Tk,D]`, where `q_idx >= k_idx`.

    `q_idx` `[B,H,Tq]` and `k_idx` `[B,H,Tk]` are rising original positions, padded at the end by
    -1 and 1e9. Returns `[B,H,Tq,D]`, with zeros for padding and for a query that sees no key.
    With the eight arguments of `hash_attention`, it is that.
    """
    if rest:
        return hash_attention(q, k, v, q_idx, k_idx, sm_scale, *rest)
    _check_compacted(q, k, v, q_idx=q_idx, k_idx=k_idx)
    one_bucket = torch.zeros((), dtype=torch.int32, device=q.device)
    return _merged((q, k, v), q_idx, k_idx, one_bucket, one_bucket, sm_scale)


def hash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Tensor,
    k_idx: Tensor,
    q_hash: Tensor,
    k_hash: Tensor,
    sm_scale: float | None,
) -> Tensor:
    """`attention` for tokens in any order, where `q_idx > k_idx` and their buckets are equal."""
    _check_compacted(q, k, v, q_idx=q_idx, k_idx=k_idx, q_hash=q_hash, k_hash=k_hash)
    return _merged((q, k, v), q_idx.long() - 1, k_idx, q_hash.long(), k_hash.long(), sm_scale)


def compact(
    mask: Tensor, v: Tensor, index: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Move the tokens that `mask` `[B,T,H]` keeps to the front of `v` `[B,T,H,D]`.

    Returns `[B,M,H,D]`, their positions `[B,M,H]` and the counts `[B,H]`, whose largest is M.
    With `index` given it only gathers, and the counts are None.
    """
    checks.check_shape("v", v, "B T H D")
    (batch, tokens, heads, dim), counts = v.shape, None
    if index is None:
        checks.check_shape("mask", mask, "B T H", B=batch, T=tokens, H=heads)
        counts = (mask != 0).sum(1)
        most = int(counts.max()) if counts.numel() else 0
        index = (mask == 0).argsort(dim=1, stable=True)[:, :most]
    checks.check_shape("index", index, "B M H", B=batch, H=heads)
    checks.check_dtype("index", index, checks.INDEX_DTYPES)
    return v.gather(1, index.long()[..., None].expand(-1, -1, -1, dim)), index, counts


def pad_index(index: Tensor, counts: Tensor, pad_idx: float = -1) -> Tensor:
    """An int32 copy of `index` `[B,M,H]`, with `pad_idx` from each of `counts` `[B,H]` on."""
    checks.check_shape("index", index, "B M H")
    checks.check_shape("counts", counts, "B H", B=index.shape[0], H=index.shape[2])
    slot = torch.arange(index.shape[1], device=index.device)[:, None]
    return index.int().masked_fill(slot >= counts[:, None], int(pad_idx))


def attention_fn(
    q: Tensor, k: Tensor, v: Tensor, sparsity: float = 0.5, *rest: Any, **hashing: Any
) -> Tensor:
    """Drop each query and key of `[B,T,H,D]` with this probability, and L2-normalise the keys.

    Given a count of buckets or any other option of `hash_attention_fn`, it is that.
    """
    if isinstance(sparsity, int) and sparsity > 1:
        return hash_attention_fn(q, k, v, sparsity, *rest, **hashing)
    if rest or (hashing and sparsity != 0.5):
        raise ValueError(f"give sparsity or the options for hashing, not both, got {sparsity}")
    if hashing:
        return hash_attention_fn(q, k, v, **hashing)
    check_rate("sparsity", sparsity)
    checks.check_shape("q", q, "B Tq H D")
    checks.check_shape("k", k, "B Tk H D")
    q, k, v = checks.to_working_dtype(q=q, k=k, v=v)
    masks = random_keep(q, sparsity), random_keep(k, sparsity)
    return _at_any_lengths(qk_sparse_attn, (q, unit_keys(k), v), masks, 0)


def hash_attention_fn(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    nb_hash: int = 8,
    hashes_per_head: bool = False,
    attention_dropout: Any = None,
) -> Tensor:
    """Hash `[B,H,T,D]` at random, and attend to the strictly earlier keys of the same bucket.

    All heads share one hash, unless `hashes_per_head`. There is no dropout, as in the paper's.
    """
    _check_compacted(Q, K, V)
    if getattr(attention_dropout, "p", attention_dropout):
        checks.warn("attention_dropout is not applied, here or by the paper's code")
    count = checks.check_integer("nb_hash", nb_hash, least=2) // 2 * 2
    rotations = random_rotations(Q.shape[1] if hashes_per_head else 1, Q.shape[3], count, Q.device)
    q, k, v = (x.transpose(1, 2) for x in (Q, K, V))
    q_bucket, k_bucket = (lsh_buckets(x, count, rotations=rotations) for x in (q, k))
    op = partial(hash_sparse_attn, allow_self=False)
    return _at_any_lengths(op, (q, k, v), (q_bucket, k_bucket), -1).transpose(1, 2)


def dynamic_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Tensor,
    k_idx: Tensor,
    sm_scale: float | None = None,
    sparsity_mode: str = "hash",
) -> Tensor:
    """`hash_sparse_attn` on buckets, or with `sparsity_mode="qk"`, `qk_sparse_attn` on masks.

    Queries and keys may differ in number. Both are counted from the first.
    """
    if sparsity_mode not in ("hash", "qk"):
        raise ValueError(f"sparsity_mode must be 'hash' or 'qk', got {sparsity_mode!r}")
    op, dropped = (hash_sparse_attn, -1) if sparsity_mode == "hash" else (qk_sparse_attn, 0)
    return _at_any_lengths(partial(op, scale=sm_scale), (q, k, v), (q_idx, k_idx), dropped)
