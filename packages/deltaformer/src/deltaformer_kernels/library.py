"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from typing import Any

import torch
from torch import Tensor

from ._shared.checks import check_values
from ._shared.dispatch import (
    implementation,
    is_plain_eager,
    namespace_of,
    precise_dtype,
    runs_triton,
)

_NAMESPACE = namespace_of(__name__)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    gated: bool,
    keep_a: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """See `reference.forward`. Only the first result carries a gradient."""
    with implementation(__package__, q, q.numel() > 0 and runs_triton(q)) as impl:
        return impl.forward(q, k, v, beta, offsets, lengths, scale, gated, keep_a)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    lse: Tensor,
    gate_logit: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    with implementation(__package__, q, q.numel() > 0 and runs_triton(q)) as impl:
        return impl.backward(grad_out, q, k, beta, u, a, lse, gate_logit, offsets, lengths, scale)


forward = torch.library.custom_op(f"{_NAMESPACE}::forward", _forward, mutates_args=())
backward = torch.library.custom_op(f"{_NAMESPACE}::backward", _backward, mutates_args=())


@torch.library.custom_op(f"{_NAMESPACE}::decode", mutates_args=("k_cache", "u_cache", "lengths"))
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    counts: Tensor | None,
    k_cache: Tensor,
    u_cache: Tensor,
    lengths: Tensor,
    scale: float,
) -> Tensor:
    """See `reference.decode`. It has no gradient, and a backward through it raises."""
    if not q.is_cuda:  # the GPU kernel asserts this itself
        needed, capacity = lengths + (q.shape[1] if counts is None else counts), k_cache.shape[1]
        check_values(
            needed <= capacity, f"lengths must fit the cache's capacity, {capacity}", needed
        )
    with implementation(__package__, q, q.numel() > 0 and runs_triton(q)) as impl:
        return impl.decode(q, k, v, beta, counts, k_cache, u_cache, lengths, scale)


@forward.register_fake
def _forward_shapes(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    keep_a = args[-1]
    batch, tokens, heads, _ = q.shape
    stats = (q.new_empty(batch, heads, tokens, dtype=precise_dtype(q.dtype)) for _ in range(2))
    return q.new_empty(q.shape), q.new_empty(q.shape), q.new_empty(q.shape if keep_a else 0), *stats


@backward.register_fake
def _backward_shapes(
    grad_out: Tensor, q: Tensor, k: Tensor, beta: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, k, beta))


@decode.register_fake
def _decode_shapes(q: Tensor, *args: Any) -> Tensor:
    return q.new_empty(q.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, _, beta, offsets, lengths, ctx.scale, _, keep_a = inputs
    if not keep_a:
        raise ValueError("keep_a must be True when an input requires a gradient, got False")
    ctx.save_for_backward(q, k, beta, *output[1:], offsets, lengths)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 9
    arguments: tuple[Any, ...] = grad_out, *ctx.saved_tensors, ctx.scale
    # With gradients on, a second derivative may follow, which the operator refuses.
    direct = is_plain_eager(*arguments[:2]) and not torch.is_grad_enabled()
    return *(_backward if direct else backward)(*arguments), None, None, None, None, None


forward.register_autograd(_differentiate, setup_context=_save)


class _DirectForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_differentiate)


def call_forward(*inputs: Any) -> tuple[Tensor, ...]:
    """Call `forward`, without the dispatcher where nothing needs it."""
    if not is_plain_eager(*inputs[:4]):
        return forward(*inputs)
    keep_a = inputs[-1]
    return _DirectForward.apply(*inputs) if keep_a else _forward(*inputs)
