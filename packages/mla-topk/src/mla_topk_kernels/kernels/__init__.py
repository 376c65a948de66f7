"""TileLang kernels and their launchers, which mirror the functions of `reference`."""

from .backward import backward
from .forward import forward
from .target import target

__all__ = ["backward", "forward", "target"]
