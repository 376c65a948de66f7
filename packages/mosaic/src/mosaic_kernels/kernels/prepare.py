"""All that goes before the backward's main kernel, in one launch.

A program clears the sums of a few tokens of one head. For a query head it also writes their
statistics: lse in base 2, and delta, which is grad_out·out less the gradient of lse. The first few
programs invert the selection instead. That is slow work for so few, which the others then hide.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div, padded_dim
from .._shared.triton_tools.addressing import View, load_rows, row_pointers, tile_width, view
from . import config
from .invert import Sizes, invert, put_in_order, sizes_of


class Softmax(NamedTuple):
    """What a branch's statistics are made from."""

    grad_out: Tensor  # addressable
    grad_lse: Tensor | None
    out: Tensor  # addressable
    lse: Tensor


class Prepared(NamedTuple):
    statistics: Tensor  # [B,H,2,padded]
    sums: Tensor  # [B,H+2·Hkv,padded,width]; past the last token they hold anything
    inverse: Tensor | None  # [B·Hkv,length]
    parts: int  # the rows of the inverse's table


@triton.jit(
    do_not_specialize=["groups", "tokens", "padded", "heads", "kv_heads", *Sizes._fields],
    do_not_specialize_on_alignment=["grad_lse_ptr", "lse_ptr", "lists_ptr"],  # of any slab
)
def prepare_kernel(
    grad_out: View,
    grad_lse_ptr: tl.tensor,
    out: View,
    lse_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    padded: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    blocks: tl.tensor,
    slots: tl.tensor,
    longest: tl.tensor,
    parts: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, tiles, all_heads = (
        tl.program_id(0) - groups,
        tl.cdiv(tokens, ROWS),
        heads + 2 * kv_heads,
    )
    if program < 0:
        if lists_ptr is not None:
            sizes = Sizes(blocks, slots, longest, parts, length)
            invert(lists_ptr, inverse_ptr, tl.program_id(0), kv_heads, sizes)
        return

    batch, head = (program // all_heads // tiles).to(tl.int64), program % all_heads
    first = program // all_heads % tiles * ROWS
    sums_ptr += ((batch * all_heads + head) * padded + first) * tile_width(DIM)
    tl.store(sums_ptr + tl.arange(0, ROWS * tile_width(DIM)), 0.0)
    if grad_out is not None:  # noqa: SIM102 (the outer condition is decided when compiling)
        if head < heads:
            token = first + tl.arange(0, ROWS)
            valid, row = token < tokens, (batch * tokens + token) * heads + head
            grad = load_rows(row_pointers(grad_out, batch, token, head), valid, DIM).to(tl.float32)
            outputs = load_rows(row_pointers(out, batch, token, head), valid, DIM)
            delta = tl.sum(grad * outputs, 1)  # [tokens]
            if grad_lse_ptr is not None:
                delta -= tl.load(grad_lse_ptr + row, valid)
            lse = tl.load(lse_ptr + row, valid)
            flash.store_statistics(statistics_ptr, batch * heads + head, token, padded, lse, delta)


def prepare(
    source: Softmax | Tensor,
    q: Tensor,
    k: Tensor,
    block_size: int | None,
    lists: Tensor | None,
    ordered: bool,
) -> Prepared:
    """Launch it. `source` may be the finished statistics. Windows alone have no `block_size`."""
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    padded, rows = flash.padded_tokens(tokens, block_size), config.streaming_rows(dim)
    sums = q.new_empty(batch, heads + 2 * kv_heads, padded, padded_dim(dim), dtype=torch.float32)
    if isinstance(source, Softmax):
        statistics, grad_out = sums.new_empty(batch, heads, 2, padded), view(source.grad_out)
        grad_lse = None if source.grad_lse is None else source.grad_lse.contiguous()
        out, lse = view(source.out), source.lse.contiguous()
    else:
        statistics, grad_out, grad_lse, out, lse = source, None, None, None, None
    groups, sizes, inverse = 0, Sizes(), None
    if lists is not None:
        groups, sizes = batch * kv_heads, sizes_of(lists, ordered)
        inverse = lists.new_empty(groups, sizes.length)
    prepare_kernel[(groups + batch * (heads + 2 * kv_heads) * ceil_div(tokens, rows),)](
        grad_out=grad_out,
        grad_lse_ptr=grad_lse,
        out=out,
        lse_ptr=lse,
        lists_ptr=lists,
        statistics_ptr=statistics,
        sums_ptr=sums,
        inverse_ptr=inverse,
        groups=groups,
        tokens=tokens,
        padded=padded,
        heads=heads,
        kv_heads=kv_heads,
        **sizes._asdict(),
        ROWS=rows,
        DIM=dim,
    )
    if ordered and lists is not None and inverse is not None:
        put_in_order(inverse, lists, sizes)
    return Prepared(statistics, sums, inverse, sizes.parts)
