"""The `torch.library` operators behind `ops`. They take checked, normalised arguments.

Each runs the function of its name in `kernels` or in `reference`. The kernels are imported on first
use, so that the CPU path needs no Triton.

`forward` is one branch. `mixed_forward` is all three, fused; it exists as kernels alone, and the
CPU path composes it from the other operators.
"""

from typing import Any

import torch
from torch import Tensor

from . import maths, reference
from ._shared.checks import precise_dtype
from ._shared.runtime.dispatch import running_on, runs_triton
from ._shared.runtime.operators import operator
from ._shared.scoring import Scoring
from ._shared.tangents import refuse_tangents
from .grids import Orders


@operator()
def pool(x: Tensor, block_size: int, keep: Tensor | None, order: Tensor | None) -> Tensor:
    """`reference.pool`, on the kernel alone."""
    from . import kernels

    with running_on(x):
        return kernels.pool(x, block_size, keep, order)


@operator()
def unpool(
    grad: Tensor,
    tokens: int,
    dtype: torch.dtype,
    block_size: int,
    keep: Tensor | None,
    order: Tensor | None,
) -> Tensor:
    """The backward of `pool`."""
    from . import kernels

    with running_on(grad):
        return kernels.unpool(grad, tokens, dtype, block_size, keep, order)


@operator()
def blend(x: Tensor, weight: Tensor | None, rows: Tensor | None, keep: Tensor) -> Tensor:
    """`reference.blend`, on the kernel alone. All three have one dtype."""
    from . import kernels

    with running_on(keep):
        return kernels.blend(x, weight, rows, keep)


