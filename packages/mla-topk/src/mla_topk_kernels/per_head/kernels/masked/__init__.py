"""The kernels that visit contiguous tiles of keys, and mask those that a query did not choose."""

from .backward import add_backward, backward
from .forward import forward
from .target import target

__all__ = ["add_backward", "backward", "forward", "target"]
