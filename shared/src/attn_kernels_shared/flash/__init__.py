"""FlashAttention's two inner loops, for kernels that decide which tiles meet.

A kernel owns a block of rows, says in a `Walk` which tiles of the other side they see, and calls
`attend` or `differentiate`. `walk.py` masks by ranges, `marks.py` by bits, and `score.py` has the
score. The kernel is written once and compiled in two dialects:

    Gluon    on Hopper. Triton's own schedule for these loops is a fifth slower forward and a
             third slower backward, and it cannot add grad_q straight from the registers.
    Triton   on other GPUs, in the interpreter, and for tiles that Hopper's products don't take.

Gluon gives every tensor a layout, so such a kernel makes its tensors with `rows`, `zeros`,
`fetch` and `arrive`, and never with `tl.arange`. Elementwise `tl` functions work in both dialects.
"""

from .backward import differentiate
from .config import (
    LARGEST_TILE,
    Tiling,
    backward_tiling,
    forward_tiling,
    largest_tile,
    streaming_rows,
)
from .forward import attend
from .launch import Kernel, describe, describe_statistics, describe_tail
from .marks import Marked, store_marks
from .queries import locate_queries, store_statistics
from .registers import arrive, fetch, fetch_parts, finite, nan_where_spoilt, rows, store, zeros
from .sums import add_to_sums, in_order, padded_tokens, read_row, read_sums
from .walk import Walk, listed, span, take_turns

__all__ = [
    "LARGEST_TILE",
    "Kernel",
    "Marked",
    "Tiling",
    "Walk",
    "add_to_sums",
    "arrive",
    "attend",
    "backward_tiling",
    "describe",
    "describe_statistics",
    "describe_tail",
    "differentiate",
    "fetch",
    "fetch_parts",
    "finite",
    "forward_tiling",
    "in_order",
    "largest_tile",
    "listed",
    "locate_queries",
    "nan_where_spoilt",
    "padded_tokens",
    "read_row",
    "read_sums",
    "rows",
    "span",
    "store",
    "store_marks",
    "store_statistics",
    "streaming_rows",
    "take_turns",
    "zeros",
]
