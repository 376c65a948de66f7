"""What goes before the backward's main kernel.

A program clears the sums of a few tokens of one head. For a query head it also writes their
statistics: lse in base 2, and delta, which is grad_out·out less the gradient of lse.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.runtime.sizes import ceil_div, padded_dim
from .._shared.triton_tools.addressing import View, load_rows, row_pointers, tile_width, view
from . import config
from .tiles import own_tokens, skips_sums


class Softmax(NamedTuple):
    """What a branch's statistics are made from."""

    grad_out: Tensor  # addressable
    grad_lse: Tensor | None  # laid out as lse is
    out: Tensor  # addressable
    lse: Tensor  # contiguous, or some heads of one that is


class Prepared(NamedTuple):
    statistics: Tensor  # [B,H,2,padded]
    sums: Tensor  # [B,H+2·Hkv,padded,width]; past a head's last token they hold anything


@triton.jit(
    do_not_specialize=[
        "tokens",
        "key_tokens",
        "padded",
        "heads",
        "kv_heads",
        "batch_stride",
        "token_stride",
        "inverse_length",
        "block_size",
    ],
    do_not_specialize_on_alignment=["grad_lse_ptr", "lse_ptr"],
)
def prepare_kernel(
    grad_out: View,
    grad_lse_ptr: tl.tensor,
    out: View,
    lse_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    inverse_length: tl.tensor,
    block_size: tl.tensor,
    tokens: tl.tensor,
    key_tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    batch_stride: tl.tensor,  # of lse
    token_stride: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    all_heads = heads + 2 * kv_heads
    batch, head, first, length = own_tokens(tokens, key_tokens, heads, all_heads, ROWS)
    if first >= length:
        return
    if skips_sums(tables_ptr, inverse_length, block_size, batch, head, first, heads, kv_heads):
        return
    sums_ptr += ((batch * all_heads + head) * padded + first) * tile_width(DIM)
    tl.store(sums_ptr + tl.arange(0, ROWS * tile_width(DIM)), 0.0)
    if grad_out is not None:  # noqa: SIM102 (the outer condition is decided when compiling)
        if head < heads:
            token = first + tl.arange(0, ROWS)
            valid = token < tokens
            row = batch * batch_stride + token.to(tl.int64) * token_stride + head
            grad = load_rows(row_pointers(grad_out, batch, token, head), valid, DIM).to(tl.float32)
            outputs = load_rows(row_pointers(out, batch, token, head), valid, DIM)
            delta = tl.sum(grad * outputs, 1)  # [tokens]
            if grad_lse_ptr is not None:
                delta -= tl.load(grad_lse_ptr + row, valid)
            lse = tl.load(lse_ptr + row, valid)
            flash.store_statistics(statistics_ptr, batch * heads + head, token, padded, lse, delta)


def prepare(
    source: Softmax | Tensor, q: Tensor, k: Tensor, block_size: int | None, tables: Tensor | None
) -> Prepared:
    """Launch it. `source` may be the finished statistics. Windows alone have no `block_size`.

    Given an inverse's `tables`, it leaves out the keys whose lists are whole.
    """
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    longer = max(tokens, k.shape[1])
    padded, rows = (
        tile_ops.padded_tokens(longer, block_size),
        config.streaming_rows(dim, block_size),
    )
    sums = q.new_empty(batch, heads + 2 * kv_heads, padded, padded_dim(dim), dtype=torch.float32)
    if isinstance(source, Softmax):
        statistics, grad_out = sums.new_empty(batch, heads, 2, padded), view(source.grad_out)
        grad_lse, out, lse = source.grad_lse, view(source.out), source.lse
    else:
        statistics, grad_out, grad_lse, out, lse = source, None, None, None, None
    prepare_kernel[(batch * (heads + 2 * kv_heads) * ceil_div(longer, rows),)](
        grad_out=grad_out,
        grad_lse_ptr=grad_lse,
        out=out,
        lse_ptr=lse,
        statistics_ptr=statistics,
        sums_ptr=sums,
        tables_ptr=tables,
        inverse_length=0 if tables is None else tables.shape[2],
        block_size=block_size or 0,
        tokens=tokens,
        key_tokens=k.shape[1],
        padded=padded,
        heads=heads,
        kv_heads=kv_heads,
        batch_stride=0 if lse is None else lse.stride(0),
        token_stride=0 if lse is None else lse.stride(1),
        ROWS=rows,
        DIM=dim,
        enable_fp_fusion=True,
    )
    return Prepared(statistics, sums)
