"""Before and after the backward's loop: the queries' statistics, and the fp32 sums of grad_q.

One program owns a few tokens of one head. A head's sums are `[padded,width]`, then those of any
tail. With `fill`, the queries that see no key get their results too. Without it they are skipped.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...._shared import flash, tile_ops
from ...._shared.runtime.sizes import ceil_div
from ...._shared.triton_tools.addressing import load_rows, row_pointers, store_rows
from ..primitives import load_range, view_of

_ROWS, _TILE = 32, tl.constexpr(tile_ops.LARGEST_TILE)


class Prepared(NamedTuple):
    """Also a kernel argument."""

    statistics: Tensor  # as `flash.store_statistics` writes them
    delta: Tensor  # [T,H]
    checksum: Tensor  # NaN if some query or upstream gradient is not finite
    sums: Tensor  # zeros for grad_q, unless the backward is split


@triton.jit
def _sums_at(
    ptr: tl.tensor, head: tl.tensor, first: tl.tensor, padded: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where some rows' sums start, and their tails'."""
    ptr += head.to(tl.int64) * padded * (TILING.width + TILING.tail_width)
    first, tails_ptr = first.to(tl.int64), ptr + padded.to(tl.int64) * TILING.width
    return ptr + first * TILING.width, tails_ptr + first * TILING.tail_width


@triton.jit(do_not_specialize=["tokens", "padded", "heads", "fill"])
def prepare_kernel(
    views: tl.tuple,  # of q, out and grad_out
    ranges_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    results: Prepared,
    tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    fill: tl.tensor,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    q, out, grad_out = views
    head, first = tl.program_id(0) % heads, tl.program_id(0) // heads * ROWS
    if fill == 0:
        tile = first // _TILE * _TILE + tl.arange(0, _TILE)
        start, end = load_range(ranges_ptr, tile, tile < tokens)
        if tl.max(end - start) <= 0:  # the loop never visits this tile
            return
    token, batch = first + tl.arange(0, ROWS), 0 * head
    real, row = token < tokens, token.to(tl.int64) * heads + head
    upstream = load_rows(row_pointers(grad_out, batch, token, head), real, TILING.values.dim)
    outputs = load_rows(row_pointers(out, batch, token, head), real, TILING.values.dim)
    queries = load_rows(row_pointers(q, batch, token, head), real, TILING.dim + TILING.tail_dim)
    # An empty row's output is zero, and its upstream gradient may be anything.
    delta = tl.sum(tl.where(outputs == 0, 0.0, upstream.to(tl.float32) * outputs), 1)
    delta -= tl.load(grad_lse_ptr + row, real, 0.0)
    poison = tile_ops.nan_if_nonfinite(upstream)
    tl.store(results.delta + row, delta, real)
    lse = tl.load(lse_ptr + row, real, 0.0) + poison + 0 * delta
    flash.store_statistics(results.statistics, head, token, padded, lse, tile_ops.finite(delta))
    poison += tile_ops.nan_if_nonfinite(queries)
    tl.store(results.checksum + 0 * token, poison, poison != 0)
    if not TILING.split:
        sums_ptr, tails_ptr = _sums_at(results.sums, head, first, padded, TILING)
        tl.store(sums_ptr + tl.arange(0, ROWS * TILING.width), 0.0)
        if TILING.tail_dim:
            tl.store(tails_ptr + tl.arange(0, ROWS * TILING.tail_width), 0.0)


@triton.jit(do_not_specialize=["tokens", "padded", "heads", "fill"])
def round_kernel(
    sums_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    fill: tl.tensor,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    head, first = tl.program_id(0) % heads, tl.program_id(0) // heads * ROWS
    token = first + tl.arange(0, ROWS)
    start, end = load_range(ranges_ptr, token, token < tokens)
    written = (start < end) | (token < tokens * fill)
    if tl.max(written.to(tl.int32)) == 0:
        return
    sums_ptr, tails_ptr = _sums_at(sums_ptr, head, first, padded, TILING)
    rows = grad_q_ptr + (token.to(tl.int64) * heads + head) * (TILING.dim + TILING.tail_dim)
    tile = tile_ops.read_sums(sums_ptr, ROWS, TILING.width)  # [ROWS, width]
    store_rows(rows, written, tile * scale, TILING.dim)
    if TILING.tail_dim:
        tail = tile_ops.read_sums(tails_ptr, ROWS, TILING.tail_width)
        store_rows(rows + TILING.dim, written, tail * scale, TILING.tail_dim)


def prepare(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    tiling: tile_ops.Tiling,
    fill: bool,
) -> Prepared:
    (tokens, heads), padded = lse.shape, tile_ops.padded_tokens(len(lse))
    sums = lse.new_empty(0 if tiling.split else heads, padded, tiling.width + tiling.tail_width)
    statistics, delta = lse.new_empty(heads, 2, padded), lse.new_empty(tokens, heads)
    results = Prepared(statistics, delta, lse.new_zeros(1), sums)
    prepare_kernel[(heads * padded // _ROWS,)](
        views=tuple(map(view_of, (q, out, grad_out))),
        ranges_ptr=key_ranges.contiguous(),
        lse_ptr=lse.contiguous(),
        grad_lse_ptr=grad_lse.contiguous(),
        results=results,
        tokens=tokens,
        padded=padded,
        heads=heads,
        fill=int(fill),
        ROWS=_ROWS,
        TILING=tiling,
        enable_fp_fusion=True,
    )
    return results


def round_queries(
    sums: Tensor,
    key_ranges: Tensor,
    grad_q: Tensor,
    scale: float,
    tiling: tile_ops.Tiling,
    fill: bool,
) -> None:
    """Write the scaled sums to `grad_q`."""
    tokens, heads, _ = grad_q.shape
    round_kernel[(heads * ceil_div(tokens, _ROWS),)](
        sums_ptr=sums,
        ranges_ptr=key_ranges.contiguous(),
        grad_q_ptr=grad_q,
        tokens=tokens,
        padded=sums.shape[1],
        heads=heads,
        scale=scale,
        fill=int(fill),
        ROWS=_ROWS,
        TILING=tiling,
        enable_fp_fusion=True,
    )
