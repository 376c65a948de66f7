"""Defining a package's `torch.library` operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dispatch import is_plain_eager
from .recording import step
from .replay import replayed


def define(namespace: str, *bodies: Callable[..., Any], mutates: Sequence[str] = ()) -> list[Any]:
    """Make an operator of each function. `_forward` becomes `forward`.

    `mutates` names the arguments that they write to.
    """
    return [
        torch.library.custom_op(
            f"{namespace}::{body.__name__.lstrip('_')}", replayed(body), mutates_args=mutates
        )
        for body in bodies
    ]


def with_shortcut(
    operator: Any,
    body: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register an operator's gradient, if it has one, and return a faster way to call it.

    The result calls the operator's `body` itself where nothing traces or intercepts operators.
    """
    body = replayed(body)
    with_autograd = operator  # without a gradient, a backward through it raises
    if save is not None and differentiate is not None:
        operator.register_autograd(differentiate, setup_context=save)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = body(*inputs)
            save(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(body.__name__, (torch.autograd.Function,), methods)
        with_autograd = super(torch.autograd.Function, function).apply  # past functorch's share

    def call(*inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not is_plain_eager(*tensors):
            return operator(*inputs)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return step(with_autograd, *inputs)
        return body(*inputs)

    return call
