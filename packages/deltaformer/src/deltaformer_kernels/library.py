"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._shared.checks import check_values
from ._shared.dispatch import runs_triton


@contextmanager
def _implementation(q: Tensor) -> Iterator[ModuleType]:
    """Give the kernels or the reference, set up to run on q's device."""
    if q.numel() and runs_triton(q):
        from . import kernels  # imports Triton, which the CPU path does not need

        with torch.cuda.device_of(q):
            yield kernels
    else:
        with torch.autocast("cpu", enabled=False):
            yield reference


# The namespace follows the package's name, so a renamed fork loads beside the original.
_NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")


@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=())
def forward(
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
    with _implementation(q) as impl:
        return impl.forward(q, k, v, beta, offsets, lengths, scale, gated, keep_a)


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=())
def backward(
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
    with _implementation(q) as impl:
        return impl.backward(grad_out, q, k, beta, u, a, lse, gate_logit, offsets, lengths, scale)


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
    with _implementation(q) as impl:
        return impl.decode(q, k, v, beta, counts, k_cache, u_cache, lengths, scale)


@forward.register_fake
def _forward_shapes(q: Tensor, *args: Any) -> tuple[Tensor, ...]:
    keep_a = args[-1]
    batch, tokens, heads, _ = q.shape
    precise = torch.promote_types(q.dtype, torch.float32)
    stats = (q.new_empty(batch, heads, tokens, dtype=precise) for _ in range(2))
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
    grads = (None,) * 4 if grad_out is None else backward(grad_out, *ctx.saved_tensors, ctx.scale)
    return *grads, None, None, None, None, None


forward.register_autograd(_differentiate, setup_context=_save)
