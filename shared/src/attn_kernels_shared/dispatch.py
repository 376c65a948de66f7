"""Which implementation a tensor gets."""

import os

import torch
from torch import Tensor


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def runs_triton(x: Tensor) -> bool:
    """Whether `x` goes to Triton kernels rather than to the reference.

    Raises:
        TypeError: For a dtype that the interpreter would silently get wrong.
    """
    if not interpreting():
        return x.is_cuda
    if x.dtype not in (torch.float16, torch.float32):
        raise TypeError(f"inputs must be float16 or float32 under TRITON_INTERPRET, got {x.dtype}")
    return True
