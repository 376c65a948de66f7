"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from typing import Any

import torch
from torch import Tensor

from ._shared.dispatch import implementation, interpreting, namespace_of, precise_dtype, runs_triton
from ._shared.operators import define, with_shortcut

_NAMESPACE = namespace_of(__name__)


def _lsh(x: Tensor, rotations: Tensor) -> Tensor:
    """See `reference.lsh`."""
    with implementation(__package__, x, runs_triton(x)) as impl:
        return impl.lsh(x, rotations)


def _sort(
    q_labels: Tensor, k_labels: Tensor, offsets: Tensor | None, are_masks: bool
) -> tuple[Tensor, Tensor]:
    """See `reference.sort`."""
    use_kernels = q_labels.numel() > 0 and (q_labels.is_cuda or interpreting())
    with implementation(__package__, q_labels, use_kernels) as impl:
        return impl.sort(q_labels, k_labels, offsets, are_masks)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
) -> tuple[Tensor, Tensor]:
    """See `reference.forward`. Only the first result carries a gradient."""
    with implementation(__package__, q, runs_triton(q)) as impl:
        return impl.forward(q, k, v, order, counts, offsets, allow_self, scale, long_runs)


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    with implementation(__package__, q, runs_triton(q)) as impl:
        options = offsets, allow_self, scale, long_runs
        return impl.backward(grad_out, q, k, v, out, lse, order, counts, *options)


lsh, sort, forward, backward = define(_NAMESPACE, _lsh, _sort, _forward, _backward)


@lsh.register_fake
def _lsh_shape(x: Tensor, rotations: Tensor) -> Tensor:
    return x.new_empty(x.shape[:3], dtype=torch.int32)


@sort.register_fake
def _sort_shapes(q_labels: Tensor, k_labels: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads = q_labels.shape
    counts = q_labels.new_empty(batch, heads + k_labels.shape[2], dtype=torch.int32)
    return counts.new_empty(*counts.shape, tokens, dtype=torch.int64), counts


@forward.register_fake
def _forward_shapes(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, tokens, dtype=precise_dtype(q.dtype))


@backward.register_fake
def _backward_shapes(grad_out: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in args[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[6:]
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 9
    return *_call_backward(grad_out, *ctx.saved_tensors, *ctx.options), *[None] * 6


call_lsh = with_shortcut(lsh, _lsh)
call_sort = with_shortcut(sort, _sort)
call_forward = with_shortcut(forward, _forward, _save, _differentiate)
_call_backward = with_shortcut(backward, _backward)
