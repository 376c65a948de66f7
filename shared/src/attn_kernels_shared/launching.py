"""Launching a Triton kernel with little work on the host."""

from collections.abc import Callable, Hashable
from dataclasses import fields
from functools import cache
from typing import Any

import triton
from torch import Tensor

from .program import Address, Later
from .recording import thread, unrecorded

_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default


@cache
def _architecture_of(device: object) -> int:
    return int(triton.runtime.driver.active.get_current_target().arch)


def architecture() -> int:
    """The compute capability being compiled for, such as 90. It is 0 in the interpreter."""
    if triton.knobs.runtime.interpret:
        return 0
    return _architecture_of(triton.runtime.driver.active.get_current_device())


def _kinds(values: list[Any], places: list[int]) -> list[object]:
    """All that Triton may compile into a kernel about some arguments that are not constexprs.

    Tensors among them are replaced by their addresses, which spares the driver a look-up each.
    """
    kinds: list[object] = []
    for place in places:
        value = values[place]
        if issubclass(type(value), Tensor):  # `isinstance` is slow for what is no tensor
            values[place] = address = value.data_ptr()
            kinds.append((value.dtype, address % 16 == 0))
        elif isinstance(value, tuple):  # a `View`, whose strides are all multiples of 16
            x, batch, token, head = value
            kinds.append((x.dtype, batch < 2**31, token < 2**31, head < 2**31))
        elif isinstance(value, int):
            kinds.append((type(value), value == 1, value % 16 == 0, -(2**31) <= value < 2**31))
        elif hasattr(value, "block_shape"):  # a descriptor, of Triton or of Gluon
            kinds.append((value.base.dtype, *value.block_shape))
        else:
            kinds.append(type(value))
    return kinds


class _Pointer(int):
    """All that a launch asks of a descriptor's tensor."""

    data_ptr = int.__int__


def _again(value: Any, as_address: bool = False) -> object:
    """Say how a replay makes this argument from its own tensors."""
    if isinstance(value, Tensor):
        return Address(value) if as_address else value
    if isinstance(value, tuple):  # a `View`
        items = tuple(_again(item, as_address) for item in value)
        return items if as_address else Later(type(value), items)
    if hasattr(value, "block_shape"):
        base, *rest = (getattr(value, field.name) for field in fields(value))
        return Later(type(value), [Later(_Pointer, [Address(base)]) if as_address else base, *rest])
    return value


def _runner(compiled: Any, device: int) -> Callable[..., None]:
    """A function that launches a compiled kernel on the current stream."""
    launch, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    stream_of, knobs = triton.runtime.driver.active.get_current_stream, triton.knobs.runtime

    def run(programs: int, *values: Any) -> None:
        if getattr(hook := knobs.launch_enter_hook, "calls", hook):  # a profiler
            compiled[(programs, 1, 1)](*values)
        else:
            launch(programs, 1, 1, stream_of(device), function, metadata, None, None, None, *values)

    return run


class Launcher:
    """Decorates a `triton.jit` kernel that runs on a one-dimensional grid.

    After the first launch of a variant it goes straight to the compiled kernel, skipping about
    half of Triton's time per launch. That shows where a kernel runs for under a millisecond.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._runners: dict[Hashable, Callable[..., None]] = {}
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
            unrecorded(self.kernel[(programs,)], *args, **kwargs)
            if recording := thread.recording:
                named = {name: _again(value) for name, value in kwargs.items()}
                recording.add(self.kernel[(programs,)], [*map(_again, args)], named)
            return
        values = [*args, *map(kwargs.pop, self._names[len(args) :])]
        run = unrecorded(self._launch, programs, values, kwargs)
        if recording := thread.recording:
            recording.add(run, [programs, *(_again(value, as_address=True) for value in values)])

    def _launch(
        self, programs: int, values: list[Any], options: dict[str, Any]
    ) -> Callable[..., None] | None:
        """Return the runner of the variant that was launched."""
        device = triton.runtime.driver.active.get_current_device()
        raw, constants = values.copy(), map(values.__getitem__, self._constants)
        key = device, *options.items(), *constants, *_kinds(raw, self._specialised)
        if run := self._runners.get(key):
            run(programs, *raw)
        elif compiled := self.kernel[(programs,)](*values, **options, **_OPTIONS):
            run = self._runners[key] = _runner(compiled, device)
        return run  # None under `compiling.compile_only`
