"""Skipping the host's work for arguments whose layout keeps coming back.

Checking arguments and working out launches takes longer than a small kernel runs, and comes to the
same for the same layout: shapes, strides, dtypes, devices, alignment and scalars. So a function's
allocations and launches are recorded, and later calls make only those. Each call still gets memory
of its own, on the current stream.
"""

import os
from collections.abc import Callable, Hashable, Iterable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .dispatch import PLAIN_TENSORS, interpreting, is_traced
from .recording import SCALARS, Recording, settings, thread

Function = TypeVar("Function", bound=Callable[..., Any])

PATIENCE = 8  # the calls before a layout is recorded, which costs about as much as they do
CAPACITY = 1024  # the layouts that are remembered
ENABLED = os.environ.get("ATTN_KERNELS_REPLAY") != "0"

# For each layout: its count of calls so far, then its replay, or None if there can be none.
known: dict[Hashable, int | Callable[..., Any] | None] = {}


def forget() -> None:
    """Drop all recordings. Call it after changing a table of tile sizes at run time."""
    known.clear()


def _describe(values: Iterable[Any], layout: list[object], tensors: list[Tensor]) -> bool:
    """Append the values' layout and their tensors. Return whether a layout can describe them."""
    for x in values:
        kind = type(x)
        if kind in PLAIN_TENSORS:
            layout += x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.data_ptr() % 16
            tensors.append(x)
        elif kind in SCALARS:
            layout += kind, x
        elif kind in (tuple, list, slice):
            parts = (x.start, x.stop, x.step) if kind is slice else x
            layout += kind, len(parts)
            if not _describe(parts, layout, tensors):
                return False
        else:
            return False
    return True


def _layout_of(values: Iterable[Any], tensors: list[Tensor]) -> list[object] | None:
    """The layout of a call's arguments, or None if this call is not to be replayed."""
    # Under deterministic algorithms, every call has to raise or warn anew.
    if not ENABLED or thread.recording is not None or torch.are_deterministic_algorithms_enabled():
        return None
    layout: list[object] = [*settings()]
    try:
        if not (_describe(values, layout, tensors) and tensors):
            return None
    except RuntimeError:  # a tensor without strides or storage, such as a sparse one
        return None
    if tensors[0].is_cuda:
        layout.append(torch.cuda.current_device())
    elif not interpreting():
        return None
    identities = list(map(id, tensors))
    layout += map(identities.index, identities)  # which arguments are the same tensor
    return layout


def replayed(function: Function) -> Function:
    """Replay a function that does nothing but check, call PyTorch and launch kernels.

    Launches must go through `Launcher`, `tilelang_tools.build` or `recording.step`.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        if is_traced() or (layout := _layout_of((*args, *kwargs.values()), tensors)) is None:
            return function(*args, **kwargs)
        key = function, *kwargs, *layout
        state = known.get(key, 0)
        if callable(state):
            return state(*tensors)
        if state is None:
            return function(*args, **kwargs)
        if len(known) >= CAPACITY:
            forget()
        if state < PATIENCE:
            known[key] = state + 1
            return function(*args, **kwargs)
        result, known[key] = Recording(tensors).run(partial(function, *args, **kwargs))
        return result

    return cast(Function, call)
