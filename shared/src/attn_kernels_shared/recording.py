"""Writing down the PyTorch calls and launches that a function makes, as a function of its tensors.

Only calls that are known never to read a tensor's values on the host are written down. At any
other the recording is abandoned, and the function goes on as if nothing had been watching.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .program import Program

SCALARS = frozenset({type(None), bool, int, float, str})

# PyTorch's functions, by name. What the first return follows from the layout of the arguments.
_QUESTIONS = frozenset(
    {"shape", "ndim", "dim", "numel", "__len__", "sym_min", "stride", "is_contiguous", "dtype"}
    | {"itemsize", "element_size", "device", "get_device", "is_cuda", "is_meta", "requires_grad"}
    | {"_set_grad_enabled"}  # the next step notices if this changed anything
)
_ALLOCATIONS = frozenset({"empty", "empty_like", "new_empty", "new_empty_strided"})
_CONVERSIONS = frozenset({"contiguous", "to", "float", "int"})  # which often do nothing
_SIZED = frozenset(  # by their arguments
    {"arange", "empty", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
    | {"expand", "pad", "reshape", "split_with_sizes", "unflatten", "view"}
)
_VIEWS = frozenset(  # unless they copy
    {"__getitem__", "detach", "expand", "flatten", "permute", "reshape", "split_with_sizes"}
    | {"transpose", "unbind", "unflatten", "view"}
)
_STEPS = (_ALLOCATIONS | _CONVERSIONS | _SIZED | _VIEWS).union(
    ["full_like", "ones_like", "zeros_like", "zero_", "cat", "clone", "scatter_", "stack"],
    ["add", "add_", "sub", "__rsub__", "mul", "div", "neg", "sum", "cumsum", "clamp"],
    ["clamp_min", "linalg_vector_norm", "__eq__", "eq", "ne", "le", "lt", "all", "_assert_async"],
    ["bucketize", "where"],
)

# How compiled graphs allocate on the current GPU. It skips the dispatcher, but is private.
_allocate = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class _Thread(threading.local):
    recording: "Recording | None" = None


thread = _Thread()


def settings() -> tuple[object, ...]:
    """What, besides its arguments, decides which calls a function makes."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )


@contextmanager
def _switched_to(recording: "Recording | None") -> Iterator[None]:
    outer, thread.recording = thread.recording, recording
    try:
        yield
    finally:
        thread.recording = outer


def _is_plain(value: Any) -> bool:
    """Whether a result is only tensors and scalars, in tuples and lists."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor) or type(value) in SCALARS


def _is_on_current_gpu(x: Tensor) -> bool:
    return x.is_cuda and x.get_device() == torch.cuda.current_device()


def _holds_tensor(value: object) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list)):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def _reads_values(name: str, args: Sequence[Any]) -> bool:
    """Whether the size of a call's result comes from a mask, or from a number held in a tensor."""
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(
            i.dtype in (torch.bool, torch.uint8) if isinstance(i, Tensor) else _holds_tensor(i)
            for i in indices
        )
    if name in _SIZED:
        return _holds_tensor(args if name in ("arange", "empty") else args[1:])
    return name == "where" and len(args) == 1


class Recording(TorchFunctionMode):
    """Watches one call, and writes what it does into a `Program`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.abandoned = False
        self._settings = settings()
        self._program = Program(inputs)

    def run(self, call: Callable[[], Any]) -> tuple[Any, Callable[..., Any] | None]:
        """Return `call()`, and a function that does the same for other inputs, if there is one."""
        with _switched_to(self), self:
            self.abandoned = not torch._C._is_torch_function_mode_enabled()
            result = call()
        if self.abandoned or not _is_plain(result):
            return result, None
        return result, self._program.returning(result)

    def add(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        result: object = None,
        has_effect: bool = True,
    ) -> None:
        """Write down a call that has been made."""
        self.abandoned |= settings() != self._settings
        self._program.add(function, args, kwargs or {}, result, has_effect)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if thread.recording is not self:
            return result
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _QUESTIONS or (name in _CONVERSIONS and result is args[0]):
            return result
        if name not in _STEPS or _reads_values(name, (*args, *kwargs.values())):
            self.abandoned = True
        elif name in _ALLOCATIONS and _allocate and _is_on_current_gpu(result):
            layout = tuple(result.shape), result.stride(), result.dtype
            self.add(_allocate, layout, result=result, has_effect=False)
        else:
            self.add(func, args, kwargs, result, has_effect=name not in _ALLOCATIONS | _VIEWS)
            if name in _VIEWS and args:
                for x in [result] if isinstance(result, Tensor) else result:
                    if x.untyped_storage() is args[0].untyped_storage():
                        self._program.note_view(x, of=args[0])
        return result


def unrecorded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` out of the sight of any recording."""
    if thread.recording is None:
        return function(*args, **kwargs)
    with _switched_to(None):
        return function(*args, **kwargs)


def step(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, which returns tensors or nothing. A recording takes it as one call."""
    if torch.compiler.is_compiling() or (recording := thread.recording) is None:
        return function(*args)
    result = unrecorded(function, *args)
    recording.add(function, args, result=result)
    return result


def abandon() -> None:
    """Say that what follows depends on more than the layout of the arguments."""
    if not torch.compiler.is_compiling() and thread.recording is not None:
        thread.recording.abandoned = True


def misalignment(x: Tensor) -> int:
    """The bytes by which `x` starts after a multiple of 16, which is part of its layout."""
    address: int = unrecorded(Tensor.data_ptr, x)
    return address % 16
