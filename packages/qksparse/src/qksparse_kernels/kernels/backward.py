"""The backward pass. One program owns a tile of key slots for one query head, the longest first.

It gathers its keys and values, meets their run of the compacted queries, and scatters grad_k and
grad_v. Where several query heads share them, it adds to fp32 sums instead, as it does for grad_q.

An ordered backward leaves grad_q to `backward_queries`, and reads its keys by slot. Its two further
products cost less on short runs than clearing, adding to and scattering the sums. In deterministic
mode, each query head also writes its own part of grad_k and grad_v.
"""

import torch
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, addressable, row_pointers, view
from .._shared.triton_tools.softmax import LOG2_E
from . import config
from .backward_queries import backward_queries
from .compact import compact_keys, compact_queries
from .order import order_of, token_at
from .ranges import range_walk, ranges
from .scatter import scatter


@flash.Kernel
def backward_kernel(
    k: View,
    v: View,
    q_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    q_sums_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    batches: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    softcap: tl.tensor,
    GROUPED: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    own_head, turn = flash.take_turns(tl.cdiv(tokens, TILING.rows), batches * heads, at_once)
    batch, head, first = own_head // heads, own_head % heads, turn * TILING.rows
    kv_head, head_size = head // (heads // kv_heads), padded.to(tl.int64) * TILING.width
    own = order_of(order_ptr, counts_ptr, batch * (heads + kv_heads) + heads + kv_head, tokens)
    slot = first + flash.rows(TILING)
    token, kept = token_at(own, slot), slot < own.count

    grad_k, grad_v = flash.zeros(TILING), flash.zeros(TILING)  # [keys, width]
    if first < own.count:
        place = slot if TILING.ordered else token
        keys = flash.fetch(row_pointers(k, batch, place, kv_head), kept, TILING)  # [keys, width]
        values = flash.fetch(row_pointers(v, batch, place, kv_head), kept, TILING)
        ranges_ptr += 2 * own_head.to(tl.int64) * tokens
        walk = range_walk(ranges_ptr, own, first, False, TILING)
        descs, sums_ptr = (q_desc, grad_out_desc, statistics_desc), q_sums_ptr
        sums_ptr += batch * heads * head_size
        queries = flash.locate_queries(descs, sums_ptr, batch, batch, head, padded, TILING)
        grad_k, grad_v = flash.differentiate(
            keys, values, grad_k, grad_v, queries, walk, log2_scale, TILING, softcap
        )
        if GROUPED:
            corner = (batch * kv_heads + kv_head) * head_size + first.to(tl.int64) * TILING.width
            flash.add_to_sums(grad_k_ptr + corner, grad_k, TILING)
            flash.add_to_sums(grad_v_ptr + corner, grad_v, TILING)
    if not GROUPED:
        row = ((batch.to(tl.int64) * tokens + token) * heads + head) * TILING.dim
        flash.store(grad_k_ptr + row, slot < tokens, grad_k * scale, TILING)
        flash.store(grad_v_ptr + row, slot < tokens, grad_v, TILING)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor,
    counts: Tensor,
    offsets: Tensor | None,
    allow_self: bool,
    scale: float,
    long_runs: bool = False,
    softcap: float | None = None,
    runs: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`. With `runs`, k and v come by slot."""
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    tiling = flash.backward_tiling(dim, config.backward_tile(dim, long_runs)).for_this_mode()
    grouped, in_parts = (heads != kv_heads and x for x in (not tiling.ordered, tiling.ordered))
    grad_out, q, k, v, out = map(addressable, (grad_out, q, k, v, out))
    if runs is not None:
        tiling = tiling.in_order()
    elif tiling.ordered:
        k, v = compact_keys(k, v, order, counts)
        runs = ranges(order, counts, offsets, heads, allow_self, of_keys=False)
    if runs is not None:
        seen = order, counts, runs
        compacted, grad_q = backward_queries(grad_out, q, k, v, out, lse, *seen, scale, softcap)
        del seen, runs
    else:
        compacted, grad_q = compact_queries(q, grad_out, out, lse, order, counts)
    padded = compacted.statistics.shape[-1]
    if grouped:
        grad_k, grad_v = (lse.new_zeros(batch, kv_heads, padded, tiling.width) for _ in range(2))
    else:
        dtype = torch.float32 if in_parts else k.dtype
        grad_k, grad_v = (k.new_empty(q.shape, dtype=dtype) for _ in range(2))
    backward_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        k=view(k),
        v=view(v),
        q_desc=flash.describe(compacted.q, tiling),
        grad_out_desc=flash.describe(compacted.grad_out, tiling),
        statistics_desc=flash.describe_statistics(compacted.statistics, tiling),
        order_ptr=order,
        counts_ptr=counts,
        ranges_ptr=ranges(order, counts, offsets, heads, allow_self, of_keys=True),
        q_sums_ptr=lse if tiling.ordered else grad_q,
        grad_k_ptr=grad_k,
        grad_v_ptr=grad_v,
        batches=batch,
        tokens=tokens,
        padded=padded,
        heads=heads,
        kv_heads=kv_heads,
        at_once=config.heads_at_once(tokens, tiling.width),
        scale=scale,
        log2_scale=scale * LOG2_E,
        softcap=softcap,
        GROUPED=grouped,
    )
    if in_parts:
        grad_k, grad_v = (
            x.unflatten(2, (kv_heads, -1)).sum(3).to(k.dtype) for x in (grad_k, grad_v)
        )
    del compacted  # so that the gradients can take its memory
    if grouped:
        grad_k = scatter(grad_k, k, order, counts, heads, scale)
        grad_v = scatter(grad_v, v, order, counts, heads, 1.0)
    if not tiling.ordered:
        grad_q = scatter(grad_q, q, order, counts, 0, scale)
    return grad_q, grad_k, grad_v
