"""x + weight·rows in the kept tokens, and zero in the others, where a block's tokens share a row.

One program owns a few tokens of one head, or in the backward a block, since a row's gradient sums
over that. PyTorch's own broadcasting takes three times as long.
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
    tile_width,
    view,
)
from . import config


@triton.jit(do_not_specialize=["tokens", "heads", "block_size"])
def blend_kernel(
    x: View,
    weight: View,  # this and the next may be None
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
    total += load_rows(row_pointers(x, batch, token, head), kept, DIM)
    store_rows(row_pointers(out, batch, token, head), token < tokens, total, DIM)


@triton.jit(do_not_specialize=["tokens", "heads"])
def unblend_kernel(
    grad: View,
    weight: View,  # may be None
    rows_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    results: tl.tuple,  # pointers
    tokens: tl.tensor,
    heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    grad_x_ptr, grad_weight_ptr, grad_rows_ptr = results
    program, blocks = tl.program_id(0), tokens // BLOCK_SIZE
    batch, head = program // heads // blocks, program % heads
    channels = tl.arange(0, tile_width(DIM))
    own, total = (
        program.to(tl.int64) * DIM + channels,
        tl.zeros([ROWS, tile_width(DIM)], tl.float32),
    )
    row = tl.load(rows_ptr + own, channels < DIM, 0.0)
    for offset in range(0, BLOCK_SIZE, ROWS):
        token = program // heads % blocks * BLOCK_SIZE + offset + tl.arange(0, ROWS)
        number = batch.to(tl.int64) * tokens + token
        kept, place = tl.load(keep_ptr + number) != 0, (number * heads + head) * DIM
        tile = load_rows(row_pointers(grad, batch, token, head), kept, DIM).to(tl.float32)
        if weight is None:
            total += tile
        else:
            total += tile * load_rows(row_pointers(weight, batch, token, head), kept, DIM)
            grad_weight = tl.where(kept[:, None], tile * row, 0.0)
            store_rows(grad_weight_ptr + place, token < tokens, grad_weight, DIM)
        store_rows(grad_x_ptr + place, token < tokens, tile, DIM)
    tl.store(grad_rows_ptr + own, tl.sum(total, 0), channels < DIM)


def blend(x: Tensor, weight: Tensor | None, rows: Tensor | None, keep: Tensor) -> Tensor:
    """Launch it. See `reference.blend`."""
    batch, tokens, heads, dim = x.shape
    out, size = x.new_empty(x.shape), config.streaming_rows(dim)
    blend_kernel[(batch * ceil_div(tokens, size) * heads,)](
        *(None if y is None else view(addressable(y)) for y in (x, weight, rows)),
        keep_ptr=keep.contiguous(),
        out=view(out),
        tokens=tokens,
        heads=heads,
        block_size=1 if rows is None else tokens // rows.shape[1],
        ROWS=size,
        DIM=dim,
        enable_fp_fusion=True,
    )
    return out


def unblend(
    grad: Tensor, weight: Tensor | None, rows: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `blend`'s x, weight and rows. A missing weight's has no elements."""
    (batch, blocks, heads, dim), tokens = rows.shape, grad.shape[1]
    shapes = grad.shape, (0,) if weight is None else grad.shape, rows.shape
    grad_x, grad_weight, grad_rows = results = tuple(map(grad.new_empty, shapes))
    unblend_kernel[(batch * blocks * heads,)](
        grad=view(addressable(grad)),
        weight=None if weight is None else view(addressable(weight)),
        rows_ptr=rows.contiguous(),
        keep_ptr=keep.contiguous(),
        results=results,
        tokens=tokens,
        heads=heads,
        BLOCK_SIZE=tokens // blocks,
        ROWS=config.streaming_rows(dim, tokens // blocks),
        DIM=dim,
        enable_fp_fusion=True,
    )
    return grad_x, grad_weight, grad_rows
