"""FlashAttention's inner loops, for kernels that decide which tiles meet.

A kernel owns a block of rows. It says in a `Walk` which tiles of the other side they see, and in a
`Place` where they stand, and calls `attend` or `differentiate`.

    step.py       from a tile of q·k to its scores and probabilities, by the package's maths
    portable.py   the loops in plain Triton: read these first
    hopper/       the same loops as Gluon schedules
    fp8.py        what the forward does differently in e4m3
    masks/        the kinds of walk
"""

from .config import backward_tiling, forward_tiling, fp8_tiling, queries_tiling
from .loops import (
    accumulate,
    attend,
    close_softmax,
    differentiate,
    differentiate_gathered,
    differentiate_queries,
    open_softmax,
)
from .masks.ranges import Walk, listed, run, span
from .operands import (
    GatheredKeys,
    Keys,
    KeySums,
    Queries,
    load_statistics,
    locate_queries,
    store_statistics,
)
from .order import ALL_KEYS
from .step import Place

__all__ = [
    "ALL_KEYS",
    "GatheredKeys",
    "KeySums",
    "Keys",
    "Place",
    "Queries",
    "Walk",
    "accumulate",
    "attend",
    "backward_tiling",
    "close_softmax",
    "differentiate",
    "differentiate_gathered",
    "differentiate_queries",
    "forward_tiling",
    "fp8_tiling",
    "listed",
    "load_statistics",
    "locate_queries",
    "open_softmax",
    "queries_tiling",
    "run",
    "span",
    "store_statistics",
]
