"""Triton kernels and their launchers. They mirror the functions of `reference`.

The attention kernels say which tiles meet. Their inner loops and tile sizes are in `_shared.flash`.
"""

from .blend import blend, unblend
from .branch import backward, forward
from .mixture import mixed_backward, mixed_forward
from .pool import pool, unpool
from .select import topk

__all__ = [
    "backward",
    "blend",
    "forward",
    "mixed_backward",
    "mixed_forward",
    "pool",
    "topk",
    "unblend",
    "unpool",
]
