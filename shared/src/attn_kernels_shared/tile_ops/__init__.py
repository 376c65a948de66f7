"""Operations on tiles, for kernels that are written once and compiled in two dialects.

    Gluon    on Hopper. Triton's own schedule for FlashAttention's loops is a fifth slower forward
             and a third slower backward, and it cannot add grad_q straight from the registers.
    Triton   on other GPUs, in the interpreter, and for tiles that Hopper's products don't take.

Gluon gives every tensor a layout, so such a kernel makes its tensors with `rows`, `zeros`, `fetch`
and `arrive`, and never with `tl.arange`. Elementwise `tl` functions work in both dialects.
"""

from .launch import Kernel, describe, describe_statistics, describe_tail, take_turns
from .registers import (
    along,
    arrive,
    as_rows,
    fetch,
    fetch_parts,
    finite,
    hold,
    nan_if_nonfinite,
    rows,
    shuffled,
    store,
    zeros,
)
from .sums import add_to_sums, padded_tokens, read_sums, row_major
from .tiling import LARGEST_TILE, Tiling, largest_tile, streaming_rows

__all__ = [
    "LARGEST_TILE",
    "Kernel",
    "Tiling",
    "add_to_sums",
    "along",
    "arrive",
    "as_rows",
    "describe",
    "describe_statistics",
    "describe_tail",
    "fetch",
    "fetch_parts",
    "finite",
    "hold",
    "largest_tile",
    "nan_if_nonfinite",
    "padded_tokens",
    "read_sums",
    "row_major",
    "rows",
    "shuffled",
    "store",
    "streaming_rows",
    "take_turns",
    "zeros",
]
