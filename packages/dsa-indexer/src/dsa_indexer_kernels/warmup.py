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
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *leaves: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        ctx.dtypes = [x.dtype for x in leaves]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("dense_indexer_kl_loss has no second derivative")
        # With a dimension of its own, a large fp32 loss scale is not first rounded to fp16. Each
        # product is rounded as it is stored, so q's takes no fp32 copy.
        factor, pairs = grad[None], zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        scaled = (torch.mul(x, factor, out=torch.empty_like(x, dtype=to)) for x, to in pairs)
        return None, None, *scaled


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

    def of_slice(part: slice) -> tuple[Tensor, ...]:
        """The loss, and the gradients of the slice's q and weights, and of k."""
        sizes = {"T": part.stop - part.start, "K": keys}
        wanted = to_precise_dtype("target's result", whole(target(part)), "T K", q, **sizes)
        losses, *grads = library.dense_kl_loss(
            q[part], weights[part], k, ranges[part], wanted, scale, training
        )
        return losses.sum(), *grads

    with torch.no_grad():
        if 0 < tokens <= slice_size:  # joining one slice would only add CPU overhead
            loss, grad_q, grad_weights, grad_k = of_slice(slice(0, tokens))
        else:
            loss = q.new_zeros((), dtype=precise)
            if training:
                grad_q = torch.empty_like(q)
                grad_weights, grad_k = (x.new_zeros(x.shape, dtype=precise) for x in (weights, k))
            for first in range(0, tokens, slice_size):
                part = slice(first, min(first + slice_size, tokens))
                own, *grads = of_slice(part)
                loss += own
                if training:
                    grad_q[part], grad_weights[part] = grads[:2]
                    grad_k += grads[2]
                del grads  # so that the next slice can take their memory
    if torch.is_grad_enabled():  # under torch.vmap, which this refuses, `training` is never true
        grads = [grad_q, grad_weights, grad_k] if training else []
        loss = _KnownGradients.apply(loss, grads, q, weights, k)
    return loss / max(1, tokens) if reduction == "mean" else loss
