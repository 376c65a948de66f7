"""What the backward needs for each query of one branch: lse in base 2, and delta.

delta is grad_out·out, less the gradient of lse. One program owns a few tokens of one head.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.addressing import View, load_rows, row_pointers, view
from .._shared.launching import Launcher
from .._shared.sizes import ceil_div
from . import config


@Launcher
@triton.jit(do_not_specialize=["tokens", "padded", "heads"])
def statistics_kernel(
    grad_out: View,
    grad_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(tokens, ROWS)
    batch, head = program // heads // tiles, program % heads
    token = program // heads % tiles * ROWS + tl.arange(0, ROWS)
    valid, row = token < tokens, (batch.to(tl.int64) * tokens + token) * heads + head
    grad = load_rows(row_pointers(grad_out, batch, token, head), valid, DIM).to(tl.float32)
    delta = tl.sum(grad * load_rows(out_ptr + row * DIM, valid, DIM), 1)
    if grad_lse_ptr is not None:
        delta -= tl.load(grad_lse_ptr + row, valid)
    lse = tl.load(lse_ptr + row, valid)
    flash.store_statistics(statistics_ptr, batch * heads + head, token, padded, lse, delta)


def statistics(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    block_size: int | None = None,
) -> Tensor:
    """Return `[B,H,2,padded]`, from an addressable `grad_out`. Windows have no `block_size`."""
    batch, tokens, heads, dim = out.shape
    result = lse.new_empty(batch, heads, 2, flash.padded_tokens(tokens, block_size))
    rows = config.streaming_rows(dim)
    statistics_kernel(
        batch * heads * ceil_div(tokens, rows),
        grad_out=view(grad_out),
        grad_lse_ptr=None if grad_lse is None else grad_lse.contiguous(),
        out_ptr=out.contiguous(),
        lse_ptr=lse.contiguous(),
        statistics_ptr=result,
        tokens=tokens,
        padded=result.shape[-1],
        heads=heads,
        ROWS=rows,
        DIM=dim,
    )
    return result
