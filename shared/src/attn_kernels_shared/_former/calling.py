"""`dispatch`, `launching`, `operators`, `recording` and `replay` as in 0.5, as plain calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..checks import precise_dtype  # noqa: F401
from ..runtime.card import architecture  # noqa: F401
from ..runtime.dispatch import *  # noqa: F403
from ..runtime.dispatch import running_on

Function = Callable[..., Any]


@contextmanager
def implementation(package: str, x: Tensor, use_kernels: bool) -> Iterator[ModuleType]:
    with running_on(x):
        yield import_module(f"{package}.{'kernels' if use_kernels else 'reference'}")


class Launcher:
    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __call__(self, programs: int, *args: Any, **kwargs: Any) -> None:
        self.kernel[(programs,)](*args, **kwargs, enable_fp_fusion=True)


def define(namespace: str, *bodies: Function, mutates: Sequence[str] = ()) -> list[Any]:
    named = {f"{namespace}::{body.__name__.lstrip('_')}": body for body in bodies}
    return [torch.library.custom_op(*item, mutates_args=mutates) for item in named.items()]


def with_shortcut(
    operator: Any,
    body: Function,
    save: Function | None = None,
    differentiate: Function | None = None,
) -> Any:
    if save is not None and differentiate is not None:
        operator.register_autograd(differentiate, setup_context=save)
    return operator


def step(function: Function, *args: Any) -> Any:
    return function(*args)


def replayed(function: Function) -> Function:
    return function


def forget() -> None:
    """Nothing is recorded, so there is nothing to drop."""
