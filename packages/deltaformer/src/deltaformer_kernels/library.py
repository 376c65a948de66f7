"""The `torch.library` operators behind `ops`. They take checked, normalised arguments."""

from typing import Any

from torch import Tensor

from ._shared.checks import check_values
from ._shared.dispatch import implementation, namespace_of, precise_dtype, runs_triton
from ._shared.operators import define, with_shortcut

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
    with implementation(__package__, q, runs_triton(q)) as impl:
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
    with implementation(__package__, q, runs_triton(q)) as impl:
        return impl.backward(grad_out, q, k, beta, u, a, lse, gate_logit, offsets, lengths, scale)


forward, backward = define(_NAMESPACE, _forward, _backward)


def _decode(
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
    with implementation(__package__, q, runs_triton(q)) as impl:
        return impl.decode(q, k, v, beta, counts, k_cache, u_cache, lengths, scale)


(decode,) = define(_NAMESPACE, _decode, mutates=("k_cache", "u_cache", "lengths"))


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
    return *_call_backward(grad_out, *ctx.saved_tensors, ctx.scale), None, None, None, None, None


call_forward = with_shortcut(forward, _forward, _save, _differentiate)
call_decode = with_shortcut(decode, _decode)
_call_backward = with_shortcut(backward, _backward)
