"""Launching a Triton kernel with little work on the host."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import triton
from torch import Tensor

_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default


@cache
def _architecture_of(device: object) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


def architecture() -> int:
    """The compute capability being compiled for, such as 90. It is 0 in the interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    return _architecture_of(triton.runtime.driver.active.get_current_device())


def _kind(value: Any) -> object:
    """All that Triton may compile into a kernel about an argument that is not a constexpr."""
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, int):
        return type(value), value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    if isinstance(value, tuple):  # a `View`, whose strides are all multiples of 16
        x, batch, token, head = value
        return x.dtype, batch < 2**31, token < 2**31, head < 2**31
    if hasattr(value, "block_shape"):  # a descriptor, of Triton or of Gluon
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
        self._constants = [i for i, param in enumerate(params) if param.is_constexpr]
        # The parameters that are not specialised are sizes, and fit 32 bits.
        self._specialised = [
            i
            for i, param in enumerate(params)
            if not (param.is_constexpr or param.do_not_specialize)
        ]

    def __call__(self, programs: int, *args: Any, **kwargs: Any) -> None:
        """Launch `programs` programs. Every parameter must be given."""
        if not self._names:
            self.kernel[(programs,)](*args, **kwargs)
            return
        values = [*args, *map(kwargs.pop, self._names[len(args) :])]
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        key = (
            device,
            *kwargs.items(),
            *[values[i] for i in self._constants],
            *[_kind(values[i]) for i in self._specialised],
        )
        if (compiled := self._compiled.get(key)) is None:
            self._compiled[key] = self.kernel[(programs,)](*values, **kwargs, **_OPTIONS)
        elif getattr(hook := triton.knobs.runtime.launch_enter_hook, "calls", hook):  # a profiler
            compiled[(programs, 1, 1)](*values)
        else:
            where = driver.get_current_stream(device), compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, *where, None, None, None, *values)
