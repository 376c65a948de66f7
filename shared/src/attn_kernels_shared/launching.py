"""Launching a Triton kernel with little work on the host."""

from collections.abc import Hashable
from typing import Any

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


def _kind(value: Any) -> object:
    """All that Triton may compile into a kernel about an argument that is not a constexpr."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, int):
        return type(value), value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, *value.block_shape
    return type(value)


class Launcher:
    """Decorates a `triton.jit` kernel that runs on a one-dimensional grid.

    After the first launch of a variant it goes straight to the compiled kernel, skipping about
    half of Triton's time per launch. That shows where a kernel runs for under a millisecond.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._compiled: dict[Hashable, Any] = {}
        params = getattr(kernel, "params", [])  # the interpreter's kernels have none
        self._names = [param.name for param in params]
        self._is_constant = [param.is_constexpr for param in params]

    def __call__(self, programs: int, *args: Any, **kwargs: Any) -> None:
        """Launch `programs` programs. Every parameter must be given."""
        if not self._names:
            self.kernel[(programs,)](*args, **kwargs)
            return
        values = [*args, *map(kwargs.pop, self._names[len(args) :])]
        key = (
            triton.runtime.driver.active.get_current_device(),
            *kwargs.items(),
            *[v if fixed else _kind(v) for v, fixed in zip(values, self._is_constant, strict=True)],
        )
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self.kernel[(programs,)](*values, **kwargs)
        else:
            compiled[(programs, 1, 1)](*values)
