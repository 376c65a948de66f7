"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from typing import Any

import torch
from torch import Tensor

from ._shared.dispatch import implementation, namespace_of, precise_dtype
from ._shared.operators import define, with_shortcut

_NAMESPACE = namespace_of(__name__)


def _forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    target_probe: Tensor | None,
    dim_v: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `reference.forward`. Only `out` and `lse` carry a gradient."""
    with implementation(__package__, q, q.is_cuda and indices.numel() > 0) as impl:
        return impl.forward(q, kv, indices, key_ranges, sink, dim_v, scale)


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    with_mass: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    with implementation(__package__, q, q.is_cuda and indices.numel() > 0) as impl:
        return impl.backward(
            grad_out, grad_lse, q, kv, indices, key_ranges, out, lse, scale, with_mass
        )


def _target(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    lse: Tensor,
    scale: float,
    normalize: bool,
) -> Tensor:
    """See `reference.target`."""
    with implementation(__package__, q, q.is_cuda and indices.numel() > 0) as impl:
        return impl.target(q, kv, indices, key_ranges, lse, scale, normalize)


forward, backward, target = define(_NAMESPACE, _forward, _backward, _target)


def _per_head(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=precise_dtype(q.dtype))


@forward.register_fake
def _forward_shapes(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    dim_v = args[-2]
    return q.new_empty(*q.shape[:2], dim_v), _per_head(q), _per_head(q), _per_head(q)


@backward.register_fake
def _backward_shapes(
    grad_out: Tensor, grad_lse: Tensor, q: Tensor, kv: Tensor, indices: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    with_mass = args[-1]
    mass = grad_lse.new_empty(indices.shape if with_mass else 0)
    return q.new_empty(q.shape), kv.new_empty(kv.shape), _per_head(q), mass


@target.register_fake
def _target_shapes(q: Tensor, kv: Tensor, indices: Tensor, *args: Any) -> Tensor:
    return q.new_empty(indices.shape, dtype=precise_dtype(q.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, kv, indices, key_ranges, sink, target_probe, _, ctx.scale = inputs
    ctx.with_mass = target_probe is not None
    ctx.save_for_backward(q, kv, indices, key_ranges, *output[:2], sink)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    *saved, out, lse, sink = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
    grad_q, grad_kv, delta, mass = _call_backward(
        grad_out, grad_lse, *saved, out, lse, ctx.scale, ctx.with_mass
    )
    grad_sink = None
    if sink is not None:  # it is a key whose value is zero
        grad_sink = -torch.where(lse.isfinite(), (sink - lse).exp() * delta, 0).sum(0)
    return grad_q, grad_kv, None, None, grad_sink, mass if ctx.with_mass else None, None, None


call_forward = with_shortcut(forward, _forward, _save, _differentiate)
call_target = with_shortcut(target, _target)
_call_backward = with_shortcut(backward, _backward)
