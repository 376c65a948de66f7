"""Triton kernels and their launchers. `forward`, `backward` and `decode` mirror `reference`."""

from .backward import backward
from .decode import decode
from .forward import forward

__all__ = ["backward", "decode", "forward"]
