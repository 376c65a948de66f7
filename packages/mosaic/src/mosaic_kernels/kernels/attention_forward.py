"""The forward of the local branch, the selected branch, or both with their gating.

One program owns a tile of one head's queries. The heads of a group run side by side, so that they
find their shared key tiles in L2. The local output waits in memory while the selected branch runs,
because registers are what limits a multiprocessor to two programs. At inference it waits in the
output itself, and never leaves L2.

With an `order`, the queries' side is read and written where it stands. The copy engine takes only
consecutive tokens, so the keys and values must come in the order of their blocks.
"""

from typing import cast

import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.flash.fp8 import Fp8Keys
from .._shared.flash.masks.padding import padding_table
from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import View, view
from .._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
)
from .lists import NO_LISTS, Lists
from .quantize import Quantized
from .tiles import fetch_tile, stored_at, window_walk, without_keys


@triton.jit
def _locate(
    base: tl.tensor,
    order_ptr: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The program's rows in a `[B,T,H]`, and which of them are tokens."""
    rows = tile_ops.rows(TILING)
    valid = rows < tokens - first
    if order_ptr is not None:
        rows = (stored_at(order_ptr, first + rows, valid) - first).to(tl.int64)
    return base + rows * heads, valid


@tile_ops.Kernel
def forward_kernel(
    q: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    blocks: tl.tuple,  # which keys count. Each pointer here and below may be None
    order_ptr: tl.tensor,
    scaling: tl.tuple,  # in FP8, the pointers to the scales and to the keys' mean
    gating: tl.tuple,  # what the branches are mixed with
    results: tl.tuple,  # pointers
    batches: tl.int32,
    tokens: tl.int32,
    key_tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    window: tl.int32,
    slots: tl.int32,
    scoring: KernelScoring,
    LOCAL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    out_ptr, branches_ptr, lse_ptr = results
    weights_ptr, compressed_ptr = gating
    lists_ptr, counts_ptr, turns_ptr, padding_ptr = blocks
    program, ratio, tiles = tl.program_id(0), heads // kv_heads, tl.cdiv(tokens, TILING.rows)
    first, group = program // ratio % tiles * TILING.rows, program // ratio // tiles
    if turns_ptr is not None:
        each: tl.constexpr = TILING.block_size // TILING.rows
        turn = tl.load(turns_ptr + program // ratio // each)
        count = tl.cdiv(tokens, TILING.block_size)
        first, group = (turn % count * each + program // ratio % each) * TILING.rows, turn // count
        if first >= tokens:
            return
    batch, kv_head = group // kv_heads, group % kv_heads
    head = kv_head * ratio + program % ratio
    block = batch.to(tl.int64) * tl.cdiv(tokens, TILING.block_size) + first // TILING.block_size
    # Rows of a [B,T,H]. Tensors with a branch axis in front hold the selected branch last.
    base = (batch.to(tl.int64) * tokens + first) * heads + head
    branch = batches.to(tl.int64) * tokens * heads
    keys: tl.tuple = flash.Keys((k_desc,), v_desc, batch, kv_head, kv_head)
    if TILING.fp8:
        key_tiles, group = k_desc.shape[2] // TILING.step, group.to(tl.int64)
        scales_ptr, mean_ptr = scaling[0] + group * key_tiles * 2, scaling[1] + group * TILING.dim
        keys = Fp8Keys((k_desc,), v_desc, batch, kv_head, kv_head, scales_ptr, mean_ptr)
    place = flash.Place(head, first, (), ())
    local_ptr = out_ptr if branches_ptr is None else branches_ptr

    if LOCAL:
        queries = fetch_tile(q, batch, head, first, tokens, TILING, order_ptr)  # [queries, width]
        walk = without_keys(window_walk(first, window, tokens, TILING), padding_ptr, batch, padded)
        out, lse = flash.attend(queries, keys, walk, scoring, place, TILING)
        row, valid = _locate(base, order_ptr, first, tokens, heads, TILING)
        if lse_ptr is not None:
            tl.store(lse_ptr + row, lse, valid)
        tile_ops.store(local_ptr + row * TILING.dim, valid, out, TILING)
        tl.debug_barrier()
    if lists_ptr is not None:
        queries = fetch_tile(q, batch, head, first, tokens, TILING, order_ptr)
        own = block * kv_heads + kv_head
        count = slots if counts_ptr is None else tl.load(counts_ptr + own)
        end = key_tokens + 0 * tile_ops.rows(TILING)
        chosen = flash.listed(lists_ptr + own * slots, count, end, key_tokens, TILING)
        chosen = without_keys(chosen, padding_ptr, batch, padded)
        out, lse = flash.attend(queries, keys, chosen, scoring, place, TILING)
        row, valid = _locate(base, order_ptr, first, tokens, heads, TILING)

    if weights_ptr is not None:  # all the loads go first, so that they wait together
        local_weight = tl.load(weights_ptr + row, valid)
        compressed_weight = tl.load(weights_ptr + branch + row, valid)
        selected_weight = tl.load(weights_ptr + 2 * branch + row, valid)
        local = tile_ops.fetch(local_ptr + row * TILING.dim, valid, TILING)  # [queries, width]
        if compressed_ptr is not None:
            own_row = compressed_ptr + (block * heads + head) * TILING.dim + 0 * row
            compressed = tile_ops.fetch(own_row, valid, TILING)
    if lists_ptr is not None and lse_ptr is not None:
        tl.store(lse_ptr + LOCAL * branch + row, lse, valid)
        tile_ops.store(local_ptr + (LOCAL * branch + row) * TILING.dim, valid, out, TILING)
    if weights_ptr is not None:
        mixed = local_weight.to(tl.float32)[:, None] * tile_ops.arrive(local, TILING)
        if compressed_ptr is not None:
            mixed += compressed_weight.to(tl.float32)[:, None] * tile_ops.arrive(compressed, TILING)
        if lists_ptr is not None:
            mixed += selected_weight.to(tl.float32)[:, None] * out
        tile_ops.store(out_ptr + row * TILING.dim, valid, mixed, TILING)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    scoring: Scoring,
    *,
    window: int | None = None,
    block_size: int | None = None,
    lists: Lists = NO_LISTS,
    weights: Tensor | None = None,
    compressed: Tensor | None = None,
    branches: Tensor | None = None,
    keep: Tensor | None = None,
    order: Tensor | None = None,
    fp8: Quantized | None = None,
) -> None:
    """Write `out` from addressable q, k and v. Give a `window`, `lists`, or both with `weights`.

    `branches` takes the unweighted outputs, for a backward. `order` is that of the queries. With
    `lists` alone, `fp8` may be read in the place of k and v.
    """
    batch, tokens, heads, dim = q.shape
    if fp8 is None:
        tiling = flash.forward_tiling(dim, block_size)
        descs = tile_ops.describe(k, tiling), tile_ops.describe(v, tiling)
    else:
        tiling = flash.fp8_tiling(dim, cast(int, block_size))
        descs = (
            tile_ops.describe(fp8.k, tiling),
            tile_ops.describe(fp8.v, tiling, (tiling.width, tiling.step)),
        )
    tiling = tiling.with_padding_mask(keep is not None)
    padded = tile_ops.padded_tokens(k.shape[1], block_size)
    unit = tiling.rows if lists.turns is None else tiling.block_size
    forward_kernel(
        batch * heads * ceil_div(tokens, unit) * (unit // tiling.rows),
        tiling,
        q=view(q),
        k_desc=descs[0],
        v_desc=descs[1],
        blocks=(*lists, None if keep is None else padding_table(keep, padded)),
        order_ptr=order,
        scaling=() if fp8 is None else (fp8.scales, fp8.mean),
        gating=(weights, compressed),
        results=(out, branches, lse),
        batches=batch,
        tokens=tokens,
        key_tokens=k.shape[1],
        padded=padded,
        heads=heads,
        kv_heads=k.shape[2],
        window=min(window or tokens, tokens),
        slots=0 if lists.blocks is None else lists.blocks.shape[-1],
        scoring=for_kernel(scoring),
        LOCAL=int(window is not None),
    )
