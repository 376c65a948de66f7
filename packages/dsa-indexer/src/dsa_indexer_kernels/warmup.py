"""The loss of DSA's dense warm-up stage, streamed by slices of queries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import inputs, library
from ._shared.checks import check_integer, precise_dtype, to_precise_dtype
from ._shared.runtime.sharding import over_heads, whole


class _KnownGradients(torch.autograd.Function):
    """Attach gradients that are already computed to a scalar."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: tuple[Tensor, ...], *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.dtypes = [x.dtype for x in leaves]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("dense_indexer_kl_loss has no second derivative")
        # With a dimension of its own, a large fp32 loss scale is not first rounded to fp16.
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return None, None, *[(x * grad[None]).to(dtype) for x, dtype in pairs]


@over_heads(None)
def dense_indexer_kl_loss(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    target: Callable[[slice], Tensor],
    offsets: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    key_ranges: Tensor | None = None,
    reduction: str = "sum",
    slice_size: int = 1024,
) -> Tensor:
    """`indexer_kl_loss` over all visible keys, in memory linear in T.

    Each slice's gradients are computed along with its loss, so its target is asked for once and
    never kept. The backward only scales them.

    Args:
        q, weights, k, offsets, sm_scale, key_ranges: As for `indexer_topk`, with its errors.
        target: Given a slice of n queries, returns their target `[n,S]`, in which column j is
            index j. mla-topk's `dense_attention_target(..., queries=slice)` does.
        reduction: "sum", or "mean" over all T tokens.
        slice_size: The queries in a slice. Each holds two fp32 rows of S values.

    Returns:
        An fp32 scalar.
    """
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', got {reduction!r}")
    if not callable(target):
        raise TypeError(f"target must be a function of a slice, got {type(target).__name__}")
    slice_size = check_integer("slice_size", slice_size, least=1)
    prepared = inputs.prepare(q, weights, k, offsets, key_ranges, sm_scale)
    tokens, keys = q.shape[0], k.shape[0]
    q, k, ranges, scale = prepared
    precise = precise_dtype(q.dtype)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, weights, k))

    with torch.no_grad():
        loss = None
        if training:
            grad_q = torch.empty_like(q)
            grad_weights, grad_k = (x.new_zeros(x.shape, dtype=precise) for x in (weights, k))
        for first in range(0, tokens, slice_size):
            part = slice(first, min(first + slice_size, tokens))
            sizes = {"T": part.stop - first, "K": keys}
            wanted = to_precise_dtype("target's result", whole(target(part)), "T K", q, **sizes)
            losses, *grads = library.dense_kl_loss(
                q[part], weights[part], k, ranges[part], wanted, scale, training
            )
            loss = losses.sum() if loss is None else loss.add_(losses.sum())
            if training:
                grad_q[part], grad_weights[part] = grads[:2]
                grad_k += grads[2]
            del wanted, grads  # so that the next slice can take their memory
        loss = q.new_zeros((), dtype=precise) if loss is None else loss
    if training:
        loss = _KnownGradients.apply(loss, (grad_q, grad_weights, grad_k), q, weights, k)
    return loss / max(1, tokens) if reduction == "mean" else loss
