"""The three branches together: the order of their launches, and what the backward is left."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable
from ..grids import Orders, arranged
from ..reference import block_lengths, kept_blocks
from .attention_backward import accumulate
from .attention_forward import attend
from .config import stretches
from .gradients import write_gradients
from .invert import invert
from .lists import Lists
from .pool import pool_together
from .prepare import Softmax
from .select import select
from .ungate import ungate


class Saved(NamedTuple):
    """The forward's intermediate results. Those that a call does not need have no elements."""

    pooled: Tensor  # [B,N,H+2·Hkv,D]: the means of q, k and v
    lists: Tensor  # [B,N,Hkv,n]
    compressed: Tensor  # [B,N,H,D]
    compressed_lse: Tensor
    branches: Tensor  # [branches,B,T,H,D]: local, then selected if there is one
    lse: Tensor

    @classmethod
    def empty(
        cls, q: Tensor, k: Tensor, block_size: int, block_count: int, compress: bool, training: bool
    ) -> "Saved":
        (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
        blocks = (tokens + block_size - 1) // block_size
        compressed = batch if compress else 0, blocks, heads
        branches = (2 if block_count else 1) if training else 0, batch, tokens, heads
        slots = torch.sym_min(block_count, blocks)
        return cls(
            q.new_empty(batch if compress or block_count else 0, blocks, heads + 2 * kv_heads, dim),
            q.new_empty(batch, blocks, kv_heads, slots, dtype=torch.int32),
            q.new_empty(*compressed, dim),
            q.new_empty(compressed, dtype=torch.float32),
            q.new_empty(*branches, dim),
            q.new_empty(branches, dtype=torch.float32),
        )


def _given(x: Tensor) -> Tensor | None:
    return x if x.numel() else None


def _split(pooled: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    pooled_q, pooled_k, pooled_v = pooled.split_with_sizes([q.shape[2], k.shape[2], k.shape[2]], 2)
    return pooled_q, pooled_k, pooled_v


def mixed_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    window: int,
    block_size: int,
    block_count: int,
    compress: bool,
    gqa: bool,
    training: bool,
    scoring: Scoring,
    keep: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `reference.three_branches` for the blocks that `topk` picks, then a `Saved`.

    q, k and v must be finite in the padding, where the output is not yet zero.
    """
    q, k, v = map(addressable, (q, k, v))
    saved = Saved.empty(q, k, block_size, block_count, compress, training)
    out = q.new_empty(q.shape)
    if compress or block_count:
        exact = pool_together((q, k, v), block_size, keep, order, saved.pooled)
    k, v, keep = (arranged(x, order) for x in (k, v, keep))
    kept, counts = None if keep is None else kept_blocks(keep, block_size), None
    if block_count:
        exact_q, exact_k, _ = _split(exact, q, k)
        select(exact_q, exact_k, saved.lists, gqa, kept)
        counts = None if keep is None else (saved.lists >= 0).sum(-1, dtype=torch.int32)
    if compress:
        results = saved.compressed, saved.compressed_lse
        pooled_scoring = scoring._replace(spacing=block_size)
        pooled, blocks = _split(saved.pooled, q, k), saved.pooled.shape[1]
        attend(*pooled, *results, pooled_scoring, window=blocks, keep=kept)
    attend(
        q,
        k,
        v,
        out,
        _given(saved.lse),
        scoring,
        window=window,
        block_size=block_size,
        lists=Lists(_given(saved.lists), counts),
        weights=weights.contiguous(),
        compressed=_given(saved.compressed),
        branches=_given(saved.branches),
        keep=keep,
        order=order,
    )
    return out, *saved


def mixed_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    tensors: list[Tensor],
    window: int,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the weights."""
    q, k, v, keep = (arranged(x, order) for x in (q, k, v, keep))
    lengths = None if keep is None else block_lengths(keep, block_size)
    grad_out, q, k, v = map(addressable, (grad_out, q, k, v))
    saved = Saved(*(x.contiguous() for x in tensors))
    outputs = saved.branches, saved.lse, _given(saved.compressed)
    grad_branches, own, grad_compressed, grad_weights = ungate(
        grad_out, weights.contiguous(), *outputs, block_size, order
    )
    blocks = saved.lists.shape[1]
    inverse = invert(saved.lists, blocks, stretches(q)) if saved.lists.numel() else None
    pooled_sums = None
    sums = accumulate(
        grad_branches,
        own,
        q,
        k,
        v,
        scoring,
        window=window,
        block_size=block_size,
        inverse=inverse,
        keep=keep,
    )
    del grad_branches  # so that the gradients can take its memory
    if grad_compressed is not None:
        softmax = Softmax(grad_compressed, None, saved.compressed, saved.compressed_lse)
        pooled = _split(saved.pooled, q, k)
        of_means = scoring._replace(spacing=block_size)
        kept = None if lengths is None else lengths > 0
        pooled_sums = accumulate(
            grad_compressed, softmax, *pooled, of_means, window=blocks, keep=kept
        )
    grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    write_gradients(
        sums, grads, scoring.scale, Orders(order, order), pooled_sums, block_size, lengths
    )
    return *grads, grad_weights
