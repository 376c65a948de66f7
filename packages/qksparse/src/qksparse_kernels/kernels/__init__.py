"""Triton kernels and their launchers. `lsh`, `sort`, `forward` and `backward` mirror `reference`.

Once a head's tokens are sorted by bucket and position, each query sees one run of the keys, and
each key is seen by one run of the queries. The side that a loop streams is copied out in that
order, so the loop is FlashAttention's (see `_shared.flash`, which also has its tile sizes). The
side that a program owns is gathered and scattered by the program itself.
"""

from .backward import backward
from .forward import forward
from .lsh import lsh
from .sort import sort

__all__ = ["backward", "forward", "lsh", "sort"]
