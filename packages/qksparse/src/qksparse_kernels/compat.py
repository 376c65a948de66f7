"""The calls of the paper's research code, as thin wrappers. They may sync with the host."""

import torch
from torch import Tensor

from ._shared import checks
from .ops import check_rate, hash_sparse_attn, qk_sparse_attn, random_keep, unit_keys

__all__ = ["attention", "attention_fn", "compact", "dynamic_sparse_attention", "pad_index"]

_KEY_PADDING = 10**9


def attention(
    q: Tensor, k: Tensor, v: Tensor, q_idx: Tensor, k_idx: Tensor, sm_scale: float | None
) -> Tensor:
    """Attention on compacted q `[B,H,Tq,D]`, and k and v `[B,H,Tk,D]`, where `q_idx >= k_idx`.

    `q_idx` `[B,H,Tq]` and `k_idx` `[B,H,Tk]` are rising original positions, padded at the end by
    -1 and 1e9. Returns `[B,H,Tq,D]`, with zeros for padding and for a query that sees no key.
    """
    checks.check_shape("q", q, "B H Tq D")
    batch, heads, queries, dim = q.shape
    checks.check_shape("k", k, "B H Tk D", B=batch, H=heads, D=dim)
    keys = k.shape[2]
    checks.check_shape("v", v, "B H Tk D", B=batch, H=heads, Tk=keys, D=dim)
    checks.check_shape("q_idx", q_idx, "B H Tq", B=batch, H=heads, Tq=queries)
    checks.check_shape("k_idx", k_idx, "B H Tk", B=batch, H=heads, Tk=keys)
    checks.check_same_device(q=q, k=k, v=v, q_idx=q_idx, k_idx=k_idx)
    # Merge both into one sequence, in which a key goes before a query of the same position.
    positions = torch.cat([k_idx.long(), q_idx.long()], dim=2)
    place = positions.argsort(dim=2, stable=True).argsort(dim=2)
    k_place, q_place = place.split([keys, queries], dim=2)

    def spread(x: Tensor, places: Tensor) -> Tensor:
        merged = x.new_zeros(*place.shape, x.shape[-1])
        return merged.scatter(2, places[..., None].expand_as(x), x).transpose(1, 2)

    out = qk_sparse_attn(
        spread(q, q_place),
        spread(k, k_place),
        spread(v, k_place),
        spread((q_idx >= 0)[..., None], q_place)[..., 0],
        spread((k_idx < _KEY_PADDING)[..., None], k_place)[..., 0],
        scale=sm_scale,
    )
    return out.transpose(1, 2).gather(2, q_place[..., None].expand_as(q))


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


def attention_fn(q: Tensor, k: Tensor, v: Tensor, sparsity: float = 0.5) -> Tensor:
    """Drop each query and key of `[B,T,H,D]` with this probability, and L2-normalise the keys."""
    check_rate("sparsity", sparsity)
    q, k, v = checks.prepare_qkv(q, k, v)
    return qk_sparse_attn(q, unit_keys(k), v, random_keep(q, sparsity), random_keep(k, sparsity))


def dynamic_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_idx: Tensor,
    k_idx: Tensor,
    sm_scale: float | None = None,
    sparsity_mode: str = "hash",
) -> Tensor:
    """`hash_sparse_attn` on buckets, or with `sparsity_mode="qk"`, `qk_sparse_attn` on masks."""
    if sparsity_mode == "hash":
        return hash_sparse_attn(q, k, v, q_idx, k_idx, scale=sm_scale)
    if sparsity_mode == "qk":
        return qk_sparse_attn(q, k, v, q_idx, k_idx, scale=sm_scale)
    raise ValueError(f"sparsity_mode must be 'hash' or 'qk', got {sparsity_mode!r}")
