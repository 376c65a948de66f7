"""Triton kernels and their launchers, which mirror the functions of their names in `reference`.

Once a head's tokens are sorted by bucket and position, each query sees one run of the keys, and
each key is seen by one run of the queries. The side that a loop streams is copied out in that
order, so the loop is FlashAttention's (see `_shared.flash`, which also has its tile sizes). The
side that a program owns is gathered and scattered by the program itself.
"""

from .append import append
from .backward import backward
from .decode import decode
from .forward import forward, forward_and_keys
from .lsh import lsh
from .sort import sort

__all__ = ["append", "backward", "decode", "forward", "forward_and_keys", "lsh", "sort"]
