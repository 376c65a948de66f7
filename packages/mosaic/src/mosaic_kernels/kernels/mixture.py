"""The three branches together: the order of their launches, and what the backward is left."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable
from .attention_backward import accumulate
from .attention_forward import attend
from .gradients import write_gradients
from .invert import invert
from .pool import pool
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return `reference.three_branches` for the blocks that `topk` picks, then a `Saved`."""
    q, k, v = map(addressable, (q, k, v))
    saved = Saved.empty(q, k, block_size, block_count, compress, training)
    out = q.new_empty(q.shape)
    if compress or block_count:
        exact = pool(q, k, v, saved.pooled, block_size)
    if block_count:
        exact_q, exact_k, _ = _split(exact, q, k)
        select(exact_q, exact_k, saved.lists, gqa)
    if compress:
        results = saved.compressed, saved.compressed_lse
        pooled_scoring = scoring._replace(spacing=block_size)
        attend(*_split(saved.pooled, q, k), *results, pooled_scoring, window=saved.pooled.shape[1])
    attend(
        q,
        k,
        v,
        out,
        _given(saved.lse),
        scoring,
        window=window,
        block_size=block_size,
        lists=(_given(saved.lists), None),
        weights=weights.contiguous(),
        compressed=_given(saved.compressed),
        branches=_given(saved.branches),
    )
    return out, *saved


def mixed_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    kept: list[Tensor],
    window: int,
    block_size: int,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the weights."""
    grad_out, q, k, v = map(addressable, (grad_out, q, k, v))
    saved = Saved(*(x.contiguous() for x in kept))
    outputs = saved.branches, saved.lse, _given(saved.compressed)
    grad_branches, own, grad_compressed, grad_weights = ungate(
        grad_out, weights.contiguous(), *outputs, block_size
    )
    inverse, pooled_sums = invert(saved.lists) if saved.lists.numel() else None, None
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
    )
    del grad_branches  # so that the gradients can take its memory
    if grad_compressed is not None:
        softmax = Softmax(grad_compressed, None, saved.compressed, saved.compressed_lse)
        pooled = _split(saved.pooled, q, k)
        blocks, of_means = saved.pooled.shape[1], scoring._replace(spacing=block_size)
        pooled_sums = accumulate(grad_compressed, softmax, *pooled, of_means, window=blocks)
    grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    write_gradients(sums, grads, scoring.scale, pooled_sums, block_size)
    return *grads, grad_weights