@operator()
def unblend(
    grad: Tensor, weight: Tensor | None, rows: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward of `blend`."""
    from . import kernels

    with running_on(keep):
        return kernels.unblend(grad, weight, rows, keep)


@operator()
def topk(q: Tensor, k: Tensor, block_count: int, gqa: bool, keep: Tensor | None = None) -> Tensor:
    """See `reference.topk`."""
    with running_on(q):
        if not (runs_triton(q) and k.numel()):
            return reference.topk(q, k, block_count, gqa, keep)
        from . import kernels

        return kernels.topk(q, k, block_count, gqa, keep)


@operator()
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scale: float,
    parameters: list[float] | None = None,
    keep: Tensor | None = None,
    spacing: int = 1,
    order: Tensor | None = None,
    key_order: Tensor | None = None,
    fp8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.forward`."""
    scoring = Scoring.of(maths, scale, q.shape[2], parameters)._replace(spacing=spacing)
    arguments = q, k, v, block_indices, block_size, scoring, keep, Orders(order, key_order), fp8
    with running_on(q):
        if not (runs_triton(q) and k.numel()):
            return reference.forward(*arguments)
        from . import kernels

        return kernels.forward(*arguments)


@operator()
def backward(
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
    parameters: list[float] | None = None,
    keep: Tensor | None = None,
    spacing: int = 1,
    order: Tensor | None = None,
    key_order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.backward`."""
    scoring = Scoring.of(maths, scale, q.shape[2], parameters)._replace(spacing=spacing)
    orders = Orders(order, key_order)
    arguments = grad_out, grad_lse, q, k, v, out, lse, lists, block_size, scoring, keep, orders
    with running_on(q):
        if not (runs_triton(q) and k.numel()):
            return reference.backward(*arguments)
        from . import kernels

        return kernels.backward(*arguments)


@operator()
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
    scale: float,
    parameters: list[float] | None = None,
    keep: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then the fields of `mixture.Saved`."""
    from . import kernels

    branches = window, block_size, block_count, compress, gqa
    scoring = Scoring.of(maths, scale, q.shape[2], parameters)
    with running_on(q):
        return kernels.mixed_forward(q, k, v, weights, *branches, training, scoring, keep, order)


@operator()
def mixed_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    saved: list[Tensor],
    window: int,
    block_size: int,
    scale: float,
    parameters: list[float] | None = None,
    keep: Tensor | None = None,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k, v and the weights."""
    from . import kernels

    scoring = Scoring.of(maths, scale, q.shape[2], parameters)
    with running_on(q):
        return kernels.mixed_backward(
            grad_out, q, k, v, weights, saved, window, block_size, scoring, keep, order
        )


@pool.register_fake
def _pool_shape(x: Tensor, block_size: int, *others: Any) -> Tensor:
    blocks = (x.shape[1] + block_size - 1) // block_size
    return x.new_empty(x.shape[0], blocks, *x.shape[2:], dtype=precise_dtype(x.dtype))


@unpool.register_fake
def _unpool_shape(grad: Tensor, tokens: int, dtype: torch.dtype, *others: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], tokens, *grad.shape[2:], dtype=dtype)


@blend.register_fake
def _blend_shape(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


@unblend.register_fake
def _unblend_shapes(grad: Tensor, weight: Tensor | None, rows: Tensor, keep: Tensor) -> Any:
    shapes = grad.shape, (0,) if weight is None else grad.shape, rows.shape
    return tuple(map(grad.new_empty, shapes))


@topk.register_fake
def _topk_shape(q: Tensor, k: Tensor, block_count: int, *others: Any) -> Tensor:
    return k.new_empty(*q.shape[:2], k.shape[2], block_count, dtype=torch.int32)


@forward.register_fake
def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    lists = q.new_empty(0 if block_indices is None else block_indices.shape, dtype=torch.int32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=precise_dtype(q.dtype)), lists


@backward.register_fake
def _backward_shapes(
    grad_out: Tensor, grad_lse: Tensor | None, q: Tensor, k: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, k))


@mixed_forward.register_fake
def _mixed_forward_shapes(q: Tensor, k: Tensor, v: Tensor, weights: Tensor, *others: Any) -> Any:
    from .kernels.mixture import Saved

    _window, block_size, block_count, compress, _gqa, training, *_ = others
    return q.new_empty(q.shape), *Saved.empty(q, k, block_size, block_count, compress, training)


@mixed_backward.register_fake
def _mixed_backward_shapes(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, weights: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v, weights))


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, block_size, keep, order = inputs
    ctx.options = x.shape[1], x.dtype, block_size
    ctx.save_for_backward(keep, order)


def _differentiate_pool(ctx: Any, grad: Tensor) -> Any:
    refuse_tangents(grad=grad)
    return [unpool(grad, *ctx.options, *ctx.saved_tensors)]


def _save_unpool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *_, ctx.block_size, keep, order = inputs
    ctx.save_for_backward(keep, order)


def _differentiate_unpool(ctx: Any, grad: Tensor) -> Any:
    refuse_tangents(grad=grad)
    return [pool(grad, ctx.block_size, *ctx.saved_tensors)]


def _save_blend(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _differentiate_blend(ctx: Any, grad: Tensor) -> Any:
    refuse_tangents(grad=grad)
    weight, rows, keep = ctx.saved_tensors
    if rows is None:
        return [blend(grad, None, None, keep)]
    grad_x, grad_weight, grad_rows = unblend(grad, weight, rows, keep)
    return grad_x, None if weight is None else grad_weight, grad_rows


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, block_indices, *ctx.options, keep, ctx.spacing, order, key_order, ctx.fp8 = inputs
    out, lse, lists = output
    chosen = None if block_indices is None else lists
    ctx.save_for_backward(q, k, v, out, lse, chosen, keep, order, key_order)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, unused: None) -> Any:
    if ctx.fp8:
        raise NotImplementedError(
            "fp8=True is for inference, and has no backward: leave it out to train"
        )
    refuse_tangents(grad_out=grad_out, grad_lse=grad_lse)
    q, *saved, keep, order, key_order = ctx.saved_tensors
    grad_out = torch.zeros_like(q) if grad_out is None else grad_out
    return backward(
        grad_out, grad_lse, q, *saved, *ctx.options, keep, ctx.spacing, order, key_order
    )


def _save_mixed(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, weights, window, block_size, *_, training, scale, parameters, keep, order = inputs
    if not training:
        raise NotImplementedError("under torch.vmap this op has no backward: use its batch axis")
    _out, *saved = output
    ctx.options = window, block_size, scale, parameters
    ctx.save_for_backward(q, k, v, weights, *saved, keep, order)
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)


def _differentiate_mixed(ctx: Any, grad_out: Tensor | None, *unused: None) -> Any:
    if grad_out is None:
        return ()
    refuse_tangents(grad_out=grad_out)
    q, k, v, weights, *saved, keep, order = ctx.saved_tensors
    return mixed_backward(grad_out, q, k, v, weights, saved, *ctx.options, keep, order)


blend.register_autograd(_differentiate_blend, setup_context=_save_blend)
pool.register_autograd(_differentiate_pool, setup_context=_save_pool)
unpool.register_autograd(_differentiate_unpool, setup_context=_save_unpool)
forward.register_autograd(_differentiate, setup_context=_save)
mixed_forward.register_autograd(_differentiate_mixed, setup_context=_save_mixed)
