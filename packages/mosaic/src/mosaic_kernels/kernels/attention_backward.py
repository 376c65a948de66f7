"""The backward of the local branch, the selected branch, or both.

One program owns a tile of keys, one query head, and one part of the list of those who chose the
tile. A whole head is finished before the next starts, so that its queries and their fp32 sums stay
in L2; with a group's heads together they would not. All three gradients go to one tensor of sums.
Without groups, a program that has a whole list can write its keys' gradients itself instead.

In a split backward a program has the whole list and all the group's heads, so no other adds to
its rows. `attention_queries` then has grad_q.
"""

import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.flash.masks.padding import padding_table
from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import row_pointers, view
from .._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
)
from .attention_queries import add_grad_q
from .invert import Inverse, is_whole
from .prepare import Softmax, prepare
from .tiles import fetch_tile, stored_at, window_walk, without_rows


@tile_ops.Kernel
def backward_kernel(
    inputs: tl.tuple,  # each a `View`
    q_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    blocks: tl.tuple,  # which queries count. Either pointer may be None
    sums_ptr: tl.tensor,
    grads: tl.tuple,  # the views of grad_k and grad_v, or nothing
    order_ptr: tl.tensor,  # of their tokens
    batches: tl.int32,
    tokens: tl.int32,
    key_tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    window: tl.int32,
    inverse_length: tl.int32,
    parts: tl.int32,
    scoring: KernelScoring,
    LOCAL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    inverse_ptr, padding_ptr = blocks
    k, v = inputs
    tiles: tl.constexpr = TILING.block_size // TILING.rows  # in a block
    program = tl.program_id(0)
    members = heads // kv_heads if TILING.split else 1
    part, own_head = program // tiles % parts, program // tiles // parts * members
    batch, kv_head = own_head // heads, own_head % heads // (heads // kv_heads)
    block = part
    if inverse_ptr is not None:
        inverse_ptr += (batch.to(tl.int64) * kv_heads + kv_head) * inverse_length
        entry = inverse_ptr + part * 3
        block, start, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first = block * TILING.block_size + program % tiles * TILING.rows
    if (block < 0) | (first >= key_tokens):
        return

    head_size = padded.to(tl.int64) * TILING.width
    sums_ptr += batch * (heads + 2 * kv_heads) * head_size
    descs = q_desc, grad_out_desc, statistics_desc
    grad_k, grad_v = tile_ops.zeros(TILING), tile_ops.zeros(TILING)  # [keys, width]

    # grad_out and the statistics hold the local branch's batch, then the selected one's.
    for member in range(members):
        head = own_head % heads + member
        place = flash.Place(head, first, (), ())
        if LOCAL:  # noqa: SIM102 (the outer condition is decided when compiling)
            if part >= parts - tl.cdiv(tokens, TILING.block_size):  # a block's first part
                keys = fetch_tile(k, batch, kv_head, first, tokens, TILING)
                values = fetch_tile(v, batch, kv_head, first, tokens, TILING)
                queries = flash.locate_queries(descs, sums_ptr, batch, batch, head, padded, TILING)
                walk = window_walk(first, window, tokens, TILING)
                walk = without_rows(walk, padding_ptr, batch, padded, first, TILING)
                grad_k, grad_v = flash.differentiate(
                    keys, values, grad_k, grad_v, queries, walk, scoring, place, TILING
                )
        if inverse_ptr is not None:
            keys = fetch_tile(k, batch, kv_head, first, key_tokens, TILING)
            values = fetch_tile(v, batch, kv_head, first, key_tokens, TILING)
            last = LOCAL * batches + batch
            queries = flash.locate_queries(descs, sums_ptr, batch, last, head, padded, TILING)
            choosers = flash.listed(
                inverse_ptr + start,
                end - start,
                tl.where(first + tile_ops.rows(TILING) < key_tokens, tokens, 0),
                tl.where(first + TILING.rows <= key_tokens, tokens, 0),
                TILING,
            )
            choosers = without_rows(choosers, padding_ptr, batch, padded, first, TILING)
            grad_k, grad_v = flash.differentiate(
                keys, values, grad_k, grad_v, queries, choosers, scoring, place, TILING
            )
    if len(grads) > 0 and is_whole(blocks[0], inverse_length, batch * kv_heads + kv_head, block):
        token = first + tile_ops.rows(TILING)
        valid, token = token < key_tokens, stored_at(order_ptr, token, token < key_tokens)
        k_ptrs = row_pointers(grads[0], batch, token, kv_head)
        tile_ops.store(k_ptrs, valid, grad_k * scoring.scale, TILING)
        tile_ops.store(row_pointers(grads[1], batch, token, kv_head), valid, grad_v, TILING)
    else:
        sums_ptr += (heads + kv_head) * head_size + first.to(tl.int64) * TILING.width
        tile_ops.add_to_sums(sums_ptr, grad_k, TILING)
        tile_ops.add_to_sums(sums_ptr + kv_heads * head_size, grad_v, TILING)


def accumulate(
    grad_out: Tensor,
    source: Softmax | Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    *,
    window: int | None = None,
    block_size: int | None = None,
    inverse: Inverse | None = None,
    keep: Tensor | None = None,
    grads: tuple[Tensor, Tensor, Tensor | None] | None = None,
) -> Tensor:
    """Return the sums `[B,H+2·Hkv,padded,width]` of q, k and v. All inputs must be addressable.

    `source` is what `prepare` makes the statistics from, or the statistics themselves. Given
    `grads`, which are grad_k, grad_v and their order, the keys with whole lists go there instead.
    """
    (batch, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
    tiling = flash.backward_tiling(dim, block_size).for_this_mode()
    lists, tables, parts = inverse or (None, None, ceil_div(tokens, tiling.block_size))
    statistics, sums = prepared = prepare(source, q, k, block_size, tables if grads else None)
    padding = None if keep is None else padding_table(keep, sums.shape[2])
    backward_kernel(
        batch * (kv_heads if tiling.split else heads) * parts * (tiling.block_size // tiling.rows),
        tiling,
        inputs=(view(k), view(v)),
        q_desc=tile_ops.describe(q, tiling),
        grad_out_desc=tile_ops.describe(grad_out, tiling),
        statistics_desc=tile_ops.describe_statistics(statistics, tiling),
        blocks=(tables, padding),
        sums_ptr=sums,
        grads=(view(grads[0]), view(grads[1])) if grads else (),
        order_ptr=grads[2] if grads else None,
        batches=batch,
        tokens=tokens,
        key_tokens=k.shape[1],
        padded=sums.shape[2],
        heads=heads,
        kv_heads=kv_heads,
        window=min(window or tokens, tokens),
        inverse_length=0 if tables is None else tables.shape[2],
        parts=parts,
        scoring=for_kernel(scoring),
        LOCAL=int(window is not None),
    )
    if tiling.split:
        add_grad_q(prepared, grad_out, q, k, v, scoring, window, block_size, lists, padding)
    return sums
