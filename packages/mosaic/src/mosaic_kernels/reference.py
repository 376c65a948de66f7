"""Mosaic in plain PyTorch: the definition, and the CPU path.

`dense_attn`, `topk` and `three_branches` define the method. `forward` and `backward` give the
results of `dense_attn` in memory linear in T, a few blocks of queries at a time.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor

from . import maths
from ._shared.checks import precise_dtype
from ._shared.layers import without_padding
from ._shared.references import masked_attention
from ._shared.references.ties import first_equal
from ._shared.runtime.sizes import ceil_div
from ._shared.scoring import Pair, Scoring, pack_parameters
from .grids import AS_GIVEN, Orders, arranged, restored
from .quantization import rounded_inputs, rounded_probabilities

# (q, k, v, block_indices, block_size, scale) to (out, lse). Without indices, each block of queries
# attends to itself, which makes the blocks windows. The keyword `keep` says which keys count, and
# `spacing` how many tokens each row stands for.
Attention = Callable[..., tuple[Tensor, Tensor]]


def dense_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scale: float,
    keep: Tensor | None = None,
    spacing: int = 1,
    **parameters: float | None,
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention by a `[T,S]` mask. Returns out `[B,T,H,D]` and lse `[B,T,H]`."""
    query, head, key = (torch.arange(n, device=q.device) for n in (*q.shape[1:3], k.shape[1]))
    scoring = Scoring.of(maths, scale, len(head), pack_parameters(maths, parameters))
    at = scoring._replace(spacing=spacing).pair(head[:, None, None], query[:, None], key)
    if block_indices is None:
        visible = query[:, None] // block_size == key // block_size
    else:
        chosen = (block_indices[..., None] == key // block_size).any(-2)[:, query // block_size]
        visible = repeat(chosen, "b t j s -> b (j r) t s", r=q.shape[2] // chosen.shape[2])
    if keep is not None:
        visible = visible & keep[:, None, None, :]
    k, v = (repeat(x, "b s j d -> b (j r) s d", r=q.shape[2] // x.shape[2]) for x in (k, v))
    out, lse = masked_attention.attend(q.transpose(1, 2), k, v, visible, scoring, at)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _blocks(x: Tensor, block_size: int) -> Tensor:
    """Turn `[B,T,...]` into `[B,N,block_size,...]` in at least fp32, padded with zeros."""
    padding = [0, 0] * (x.ndim - 2) + [0, -x.shape[1] % block_size]
    return F.pad(x.to(precise_dtype(x.dtype)), padding).unflatten(1, (-1, block_size))


def block_lengths(keep: Tensor, block_size: int) -> Tensor:
    """How many of each block's tokens are kept, in fp32."""
    return _blocks(keep.float(), block_size).sum(2)


def kept_blocks(keep: Tensor, block_size: int) -> Tensor:
    """Which blocks hold a token that is kept."""
    return block_lengths(keep, block_size) > 0


def _divisors(x: Tensor, block_size: int, keep: Tensor | None) -> Tensor:
    if keep is not None:
        return block_lengths(keep, block_size).clamp(min=1)[..., None, None]
    first = torch.arange(0, x.shape[1], block_size, device=x.device)
    return (x.shape[1] - first).clamp(max=block_size)[:, None, None]


def pool(
    x: Tensor, block_size: int, keep: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    """The mean of each block's real tokens, in at least fp32. With none, it is zero."""
    x, keep = arranged(x, order), arranged(keep, order)
    sums = _blocks(without_padding(x, keep), block_size).sum(2)
    return sums / _divisors(x, block_size, keep)


def blend(x: Tensor, weight: Tensor | None, rows: Tensor | None, keep: Tensor) -> Tensor:
    """x + weight·rows as `[B,T,H,D]`, zero in padding. Each whole block has one of the `rows`.

    A weight needs rows.
    """
    if rows is not None:
        spread = rows.repeat_interleave(keep.shape[1] // max(rows.shape[1], 1), 1)
        x = x + (spread if weight is None else without_padding(weight, keep) * spread)
    return without_padding(x, keep)


def block_scores(q: Tensor, k: Tensor, gqa: bool) -> Tensor:
    """Each KV head's score `[B,N,Hkv,M]` for every pair of blocks, from pooled q and k."""
    ratio = q.shape[2] // k.shape[2]
    q, k = q.to(precise_dtype(q.dtype)), k.to(precise_dtype(q.dtype))
    k = repeat(k, "b m j d -> b m (j r) d", r=ratio)
    group = "(j r)" if gqa else "(r j)"  # released: head h goes to KV head h % Hkv
    q, k = (rearrange(x, f"b n {group} d -> b j n (r d)", r=ratio) for x in (q, k))
    return (q @ k.mT / ratio).take_along_dim(first_equal(k)[:, :, None], -1).transpose(1, 2)


def topk(q: Tensor, k: Tensor, block_count: int, gqa: bool, keep: Tensor | None = None) -> Tensor:
    """The best blocks, as int32 `[B,N,Hkv,block_count]`: best first, ties to the earlier block."""
    order = block_scores(q, k, gqa).argsort(dim=-1, descending=True, stable=True)
    if keep is not None:
        kept = keep[:, None, None].take_along_dim(order, -1)
        order = order.where(kept, -1).take_along_dim((~kept).argsort(stable=True), -1)
    best = order[..., :block_count].int()
    return F.pad(best, (0, block_count - best.shape[-1]), value=-1).contiguous()


def three_branches(
    attention: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    window: int,
    block_size: int,
    block_indices: Tensor | None,
    compress: bool,
    scale: float,
    keep: Tensor | None = None,
) -> Tensor:
    """Sum the local, compressed and selected branches by `weights` `[3,B,T,H,1]`."""
    tokens, of_means = q.shape[1], partial(attention, spacing=block_size)
    if keep is not None:
        q, k, v = (without_padding(x, keep) for x in (q, k, v))
        weights = weights.where(keep[..., None, None], 0)
        of_means = partial(of_means, keep=kept_blocks(keep, block_size))
        attention = partial(attention, keep=keep)
    out = weights[0] * attention(q, k, v, None, window, scale)[0]
    if compress:
        pooled_q, pooled_k, pooled_v = (pool(x, block_size, keep).to(x.dtype) for x in (q, k, v))
        compressed = of_means(pooled_q, pooled_k, pooled_v, None, max(pooled_q.shape[1], 1), scale)
        out = out + weights[1] * compressed[0].repeat_interleave(block_size, 1)[:, :tokens]
    if block_indices is not None:
        out = out + weights[2] * attention(q, k, v, block_indices, block_size, scale)[0]
    return without_padding(out.to(q.dtype), keep)


def distinct_blocks(block_indices: Tensor, key_blocks: int) -> Tensor:
    """Each row's valid blocks, once each and rising, then -1. As int32."""
    values = block_indices.sort().values
    kept = (values != F.pad(values, (1, 0), value=-1)[..., :-1]) & (values >= 0)
    values = values.where(kept, key_blocks).sort().values
    return values.where(values < key_blocks, -1).int().contiguous()


def _chunks(
    q: Tensor,
    k: Tensor,
    lists: Tensor | None,
    block_size: int,
    keep: Tensor | None,
    scoring: Scoring,
) -> Iterator[tuple[slice, Tensor, Tensor, Pair]]:
    """Give runs of query blocks, their keys `[B,N,Hkv,S]`, which pairs count, and where they stand.

    A key is a row of `_key_rows`. An ignored one is its last row, of zeros.
    """
    (batch, tokens, kv_heads, _), heads, device = k.shape, q.shape[2], q.device
    offset, blocks = torch.arange(block_size, device=device), ceil_div(q.shape[1], block_size)
    if lists is None:
        lists = repeat(torch.arange(blocks, device=device), "n -> b n j 1", b=batch, j=kv_heads)
    first_row = torch.arange(batch * kv_heads, device=device).view(batch, 1, kv_heads, 1) * tokens
    query = torch.arange(blocks * block_size, device=device).view(blocks, 1, block_size, 1)
    query = query.repeat_interleave(heads // kv_heads, 2)  # as in `_query_rows`
    head = torch.arange(heads, device=device).view(kv_heads, -1, 1).repeat(1, block_size, 1)
    scores_per_block = batch * heads * block_size**2 * lists.shape[-1]
    run = max(1, masked_attention.CHUNK_SCORES // max(scores_per_block, 1))
    for start in range(0, blocks, run):
        part = slice(start, start + run)
        key = (lists[:, part, :, :, None].long() * block_size + offset).flatten(3)
        real = (key >= 0) & (key < tokens)
        if keep is not None and tokens:
            real &= keep.gather(1, key.clamp(0, tokens - 1).flatten(1)).view(key.shape)
        yield (
            part,
            torch.where(real, first_row + key, batch * kv_heads * tokens),
            real[..., None, :],
            scoring.pair(head, query[part], key[..., None, :]),
        )


def _key_rows(x: Tensor) -> Tensor:
    return F.pad(rearrange(x.to(precise_dtype(x.dtype)), "b t j d -> (b j t) d"), (0, 0, 0, 1))


def _query_rows(x: Tensor, block_size: int, kv_heads: int) -> Tensor:
    return rearrange(_blocks(x, block_size), "b n t (j r) ... -> b n j (t r) ...", j=kv_heads)


def _as_tokens(rows: Tensor, block_size: int, tokens: int) -> Tensor:
    x = rearrange(rows, "b n j (t r) ... -> b (n t) (j r) ...", t=block_size)
    return x[:, :tokens].clone(memory_format=torch.contiguous_format)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
    orders: Orders = AS_GIVEN,
    fp8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, lse, and the distinct blocks (empty for windows)."""
    q, k, v = arranged(q, orders.queries), arranged(k, orders.keys), arranged(v, orders.keys)
    keep, dtype, rounded = arranged(keep, orders.keys), q.dtype, None
    if fp8:
        (q, k, v), rounded = rounded_inputs(q, k, v, block_size, keep), rounded_probabilities
    key_blocks = ceil_div(k.shape[1], block_size)
    lists = None if block_indices is None else distinct_blocks(block_indices, key_blocks)
    queries, keys, values = _query_rows(q, block_size, k.shape[2]), _key_rows(k), _key_rows(v)
    out, lse = torch.empty_like(queries[..., : v.shape[3]]), torch.empty_like(queries[..., 0])
    for part, rows, visible, at in _chunks(q, k, lists, block_size, keep, scoring):
        out[:, part], lse[:, part] = masked_attention.attend(
            queries[:, part], keys[rows], values[rows], visible, scoring, at, rounded
        )
    out, lse = (restored(_as_tokens(x, block_size, q.shape[1]), orders.queries) for x in (out, lse))
    return out.to(dtype), lse, q.new_empty(0, dtype=torch.int32) if lists is None else lists


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lists: Tensor | None,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
    orders: Orders = AS_GIVEN,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v."""
    batch, tokens, kv_heads, _ = k.shape
    delta = (grad_out.to(lse.dtype) * out).sum(-1) - (0 if grad_lse is None else grad_lse)
    grad_out, queries, delta = (
        _query_rows(arranged(x, orders.queries), block_size, kv_heads) for x in (grad_out, q, delta)
    )
    keep = arranged(keep, orders.keys)
    is_token = _query_rows(torch.ones_like(q[..., :1]), block_size, kv_heads) != 0
    keys, values = (_key_rows(arranged(x, orders.keys)) for x in (k, v))
    grad_q, grad_k, grad_v = (torch.zeros_like(x) for x in (queries, keys, values))
    for part, rows, visible, at in _chunks(q, k, lists, block_size, keep, scoring):
        grad_q[:, part], own_k, own_v = masked_attention.differentiate(
            grad_out[:, part],
            queries[:, part],
            keys[rows],
            values[rows],
            visible & is_token[:, part],
            delta[:, part],
            scoring,
            at,
        )
        grad_k.index_add_(0, rows.flatten(), own_k.flatten(0, -2))
        grad_v.index_add_(0, rows.flatten(), own_v.flatten(0, -2))
    grad_k, grad_v = (
        k.new_empty(k.shape).copy_(x[:-1].unflatten(0, (batch, kv_heads, tokens)).transpose(1, 2))
        for x in (grad_k, grad_v)
    )
    grad_q = restored(_as_tokens(grad_q, block_size, q.shape[1]).to(q.dtype), orders.queries)
    return grad_q, restored(grad_k, orders.keys), restored(grad_v, orders.keys)
