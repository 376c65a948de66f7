"""Round the fp32 sums into the gradients of q, k and v, adding what came through their means.

One program owns a few tokens of one of their heads.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._shared import tile_ops
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import row_pointers, store_rows, tile_width, view
from ..grids import AS_GIVEN, Orders
from . import config
from .tiles import own_tokens, skips_sums, stored_at


@triton.jit
def _read_row(ptr: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Read one row of the head whose sums (see `tile_ops.sums`) start at `ptr`."""
    channel = tl.arange(0, WIDTH)
    ptr += row // 16 * 16 * WIDTH + row % 8 * 16 + row % 16 // 8 * 2
    return tl.load(ptr + channel // 8 * 128 + channel % 8 // 2 * 4 + channel % 2)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "key_tokens",
        "padded",
        "padded_blocks",
        "heads",
        "kv_heads",
        "inverse_length",
    ]
)
def gradients_kernel(
    sums_ptr: tl.tensor,
    pooled: tl.tuple,  # pointers to the means' sums, and to their blocks' lengths, or None
    grads: tl.tuple,  # each a `View`
    orders: Orders,
    tables_ptr: tl.tensor,
    inverse_length: tl.tensor,
    tokens: tl.tensor,
    key_tokens: tl.tensor,
    padded: tl.tensor,
    padded_blocks: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    width: tl.constexpr = tile_width(DIM)
    pooled_sums_ptr, lengths_ptr = pooled
    grad_q, grad_k, grad_v = grads
    all_heads = heads + 2 * kv_heads
    batch, head, first, length = own_tokens(tokens, key_tokens, heads, all_heads, ROWS)
    if first >= length:
        return
    if skips_sums(tables_ptr, inverse_length, BLOCK_SIZE, batch, head, first, heads, kv_heads):
        return
    own = batch * all_heads + head
    sums_ptr += (own * padded + first) * width
    grad = tile_ops.read_sums(sums_ptr, ROWS, width)  # [ROWS, width]
    if pooled_sums_ptr is not None:
        block = first // BLOCK_SIZE
        of_mean = _read_row(pooled_sums_ptr + own * padded_blocks * width, block, width)
        if lengths_ptr is None:
            count = tl.minimum(tokens - block * BLOCK_SIZE, BLOCK_SIZE)
        else:
            count = tl.maximum(
                tl.load(lengths_ptr + batch * tl.cdiv(tokens, BLOCK_SIZE) + block), 1
            )
        grad += (of_mean / count)[None, :]
    grad *= tl.where(head < heads + kv_heads, scale, 1.0)

    token = first + tl.arange(0, ROWS)
    valid = token < length
    if head < heads:
        rows = row_pointers(grad_q, batch, stored_at(orders.queries, token, valid), head)
        store_rows(rows, valid, grad, DIM)
    elif head < heads + kv_heads:
        rows = row_pointers(grad_k, batch, stored_at(orders.keys, token, valid), head - heads)
        store_rows(rows, valid, grad, DIM)
    else:
        head -= heads + kv_heads
        rows = row_pointers(grad_v, batch, stored_at(orders.keys, token, valid), head)
        store_rows(rows, valid, grad, DIM)


def write_gradients(
    sums: Tensor,
    grads: tuple[Tensor, Tensor, Tensor],
    scale: float,
    orders: Orders = AS_GIVEN,
    pooled_sums: Tensor | None = None,
    block_size: int | None = None,
    lengths: Tensor | None = None,
    tables: Tensor | None = None,
) -> None:
    """Fill the addressable gradients of q, k and v. `lengths` counts the blocks' kept tokens.

    `tables` are as for `prepare`.
    """
    grad_q, grad_k, _ = grads
    batch, tokens, heads, dim = grad_q.shape
    rows = config.streaming_rows(dim, block_size)
    gradients_kernel[(batch * ceil_div(max(tokens, grad_k.shape[1]), rows) * sums.shape[1],)](
        sums_ptr=sums,
        pooled=(pooled_sums, lengths),
        grads=tuple(map(view, grads)),
        orders=orders,
        tables_ptr=tables,
        inverse_length=0 if tables is None else tables.shape[2],
        tokens=tokens,
        key_tokens=grad_k.shape[1],
        padded=sums.shape[2],
        padded_blocks=0 if pooled_sums is None else pooled_sums.shape[2],
        heads=heads,
        kv_heads=grad_k.shape[2],
        scale=scale,
        BLOCK_SIZE=block_size,
        ROWS=rows,
        DIM=dim,
        enable_fp_fusion=True,
    )
