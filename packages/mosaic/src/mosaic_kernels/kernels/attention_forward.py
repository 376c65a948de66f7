"""The forward of the local branch, the selected branch, or both with their gating.

One program owns a tile of one head's queries. The heads of a group run side by side, so that they
find their shared key tiles in L2. The local output waits in memory while the selected branch runs,
because registers are what limits a multiprocessor to two programs. At inference it waits in the
output itself, and never leaves L2.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, view
from .._shared.triton_tools.softmax import LOG2_E
from .tiles import fetch_tile, window_walk, without_keys


@triton.jit
def _locate(
    base: tl.tensor, tokens_left: tl.tensor, heads: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's rows in a `[B,T,H]`, and which of them are tokens."""
    rows = flash.rows(TILING)
    return base + rows * heads, rows < tokens_left


@flash.Kernel
def forward_kernel(
    q: View,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    holes_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    compressed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    branches_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    batches: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    window: tl.int32,
    slots: tl.int32,
    log2_scale: tl.tensor,
    softcap: tl.tensor,
    LOCAL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    program, ratio, tiles = tl.program_id(0), heads // kv_heads, tl.cdiv(tokens, TILING.rows)
    first, group = program // ratio % tiles * TILING.rows, program // ratio // tiles
    batch, kv_head = group // kv_heads, group % kv_heads
    head = kv_head * ratio + program % ratio
    block = batch.to(tl.int64) * tl.cdiv(tokens, TILING.block_size) + first // TILING.block_size
    # Rows of a [B,T,H]. Tensors with a branch axis in front hold the selected branch last.
    base = (batch.to(tl.int64) * tokens + first) * heads + head
    branch = batches.to(tl.int64) * tokens * heads
    local_ptr = out_ptr if branches_ptr is None else branches_ptr

    if LOCAL:
        queries = fetch_tile(q, batch, head, first, tokens, TILING)  # [queries, width]
        walk = without_keys(window_walk(first, window, tokens, TILING), holes_ptr, batch, padded)
        out, lse = flash.attend(
            queries, k_desc, v_desc, batch, kv_head, walk, log2_scale, TILING, softcap
        )
        row, valid = _locate(base, tokens - first, heads, TILING)
        if lse_ptr is not None:
            tl.store(lse_ptr + row, lse, valid)
        flash.store(local_ptr + row * TILING.dim, valid, out, TILING)
        tl.debug_barrier()
    if lists_ptr is not None:
        queries = fetch_tile(q, batch, head, first, tokens, TILING)
        own = block * kv_heads + kv_head
        count = slots if counts_ptr is None else tl.load(counts_ptr + own)
        end = tokens + 0 * flash.rows(TILING)
        chosen = flash.listed(lists_ptr + own * slots, count, end, tokens, TILING)
        chosen = without_keys(chosen, holes_ptr, batch, padded)
        out, lse = flash.attend(
            queries, k_desc, v_desc, batch, kv_head, chosen, log2_scale, TILING, softcap
        )
        row, valid = _locate(base, tokens - first, heads, TILING)

    if weights_ptr is not None:  # all the loads go first, so that they wait together
        local_weight = tl.load(weights_ptr + row, valid)
        compressed_weight = tl.load(weights_ptr + branch + row, valid)
        selected_weight = tl.load(weights_ptr + 2 * branch + row, valid)
        local = flash.fetch(local_ptr + row * TILING.dim, valid, TILING)  # [queries, width]
        if compressed_ptr is not None:
            own_row = compressed_ptr + (block * heads + head) * TILING.dim + 0 * row
            compressed = flash.fetch(own_row, valid, TILING)
    if lists_ptr is not None and lse_ptr is not None:
        tl.store(lse_ptr + LOCAL * branch + row, lse, valid)
        flash.store(local_ptr + (LOCAL * branch + row) * TILING.dim, valid, out, TILING)
    if weights_ptr is not None:
        mixed = local_weight.to(tl.float32)[:, None] * flash.arrive(local, TILING)
        if compressed_ptr is not None:
            mixed += compressed_weight.to(tl.float32)[:, None] * flash.arrive(compressed, TILING)
        if lists_ptr is not None:
            mixed += selected_weight.to(tl.float32)[:, None] * out
        flash.store(out_ptr + row * TILING.dim, valid, mixed, TILING)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    softcap: float | None = None,
    *,
    window: int | None = None,
    block_size: int | None = None,
    lists: Tensor | None = None,
    counts: Tensor | None = None,
    weights: Tensor | None = None,
    compressed: Tensor | None = None,
    branches: Tensor | None = None,
    keep: Tensor | None = None,
) -> None:
    """Write `out` from addressable q, k and v. Give a `window`, `lists`, or both with `weights`.

    Without `counts` every list is full. `branches` takes the unweighted outputs, for a backward.
    """
    batch, tokens, heads, dim = q.shape
    tiling = flash.forward_tiling(dim, block_size).with_holes(keep is not None)
    padded = flash.padded_tokens(tokens, block_size)
    forward_kernel(
        batch * heads * ceil_div(tokens, tiling.rows),
        tiling,
        q=view(q),
        k_desc=flash.describe(k, tiling),
        v_desc=flash.describe(v, tiling),
        lists_ptr=lists,
        counts_ptr=counts,
        holes_ptr=None if keep is None else flash.holes_of(keep, padded),
        weights_ptr=weights,
        compressed_ptr=compressed,
        out_ptr=out,
        branches_ptr=branches,
        lse_ptr=lse,
        batches=batch,
        tokens=tokens,
        padded=padded,
        heads=heads,
        kv_heads=k.shape[2],
        window=min(window or tokens, tokens),
        slots=0 if lists is None else lists.shape[-1],
        log2_scale=scale * LOG2_E,
        softcap=softcap,
        LOCAL=int(window is not None),
    )
