"""Triton kernels and their launchers, which mirror the functions of `reference`.

mask                 turns the indices into the tiles to visit, and a bit for each pair
forward, backward    FlashAttention's loops under that mask
target               the same tiles' probabilities, summed over heads
gather               all three, for queries that choose very few of their keys
"""

from .backward import backward
from .forward import forward
from .target import target

__all__ = ["backward", "forward", "target"]
