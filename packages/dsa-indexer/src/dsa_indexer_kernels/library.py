"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from typing import Any

import torch
from torch import Tensor

from ._shared.dispatch import implementation, namespace_of, precise_dtype
from ._shared.operators import define, with_shortcut
from .reference import rotated_size

_NAMESPACE = namespace_of(__name__)


def _topk(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    key_ranges: Tensor,
    count: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """See `reference.topk`."""
    with implementation(__package__, q, q.is_cuda and len(q) * len(k) * count > 0) as impl:
        return impl.topk(q, weights, k, k_scale, key_ranges, count, scale)


def _kl_loss(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    target: Tensor,
    probs: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """See `reference.kl_loss`. Only the first result carries a gradient."""
    with implementation(__package__, q, q.is_cuda and indices.numel() > 0) as impl:
        return impl.kl_loss(q, weights, k, indices, key_ranges, target, probs, scale)


def _backward(
    grad_scores: Tensor,
    row_factor: Tensor,
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    with implementation(__package__, q, q.is_cuda and indices.numel() > 0) as impl:
        return impl.backward(grad_scores, row_factor, q, weights, k, indices, key_ranges, scale)


def _quantize(x: Tensor, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """See `reference.quantize`."""
    with implementation(__package__, x, x.is_cuda and x.numel() > 0) as impl:
        return impl.quantize(x, ue8m0)


topk, kl_loss, backward, quantize = define(_NAMESPACE, _topk, _kl_loss, _backward, _quantize)


@topk.register_fake
def _topk_shapes(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    shape = q.shape[0], args[-2]
    return q.new_empty(shape, dtype=torch.int32), q.new_empty(shape, dtype=precise_dtype(q.dtype))


@kl_loss.register_fake
def _loss_shapes(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    target = args[-3]
    return target.new_empty(q.shape[0]), target.new_empty(target.shape)


@backward.register_fake
def _backward_shapes(
    grad_scores: Tensor, row_factor: Tensor, q: Tensor, weights: Tensor, k: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), *(grad_scores.new_empty(x.shape) for x in (weights, k))


@quantize.register_fake
def _quantize_shapes(x: Tensor, ue8m0: bool = False) -> tuple[Tensor, ...]:
    rounded = x.new_empty(*x.shape[:-1], rotated_size(int(x.shape[-1])), dtype=torch.float8_e4m3fn)
    return rounded, x.new_empty(x.shape[:-1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.scale = inputs[-1]
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_loss: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if grad_loss is None:
        return (None,) * 8
    grad_scores, *inputs = ctx.saved_tensors
    grads = call_backward(grad_scores, grad_loss, *inputs, ctx.scale)
    return *(grad.to(x.dtype) for grad, x in zip(grads, inputs[:3], strict=True)), *[None] * 5


call_topk = with_shortcut(topk, _topk)
call_kl_loss = with_shortcut(kl_loss, _kl_loss, _save, _differentiate)
call_backward = with_shortcut(backward, _backward)
call_quantize = with_shortcut(quantize, _quantize)
