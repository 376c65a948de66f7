"""The forward over each group's union of keys. `groups` says what one program owns.

Where no second program shares the multiprocessor and hides the gathering, it leaves the queries
with crowded unions to `masked`, as `backward` does.
"""

import triton.language as tl
from torch import Tensor

from ...._shared import flash, tile_ops
from ...._shared.scoring import Scoring
from ...._shared.triton_tools.addressing import addressable, row_pointers
from ...._shared.triton_tools.scoring import KernelScoring, for_kernel
from .. import config, masked
from ..primitives import new_results, view_of, with_sink
from .groups import Groups, own_rows, own_share, position_at, walk_of
from .lists import Union, unions


@tile_ops.Kernel
def union_forward_kernel(
    inputs: tl.tuple,  # the views of q, k and v
    union: Union,
    given: tl.tuple,  # pointers
    results: tl.tuple,  # pointers
    slab_start: tl.int32,
    slab_end: tl.int32,
    capacity: tl.int32,
    queries: tl.int32,
    members: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    sinks: tl.int32,
    scoring: KernelScoring,
    TILING: tl.constexpr,
) -> None:
    VALUES: tl.constexpr = TILING.values
    q, k, v = inputs
    checksum_ptr, sink_ptr = given
    out_ptr, lse_ptr = results
    sizes = queries, members, heads, kv_heads
    own = own_share(tl.program_id(0), (slab_start, slab_end), sizes, 1)
    token, head, real = own_rows(own, TILING)
    tile = tile_ops.fetch_parts(row_pointers(q, 0 * heads, token, head), real, TILING)
    walk, place = walk_of(own, union, slab_start, capacity, checksum_ptr, TILING)
    out, lse = flash.attend(
        tile, flash.GatheredKeys(k, v, own.kv_head), walk, scoring, place, TILING
    )

    token, head, real = own_rows(own, VALUES)
    out, lse = with_sink(out, lse, tl.load(sink_ptr + head, head < sinks, -float("inf")))
    row = token.to(tl.int64) * heads + head
    tile_ops.store(out_ptr + row * VALUES.dim, real, out, VALUES)  # [rows, Dv]
    tl.store(lse_ptr + row, lse, real)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    scoring: Scoring,
    longest: int,
) -> tuple[Tensor, Tensor]:
    """Launch the forward, for queries that see up to `longest` keys. See `reference.forward`."""
    q, k, v = map(addressable, (q, k, v))  # once, for both schedules
    tiling = config.union_forward_tiling(q.shape[2], v.shape[2])
    out, lse, checksum = begun = new_results(q, v)
    groups, inputs = Groups.of(q, k, tiling), tuple(map(view_of, (q, k, v)))
    given = checksum, lse if sink is None else sink.contiguous()
    leaves = config.leaves_crowded(groups.queries * indices.shape[1], longest, tiling)
    crowded = key_ranges.new_empty(key_ranges.shape) if leaves and tiling.tail_dim else None
    for slab, union in unions(
        indices, key_ranges, len(k), groups.queries, tiling.step, check=True, crowded=crowded
    ):
        union_forward_kernel(
            **groups.arguments(q, k, slab, union),
            tiling=tiling,
            inputs=inputs,
            given=given,
            results=(out, lse),
            sinks=0 if sink is None else len(sink),
            scoring=for_kernel(scoring, position_at),
        )
    if crowded is not None:
        del union  # so that the masks can take its memory
        masked.forward(q, k, v, indices, crowded, sink, scoring, begun)
    return out, lse
