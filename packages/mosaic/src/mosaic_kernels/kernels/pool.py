"""The mean of each block of q, k and v, and its gradient. One program owns a block of one head."""

import math

import torch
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
from .tiles import stored_at


@triton.jit
def _locate(
    token: tl.tensor, batch: tl.tensor, tokens: tl.tensor, keep_ptr: tl.tensor, order_ptr: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where some of a block's tokens are stored, and which of them count."""
    kept = token < tokens
    token = stored_at(order_ptr, token, kept)
    if keep_ptr is not None:
        kept &= tl.load(keep_ptr + batch.to(tl.int64) * tokens + token, kept, 0) != 0
    return token, kept


@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def pool_kernel(
    q: View,
    k: View,
    v: View,
    keep_ptr: tl.tensor,  # this and the next two may be None
    order_ptr: tl.tensor,
    rounded_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(tokens, BLOCK_SIZE)
    head, block = program % (heads + 2 * kv_heads), program // (heads + 2 * kv_heads)
    batch, first = block // blocks, block % blocks * BLOCK_SIZE
    total = tl.zeros([ROWS, tile_width(DIM)], tl.float32)
    count = tl.minimum(tokens - first, BLOCK_SIZE) if keep_ptr is None else 0
    for offset in range(0, BLOCK_SIZE, ROWS):
        token = first + offset + tl.arange(0, ROWS)
        token, valid = _locate(token, batch, tokens, keep_ptr, order_ptr)
        if keep_ptr is not None:
            count += tl.sum(valid.to(tl.int32))
        if head < heads:
            rows = row_pointers(q, batch, token, head)
        elif head < heads + kv_heads:
            rows = row_pointers(k, batch, token, head - heads)
        else:
            rows = row_pointers(v, batch, token, head - heads - kv_heads)
        total += load_rows(rows, valid, DIM)
    mean = tl.div_rn(tl.sum(total, 0), tl.maximum(count, 1).to(tl.float32))
    channels = tl.arange(0, tile_width(DIM))
    place = program.to(tl.int64) * DIM + channels
    tl.store(exact_ptr + place, mean, channels < DIM)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + place, mean, channels < DIM)


@triton.jit(do_not_specialize=["tokens", "heads"])
def unpool_kernel(
    grad_ptr: tl.tensor,
    keep_ptr: tl.tensor,  # this and the next may be None
    order_ptr: tl.tensor,
    grad_x: View,
    tokens: tl.tensor,
    heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), tl.cdiv(tokens, BLOCK_SIZE)
    batch, head = program // heads // blocks, program % heads
    own = program // heads % blocks * BLOCK_SIZE + tl.arange(0, ROWS)
    count, channels = 0, tl.arange(0, tile_width(DIM))
    grad = tl.load(grad_ptr + program.to(tl.int64) * DIM + channels, channels < DIM, 0.0)
    for offset in range(0, BLOCK_SIZE, ROWS):
        count += tl.sum(_locate(own + offset, batch, tokens, keep_ptr, order_ptr)[1].to(tl.int32))
    share = tl.div_rn(grad, tl.maximum(count, 1).to(tl.float32))
    for offset in range(0, BLOCK_SIZE, ROWS):
        token, kept = _locate(own + offset, batch, tokens, keep_ptr, order_ptr)
        rows, tile = row_pointers(grad_x, batch, token, head), tl.where(kept[:, None], share, 0.0)
        store_rows(rows, own + offset < tokens, tile, DIM)


def pool_together(
    inputs: tuple[Tensor, ...],
    block_size: int,
    keep: Tensor | None,
    order: Tensor | None,
    rounded: Tensor | None = None,
) -> Tensor:
    """Pool addressable q, k and v, or one tensor, into fp32 `[B,N,all their heads,D]`.

    The means are also written to `rounded`.
    """
    q, k, v = inputs if len(inputs) == 3 else inputs * 3
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2] if len(inputs) == 3 else 0
    shape = batch, ceil_div(tokens, block_size), heads + 2 * kv_heads
    exact = q.new_empty(*shape, dim, dtype=torch.float32)
    pool_kernel[(math.prod(shape),)](
        q=view(q),
        k=view(k),
        v=view(v),
        keep_ptr=None if keep is None else keep.contiguous(),
        order_ptr=order,
        rounded_ptr=rounded,
        exact_ptr=exact,
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        BLOCK_SIZE=block_size,
        ROWS=config.streaming_rows(dim, block_size),
        DIM=dim,
        enable_fp_fusion=True,
    )
    return exact


def pool(x: Tensor, block_size: int, keep: Tensor | None, order: Tensor | None) -> Tensor:
    """Launch it for one tensor. See `reference.pool`."""
    return pool_together((addressable(x),), block_size, keep, order)


def unpool(
    grad: Tensor,
    tokens: int,
    dtype: torch.dtype,
    block_size: int,
    keep: Tensor | None,
    order: Tensor | None,
) -> Tensor:
    """The gradient of `pool`, for an input of that many `tokens` and that `dtype`."""
    batch, blocks, heads, dim = grad.shape
    grad_x = grad.new_empty(batch, tokens, heads, dim, dtype=dtype)
    unpool_kernel[(batch * blocks * heads,)](
        grad_ptr=grad.contiguous(),
        keep_ptr=None if keep is None else keep.contiguous(),
        order_ptr=order,
        grad_x=view(grad_x),
        tokens=tokens,
        heads=heads,
        BLOCK_SIZE=block_size,
        ROWS=config.streaming_rows(dim, block_size),
        DIM=dim,
        enable_fp_fusion=True,
    )
    return grad_x
