"""The backward pass. One program owns a tile of key slots for one query head, the longest first.

It gathers its keys and values, meets their run of the compacted queries, and scatters grad_k and
grad_v. Where several query heads share them, it adds to fp32 sums instead, as it does for grad_q.

A split backward leaves grad_q to `backward_queries`, and reads its keys by slot. Its two further
products cost less on short runs than clearing, adding to and scattering the sums. In deterministic
mode, each query head also writes its own part of grad_k and grad_v.
"""

import torch
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable, row_pointers, view
from .._shared.triton_tools.scoring import KernelScoring, for_kernel
from ..reference import Grouping
from . import config
from .backward_queries import backward_queries
from .compact import compact_keys, compact_queries
from .order import Sorted, order_of, place_of, position_at, token_at
from .ranges import range_walk, ranges
from .scatter import scatter


@tile_ops.Kernel
def backward_kernel(
    inputs: tl.tuple,  # k and v, each a `View`
    q_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    by_slot: Sorted,
    grads: tl.tuple,  # pointers for q, k and v
    batches: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    scoring: KernelScoring,
    GROUPED: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    k, v = inputs
    q_sums_ptr, grad_k_ptr, grad_v_ptr = grads
    own_head, turn = tile_ops.take_turns(tl.cdiv(tokens, TILING.rows), batches * heads, at_once)
    batch, head, first = own_head // heads, own_head % heads, turn * TILING.rows
    kv_head, head_size = head // (heads // kv_heads), padded.to(tl.int64) * TILING.width
    own = order_of(by_slot, batch * (heads + kv_heads) + heads + kv_head, tokens)
    slot = first + tile_ops.rows(TILING)
    token, kept = token_at(own, slot), slot < own.count

    grad_k, grad_v = tile_ops.zeros(TILING), tile_ops.zeros(TILING)  # [keys, width]
    if first < own.count:
        index = slot if TILING.split else token
        keys = tile_ops.fetch(row_pointers(k, batch, index, kv_head), kept, TILING)  # [keys, width]
        values = tile_ops.fetch(row_pointers(v, batch, index, kv_head), kept, TILING)
        ranges_ptr = by_slot.ranges_ptr + 2 * own_head.to(tl.int64) * tokens
        walk = range_walk(ranges_ptr, own, first, False, TILING)
        descs, sums_ptr = (q_desc, grad_out_desc, statistics_desc), q_sums_ptr
        sums_ptr += batch * heads * head_size
        queries = flash.locate_queries(descs, sums_ptr, batch, batch, head, padded, TILING)
        place = place_of(by_slot, (batch, head, first), (tokens, heads, kv_heads), True)
        grad_k, grad_v = flash.differentiate(
            keys, values, grad_k, grad_v, queries, walk, scoring, place, TILING
        )
        if GROUPED:
            corner = (batch * kv_heads + kv_head) * head_size + first.to(tl.int64) * TILING.width
            tile_ops.add_to_sums(grad_k_ptr + corner, grad_k, TILING)
            tile_ops.add_to_sums(grad_v_ptr + corner, grad_v, TILING)
    if not GROUPED:
        row = ((batch.to(tl.int64) * tokens + token) * heads + head) * TILING.dim
        tile_ops.store(grad_k_ptr + row, slot < tokens, grad_k * scoring.scale, TILING)
        tile_ops.store(grad_v_ptr + row, slot < tokens, grad_v, TILING)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grouping: Grouping,
    scoring: Scoring,
    runs: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`. With `runs`, k and v come by slot."""
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    tiling = flash.backward_tiling(
        dim, config.backward_tile(dim, grouping.long_runs)
    ).for_this_mode()
    grouped, in_parts = (heads != kv_heads and x for x in (not tiling.split, tiling.split))
    grad_out, q, k, v, out = map(addressable, (grad_out, q, k, v, out))
    if runs is not None:
        tiling = tiling.as_split()
    elif tiling.split:
        k, v = compact_keys(k, v, grouping)
        runs = ranges(grouping, heads, scoring, of_keys=False)
    if runs is not None:
        compacted, grad_q = backward_queries(grad_out, q, k, v, out, lse, grouping, runs, scoring)
        del runs
    else:
        compacted, grad_q = compact_queries(q, grad_out, out, lse, grouping)
    padded = compacted.statistics.shape[-1]
    if grouped:
        grad_k, grad_v = (lse.new_zeros(batch, kv_heads, padded, tiling.width) for _ in range(2))
    else:
        dtype = torch.float32 if in_parts else k.dtype
        grad_k, grad_v = (k.new_empty(q.shape, dtype=dtype) for _ in range(2))
    backward_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        inputs=(view(k), view(v)),
        q_desc=tile_ops.describe(compacted.q, tiling),
        grad_out_desc=tile_ops.describe(compacted.grad_out, tiling),
        statistics_desc=tile_ops.describe_statistics(compacted.statistics, tiling),
        by_slot=Sorted.of(
            grouping, ranges(grouping, heads, scoring, of_keys=True), scoring.is_plain
        ),
        grads=(lse if tiling.split else grad_q, grad_k, grad_v),
        batches=batch,
        tokens=tokens,
        padded=padded,
        heads=heads,
        kv_heads=kv_heads,
        at_once=config.heads_at_once(tokens, tiling.width),
        scoring=for_kernel(scoring, position_at),
        GROUPED=grouped,
    )
    if in_parts:
        grad_k, grad_v = (
            x.unflatten(2, (kv_heads, -1)).sum(3).to(k.dtype) for x in (grad_k, grad_v)
        )
    del compacted  # so that the gradients can take its memory
    if grouped:
        grad_k = scatter(grad_k, k, grouping, heads, scoring.scale)
        grad_v = scatter(grad_v, v, grouping, heads, 1.0)
    if not tiling.split:
        grad_q = scatter(grad_q, q, grouping, 0, scoring.scale)
    return grad_q, grad_k, grad_v
