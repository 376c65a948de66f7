"""The backward under a mask. One program owns a tile of keys for one query head, the first first.

It adds grad_q to fp32 sums, and so grad_k and grad_v where several query heads share them. A
split backward adds to none: each query head writes a part, and `backward_queries` has grad_q.
"""

import torch
import triton.language as tl
from torch import Tensor

from ...._shared import flash, tile_ops
from ...._shared.runtime.sizes import ceil_div
from ...._shared.scoring import Scoring
from ...._shared.triton_tools.addressing import View, addressable, row_pointers
from ...._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
)
from .. import config
from ..key_sums import add_to_keys, new_key_sums, rounded_keys
from ..primitives import as_batch, view_of
from .backward_queries import backward_queries
from .mask import Mask, masks, position_at, walk_of
from .sums import Prepared, prepare, round_queries


@tile_ops.Kernel
def topk_backward_kernel(
    k: View,
    v: View,
    q_desc: tl.tensor_descriptor,
    q_tail_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    mask: Mask,
    checksum_ptr: tl.tensor,
    q_sums_ptr: tl.tensor,
    grads: tl.tuple,  # pointers: to the keys' sums, or to grad_k and grad_v
    slab_start: tl.int32,
    slab_end: tl.int32,
    columns: tl.int32,
    padded_queries: tl.int32,
    key_count: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    at_once: tl.int32,
    scoring: KernelScoring,
    TILING: tl.constexpr,
) -> None:
    VALUES: tl.constexpr = TILING.values
    TAIL: tl.constexpr = TILING.tail
    head, tile = tile_ops.take_turns(tl.cdiv(slab_end - slab_start, TILING.rows), heads, at_once)
    first, batch, kv_head = slab_start + tile * TILING.rows, 0 * head, head // (heads // kv_heads)
    walk = walk_of(mask, tile, columns, checksum_ptr, TILING)
    if (walk.steps == 0) & (len(grads) == 1):
        return

    key = first + tile_ops.rows(TILING)
    keys = tile_ops.fetch_parts(row_pointers(k, batch, key, kv_head), key < slab_end, TILING)
    values = tile_ops.fetch(row_pointers(v, batch, key, kv_head), key < slab_end, VALUES)
    place = flash.Place(head, first, (), (mask.key_ranges, q_desc.shape[2]))
    grad_k, grad_v = tile_ops.zeros(TILING), tile_ops.zeros(VALUES)  # [keys, width]
    if TILING.tail_dim:
        q_desc, grad_k = (q_desc, q_tail_desc), (grad_k, tile_ops.zeros(TAIL))
    descs = q_desc, grad_out_desc, statistics_desc
    queries = flash.locate_queries(descs, q_sums_ptr, batch, batch, head, padded_queries, TILING)
    grad_k, grad_v = flash.differentiate(
        keys, values, grad_k, grad_v, queries, walk, scoring, place, TILING
    )
    if TILING.tail_dim == 0:
        grad_k = (grad_k,)

    if len(grads) == 1:
        sums_ptr = grads[0] + kv_head.to(tl.int64) * key_count * TILING.channels
        add_to_keys(sums_ptr, first, slab_end, (grad_v,) + grad_k, TILING)  # noqa: RUF005
    else:
        grad_k_ptr, grad_v_ptr = grads
        key = first + tile_ops.rows(TILING)
        row, real = key.to(tl.int64) * heads + head, key < slab_end
        tile_ops.store(grad_v_ptr + row * VALUES.dim, real, grad_v, VALUES)
        grad_k_ptr += row * (TILING.dim + TILING.tail_dim)
        tile_ops.store(grad_k_ptr, real, grad_k[0] * scoring.scale, TILING)
        if TILING.tail_dim:
            tile_ops.store(grad_k_ptr + TILING.dim, real, grad_k[1] * scoring.scale, TAIL)


def _launch(
    grads: tuple[Tensor, ...],
    prepared: Prepared,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    chosen: tuple[Tensor | None, Tensor],
    scoring: Scoring,
    tiling: tile_ops.Tiling,
) -> None:
    grad_out, q, k, v = inputs
    (tokens, heads, _), (keys, kv_heads, _), queries = q.shape, k.shape, as_batch(q)
    described = {
        "k": view_of(k),
        "v": view_of(v),
        "q_desc": tile_ops.describe(queries, tiling),
        "q_tail_desc": tile_ops.describe_tail(queries, tiling),
        "grad_out_desc": tile_ops.describe(as_batch(grad_out), tiling.values),
        "statistics_desc": tile_ops.describe_statistics(prepared.statistics, tiling),
    }
    for slab, mask in masks(*chosen, keys, tiling, of_keys=True):
        topk_backward_kernel(
            heads * ceil_div(len(slab), tiling.rows),
            tiling,
            **described,
            mask=mask,
            checksum_ptr=prepared.checksum,
            q_sums_ptr=prepared.sums,
            grads=grads,
            slab_start=slab.start,
            slab_end=slab.stop,
            columns=mask.entries.shape[1],
            padded_queries=tile_ops.padded_tokens(tokens),
            key_count=keys,
            heads=heads,
            kv_heads=kv_heads,
            at_once=config.heads_at_once(tokens, tiling),
            scoring=for_kernel(scoring, position_at),
        )


def add_backward(
    results: tuple[Tensor, Tensor],
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
) -> None:
    """`results` are grad_q and the keys' sums. Queries that see no key leave both as they are."""
    (grad_q, sums), tiling = results, config.backward_tiling(q.shape[2], v.shape[2])
    prepared = prepare(grad_out, grad_lse, q, key_ranges, out, lse, tiling, fill=False)
    _launch((sums,), prepared, (grad_out, q, k, v), (indices, key_ranges), scoring, tiling)
    round_queries(prepared.sums, key_ranges, grad_q, scoring.scale, tiling, fill=False)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward. See `reference.backward`."""
    (_, heads, dim), (keys, kv_heads, dim_v) = q.shape, v.shape
    tiling = config.backward_tiling(dim, dim_v).for_this_mode()
    grouped, in_parts = (heads != kv_heads and x for x in (not tiling.split, tiling.split))
    grad_out, q, chosen = addressable(grad_out), addressable(q), (indices, key_ranges)
    prepared = prepare(grad_out, grad_lse, q, key_ranges, out, lse, tiling, fill=True)
    if grouped:
        grads: tuple[Tensor, ...] = (new_key_sums(k, tiling),)
    else:
        dtype = torch.float32 if in_parts else k.dtype
        grads = tuple(k.new_empty(keys, heads, size, dtype=dtype) for size in (dim, dim_v))
    _launch(grads, prepared, (grad_out, q, k, v), chosen, scoring, tiling)
    if grouped:
        grads = rounded_keys(grads[0], k, v, scoring.scale, tiling)
    if in_parts:
        grads = tuple(x.unflatten(1, (kv_heads, -1)).sum(2).to(k.dtype) for x in grads)
    if tiling.split:
        grad_q = backward_queries(grad_out, prepared.statistics, q, k, v, *chosen, scoring)
    else:
        grad_q = q.new_empty(q.shape)
        round_queries(prepared.sums, key_ranges, grad_q, scoring.scale, tiling, fill=True)
    return grad_q, grads[0], grads[1], prepared.delta
