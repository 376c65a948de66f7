"""The `torch.library` operators behind `ops`. They take checked, normalised arguments.

`forward` is one branch. `mixed_forward` is all three, fused; it exists as kernels alone, and the
CPU path composes it from the other operators.
"""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._shared.dispatch import implementation, namespace_of, precise_dtype, runs_triton
from ._shared.operators import define, with_shortcut

_NAMESPACE = namespace_of(__name__)


def _implementation(q: Tensor) -> AbstractContextManager[ModuleType]:
    return implementation(__package__, q, runs_triton(q))


def _topk(q: Tensor, k: Tensor, block_count: int, gqa: bool) -> Tensor:
    """See `reference.topk`."""
    with _implementation(q) as impl:
        return impl.topk(q, k, block_count, gqa)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor | None, block_size: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.forward`."""
    with _implementation(q) as impl:
        return impl.forward(q, k, v, block_indices, block_size, scale)


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lists: Tensor | None,
    block_size: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    with _implementation(q) as impl:
        return impl.backward(grad_out, grad_lse, q, k, v, out, lse, lists, block_size, scale)


def _mixed_forward(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then the fields of `mixture.Saved`."""
    with _implementation(q) as impl:
        options = window, block_size, block_count, compress, gqa, training
        return impl.mixed_forward(q, k, v, weights, *options)


def _mixed_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    saved: list[Tensor],
    window: int,
    block_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the weights."""
    with _implementation(q) as impl:
        return impl.mixed_backward(grad_out, q, k, v, weights, saved, window, block_size)


topk, forward, backward, mixed_forward, mixed_backward = define(
    _NAMESPACE, _topk, _forward, _backward, _mixed_forward, _mixed_backward
)


@topk.register_fake
def _topk_shape(q: Tensor, k: Tensor, block_count: int, gqa: bool) -> Tensor:
    return k.new_empty(*k.shape[:3], block_count, dtype=torch.int32)


@forward.register_fake
def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor | None, *args: Any
) -> tuple[Tensor, ...]:
    lists = q.new_empty(0 if block_indices is None else block_indices.shape, dtype=torch.int32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=precise_dtype(q.dtype)), lists


@backward.register_fake
def _backward_shapes(grad_out: Tensor, grad_lse: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in args[:3])


@mixed_forward.register_fake
def _mixed_forward_shapes(q: Tensor, k: Tensor, v: Tensor, weights: Tensor, *args: Any) -> Any:
    from .kernels.mixture import Saved

    _, block_size, block_count, compress, _, training = args
    return q.new_empty(q.shape), *Saved.empty(q, k, block_size, block_count, compress, training)


@mixed_backward.register_fake
def _mixed_backward_shapes(grad_out: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in args[:4])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, block_indices, ctx.block_size, ctx.scale = inputs
    out, lse, lists = output
    ctx.save_for_backward(q, k, v, out, lse, None if block_indices is None else lists)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, unused: None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(saved[0])
    return *_call_backward(grad_out, grad_lse, *saved, ctx.block_size, ctx.scale), None, None, None


def _save_mixed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    if not inputs[-1]:
        raise ValueError("training must be True when an input requires a gradient, got False")
    ctx.sizes = inputs[4:6]
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_mixed(ctx: Any, grad_out: Tensor | None, *unused: None) -> tuple[Any, ...]:
    if grad_out is None:
        return (None,) * 10
    q, k, v, weights, *saved = ctx.saved_tensors
    return *_call_mixed_backward(grad_out, q, k, v, weights, saved, *ctx.sizes), *[None] * 6


call_topk = with_shortcut(topk, _topk)
call_forward = with_shortcut(forward, _forward, _save, _differentiate)
call_mixed_forward = with_shortcut(mixed_forward, _mixed_forward, _save_mixed, _differentiate_mixed)
_call_backward = with_shortcut(backward, _backward)
_call_mixed_backward = with_shortcut(mixed_backward, _mixed_backward)
