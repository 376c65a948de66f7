"""Which implementation a tensor gets."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .recording import abandon

PLAIN_TENSORS = Tensor, torch.nn.Parameter  # the types that intercept no operator


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def runs_triton(x: Tensor) -> bool:
    """Whether `x` goes to Triton kernels rather than to the reference. An empty one never does.

    Raises:
        TypeError: For a dtype that the interpreter would silently get wrong.
    """
    if x.numel() == 0:
        return False
    if not interpreting():
        return x.is_cuda
    if x.dtype not in (torch.float16, torch.float32):
        raise TypeError(f"inputs must be float16 or float32 under TRITON_INTERPRET, got {x.dtype}")
    return True


def precise_dtype(dtype: torch.dtype) -> torch.dtype:
    """What inputs of this dtype are accumulated in: fp32, or fp64 for fp64."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def namespace_of(module: str) -> str:
    """A module's operator namespace: its package, so a renamed fork loads beside the original."""
    return module.rpartition(".")[0].replace(".", "_")


def is_traced() -> bool:
    """Whether the compiler, a dispatch mode or a function transform watches operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether nothing traces or intercepts operators, so that one's body may be called directly.

    The dispatcher's trip through Python takes longer than a small kernel runs.
    """
    return not is_traced() and all(type(x) in PLAIN_TENSORS and not x.is_meta for x in tensors)


_import = cache(import_module)


@contextmanager
def _giving(module: ModuleType, setting: AbstractContextManager[Any]) -> Iterator[ModuleType]:
    with setting:
        yield module


def implementation(
    package: str, x: Tensor, use_kernels: bool
) -> AbstractContextManager[ModuleType]:
    """Give a package's `kernels` or its `reference`, set up to run on x's device.

    The kernels are imported on first use, so the CPU path needs neither Triton nor TileLang.
    """
    if not use_kernels:
        abandon()
        return _giving(_import(f"{package}.reference"), torch.autocast("cpu", enabled=False))
    kernels = _import(f"{package}.kernels")
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        abandon()
        return _giving(kernels, torch.cuda.device_of(x))
    return nullcontext(kernels)
