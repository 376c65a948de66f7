"""x + weight·rows in the kept tokens, and zero in the others, where a block's tokens share a row.

One program owns a few tokens of one head. PyTorch's own broadcasting takes three times as long.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import (
    View,
    addressable,
    load_rows,
    row_pointers,
    store_rows,
    view,
)
from . import config


@triton.jit(do_not_specialize=["tokens", "heads", "block_size"])
def blend_kernel(
    x: View,  # this and the next two may be None
    weight: View,
    rows: View,
    keep_ptr: tl.tensor,
    out: View,
    tokens: tl.tensor,
    heads: tl.tensor,
    block_size: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(tokens, ROWS)
    head, batch = program % heads, program // heads // tiles
    token = program // heads % tiles * ROWS + tl.arange(0, ROWS)
    kept = tl.load(keep_ptr + batch.to(tl.int64) * tokens + token, token < tokens, 0) != 0
    total = 0.0
    if rows is not None:
        total = load_rows(row_pointers(rows, batch, token // block_size, head), kept, DIM)
        total = total.to(tl.float32)
    if weight is not None:
        total *= load_rows(row_pointers(weight, batch, token, head), kept, DIM)
    if x is not None:
        total += load_rows(row_pointers(x, batch, token, head), kept, DIM)
    store_rows(row_pointers(out, batch, token, head), token < tokens, total, DIM)


def blend(x: Tensor | None, weight: Tensor | None, rows: Tensor | None, keep: Tensor) -> Tensor:
    """Launch it. See `reference.blend`."""
    like = x if rows is None else rows
    assert like is not None
    (batch, tokens), (_, blocks, heads, dim) = keep.shape, like.shape
    out, size = like.new_empty(batch, tokens, heads, dim), config.streaming_rows(dim)
    blend_kernel[(batch * ceil_div(tokens, size) * heads,)](
        *(None if y is None else view(addressable(y)) for y in (x, weight, rows)),
        keep_ptr=keep.contiguous(),
        out=view(out),
        tokens=tokens,
        heads=heads,
        block_size=tokens // blocks,
        ROWS=size,
        DIM=dim,
        enable_fp_fusion=True,
    )
    return out
