"""The forward under a mask. One program owns a tile of one head's queries, the last tile first."""

import triton.language as tl
from torch import Tensor

from ...._shared import flash, tile_ops
from ...._shared.runtime.sizes import ceil_div
from ...._shared.scoring import Scoring
from ...._shared.triton_tools.addressing import View, row_pointers
from ...._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
)
from .. import config
from ..primitives import as_batch, load_range, new_results, view_of, with_sink
from .mask import Mask, masks, position_at, walk_of


@tile_ops.Kernel
def topk_forward_kernel(
    q: View,
    k_desc: tl.tensor_descriptor,
    k_tail_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    mask: Mask,
    checksum_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    results: tl.tuple,  # pointers
    slab_start: tl.int32,
    slab_end: tl.int32,
    columns: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    sinks: tl.int32,
    at_once: tl.int32,
    scoring: KernelScoring,
    FILL: tl.constexpr,  # whether the queries that see no key get their results too
    TILING: tl.constexpr,
) -> None:
    out_ptr, lse_ptr = results
    VALUES: tl.constexpr = TILING.values
    tiles = tl.cdiv(slab_end - slab_start, TILING.rows)
    head, turn = tile_ops.take_turns(tiles, heads, at_once)
    tile, batch = tiles - 1 - turn, 0 * head
    first = slab_start + tile * TILING.rows
    if not FILL:  # noqa: SIM102 (the outer condition is decided when compiling)
        if tl.load(mask.counts + tile) == 0:
            return

    token = first + tile_ops.rows(TILING)
    queries = tile_ops.fetch_parts(row_pointers(q, batch, token, head), token < slab_end, TILING)
    walk = walk_of(mask, tile, columns, checksum_ptr, TILING)
    kv_head = head // (heads // kv_heads)
    k_descs = (k_desc, k_tail_desc) if TILING.tail_dim else (k_desc,)
    keys = flash.Keys(k_descs, v_desc, batch, kv_head, kv_head)
    place = flash.Place(head, first, (mask.key_ranges, slab_end), ())
    out, lse = flash.attend(queries, keys, walk, scoring, place, TILING)

    out, lse = with_sink(out, lse, tl.load(sink_ptr + head, head < sinks, -float("inf")))
    token = first + tile_ops.rows(VALUES)
    row, real = token.to(tl.int64) * heads + head, token < slab_end
    if not FILL:
        start, end = load_range(mask.key_ranges, token, real)
        real = start < end
    tile_ops.store(out_ptr + row * VALUES.dim, real, out, VALUES)  # [queries, Dv]
    tl.store(lse_ptr + row, lse, real)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor | None,
    key_ranges: Tensor,
    sink: Tensor | None,
    scoring: Scoring,
    begun: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Launch the forward. See `reference.forward`.

    Given `begun`, from `new_results`, it writes into that, and skips the queries that see no key.
    """
    (_, heads, dim), (keys, kv_heads, dim_v) = q.shape, v.shape
    tiling = config.forward_tiling(dim, dim_v)
    out, lse, checksum = begun or new_results(q, v)
    k = as_batch(k)
    inputs = {
        "q": view_of(q),
        "k_desc": tile_ops.describe(k, tiling),
        "k_tail_desc": tile_ops.describe_tail(k, tiling),
        "v_desc": tile_ops.describe(as_batch(v), tiling.values),
        "checksum_ptr": checksum,
        "sink_ptr": lse if sink is None else sink.contiguous(),
    }
    for slab, mask in masks(indices, key_ranges, keys, tiling, of_keys=False):
        topk_forward_kernel(
            heads * ceil_div(len(slab), tiling.rows),
            tiling,
            **inputs,
            mask=mask,
            results=(out, lse),
            slab_start=slab.start,
            slab_end=slab.stop,
            columns=mask.entries.shape[1],
            heads=heads,
            kv_heads=kv_heads,
            sinks=0 if sink is None else heads,
            at_once=heads // kv_heads * config.heads_at_once(keys, tiling),
            scoring=for_kernel(scoring, position_at),
            FILL=begun is None,
        )
    return out, lse
