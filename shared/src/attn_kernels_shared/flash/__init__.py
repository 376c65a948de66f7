"""FlashAttention's inner loops, for kernels that decide which tiles meet.

A kernel owns a block of rows, says in a `Walk` which tiles of the other side they see, and calls
`attend` or `differentiate`. `walk.py` masks by ranges, `marks.py` by bits, `holes.py` by token, and
`score.py` has the score. The kernel is written once and compiled in two dialects:

    Gluon    on Hopper. Triton's own schedule for these loops is a fifth slower forward and a
             third slower backward, and it cannot add grad_q straight from the registers.
    Triton   on other GPUs, in the interpreter, and for tiles that Hopper's products don't take.

Gluon gives every tensor a layout, so such a kernel makes its tensors with `rows`, `zeros`,
`fetch` and `arrive`, and never with `tl.arange`. Elementwise `tl` functions work in both dialects.
"""

from .backward import differentiate
from .backward_keys import differentiate_keys
from .backward_queries import differentiate_queries
from .config import (
    LARGEST_TILE,
    Tiling,
    backward_tiling,
    forward_tiling,
    largest_tile,
    queries_tiling,
    streaming_rows,
)
from .forward import accumulate, attend, close_softmax, open_softmax
from .holes import has_holes, holed, holes_of
from .keys import Keys
from .launch import Kernel, describe, describe_statistics, describe_tail
from .marks import Marked, store_marks
from .queries import Queries, load_statistics, locate_queries, store_statistics
from .registers import (
    along,
    arrive,
    fetch,
    fetch_parts,
    finite,
    hold,
    nan_where_spoilt,
    rows,
    store,
    zeros,
)
from .sums import add_to_sums, in_order, padded_tokens, read_row, read_sums
from .walk import Walk, listed, run, span, take_turns

__all__ = [
    "LARGEST_TILE",
    "Kernel",
    "Keys",
    "Marked",
    "Queries",
    "Tiling",
    "Walk",
    "accumulate",
    "add_to_sums",
    "along",
    "arrive",
    "attend",
    "backward_tiling",
    "close_softmax",
    "describe",
    "describe_statistics",
    "describe_tail",
    "differentiate",
    "differentiate_keys",
    "differentiate_queries",
    "fetch",
    "fetch_parts",
    "finite",
    "forward_tiling",
    "has_holes",
    "hold",
    "holed",
    "holes_of",
    "in_order",
    "largest_tile",
    "listed",
    "load_statistics",
    "locate_queries",
    "nan_where_spoilt",
    "open_softmax",
    "padded_tokens",
    "queries_tiling",
    "read_row",
    "read_sums",
    "rows",
    "run",
    "span",
    "store",
    "store_marks",
    "store_statistics",
    "streaming_rows",
    "take_turns",
    "zeros",
]
