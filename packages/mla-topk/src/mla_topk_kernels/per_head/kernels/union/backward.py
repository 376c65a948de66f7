"""The backward over each group's union of keys. `groups` says what one program owns.

It keeps grad_q, and adds grad_v and grad_k to fp32 sums, in which each key of a head has one row.
Those adds make a gathered key cost a fifth to a half more than one in a contiguous tile. So the
queries whose unions are *crowded*, that is most of what they see, are left to `masked`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._shared import flash, tile_ops
from ...._shared.scoring import Scoring
from ...._shared.triton_tools.addressing import addressable, row_pointers
from ...._shared.triton_tools.counters import counter_at, draw_ticket, new_counters
from ...._shared.triton_tools.scoring import KernelScoring, for_kernel
from .. import config, masked
from ..key_sums import new_key_sums, rounded_keys
from ..primitives import log2_lse, view_of
from .groups import Groups, Own, own_rows, own_share, position_at, walk_of
from .lists import Union, unions


@triton.jit
def _statistics(
    own: Own, saved: tl.tuple, delta_ptr: tl.tensor, heads: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """Store delta, and return `grad_out` with the rows' lse in base 2 and delta."""
    VALUES: tl.constexpr = TILING.values
    out, grad_out, lse_ptr, grad_lse_ptr = saved
    token, head, real = own_rows(own, VALUES)
    row = token.to(tl.int64) * heads + head
    fetched = tile_ops.fetch(row_pointers(grad_out, 0 * heads, token, head), real, VALUES)
    outputs = tile_ops.fetch(row_pointers(out, 0 * heads, token, head), real, VALUES)
    # An empty row's output is zero, and its upstream gradient may be anything.
    delta = tl.sum(tl.where(outputs == 0, 0.0, fetched.to(tl.float32) * outputs), 1)
    poison = tile_ops.as_rows(tile_ops.nan_if_nonfinite(fetched), VALUES)
    delta = tile_ops.as_rows(delta, VALUES) - tl.load(grad_lse_ptr + row, real, 0.0)
    tl.store(delta_ptr + row, delta, real)
    lse = log2_lse(tl.load(lse_ptr + row, real, -float("inf")))
    return fetched, (lse + poison + 0 * delta, delta)


@tile_ops.Kernel
def union_backward_kernel(
    inputs: tl.tuple,  # the views of q, k and v
    union: Union,
    saved: tl.tuple,  # the forward's results and their gradients
    checksum_ptr: tl.tensor,
    counters_ptr: tl.tensor,  # None unless the sums must repeat
    results: tl.tuple,  # pointers
    slab_start: tl.int32,
    slab_end: tl.int32,
    capacity: tl.int32,
    queries: tl.int32,
    members: tl.int32,
    heads: tl.int32,
    kv_heads: tl.int32,
    keys: tl.int32,
    scoring: KernelScoring,
    TILING: tl.constexpr,
) -> None:
    TAIL: tl.constexpr = TILING.tail
    q, k, v = inputs
    grad_q_ptr, sums_ptr, delta_ptr = results
    program, at_once = tl.program_id(0), 1
    if counters_ptr is not None:  # a KV head's programs wait for each other, so all heads start
        program, at_once = draw_ticket(counters_ptr), kv_heads
    own = own_share(program, (slab_start, slab_end), (queries, members, heads, kv_heads), at_once)
    token, head, real = own_rows(own, TILING)
    tile = tile_ops.fetch_parts(row_pointers(q, 0 * heads, token, head), real, TILING)
    upstream, statistics = _statistics(own, saved, delta_ptr, heads, TILING)
    walk, place = walk_of(own, union, slab_start, capacity, checksum_ptr, TILING)
    counters: tl.tuple = ()
    if counters_ptr is not None:  # a KV head's first program waits for a counter that is complete
        before = own.turn * kv_heads + own.kv_head
        counters = counter_at(counters_ptr, before), counter_at(counters_ptr, before + kv_heads)
    sums = flash.KeySums(sums_ptr + own.kv_head.to(tl.int64) * keys * TILING.channels, counters)
    gathered = flash.GatheredKeys(k, v, own.kv_head)
    grad_q = flash.differentiate_gathered(
        tile, upstream, statistics, gathered, sums, walk, scoring, place, TILING
    )

    token, head, real = own_rows(own, TILING)
    grad_q_ptr += (token.to(tl.int64) * heads + head) * (TILING.dim + TILING.tail_dim)
    if TILING.tail_dim:
        grad_q, grad_tail = grad_q
        tile_ops.store(grad_q_ptr + TILING.dim, real, grad_tail * scoring.scale, TAIL)
    tile_ops.store(grad_q_ptr, real, grad_q * scoring.scale, TILING)  # [rows, width]


def _counters(programs: int, k: Tensor) -> Tensor | None:
    if not torch.are_deterministic_algorithms_enabled():
        return None
    counters = new_counters(k.shape[1] + programs, k.device)
    counters[1 : 1 + k.shape[1]] = flash.ALL_KEYS.value
    return counters


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    longest: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward, for queries that see up to `longest` keys. See `reference.backward`."""
    (keys, _, dim), dim_v = k.shape, v.shape[2]
    grad_out, q, k, v = map(addressable, (grad_out, q, k, v))  # once, for both schedules
    tiling = config.union_backward_tiling(dim, dim_v)
    groups, checksum = Groups.of(q, k, tiling), k.sum(dtype=torch.float32)
    grad_q, delta = q.new_empty(q.shape), lse.new_empty(lse.shape)
    sums, inputs = new_key_sums(k, tiling), tuple(map(view_of, (q, k, v)))
    saved = view_of(out), view_of(grad_out), lse.contiguous(), grad_lse.contiguous()
    leaves = config.leaves_crowded(groups.queries * indices.shape[1], longest, tiling)
    crowded = key_ranges.new_empty(key_ranges.shape) if leaves else None
    for slab, union in unions(
        indices, key_ranges, keys, groups.queries, tiling.step, crowded=crowded
    ):
        arguments = groups.arguments(q, k, slab, union)
        counters = _counters(arguments["programs"], k)
        union_backward_kernel(
            **arguments,
            tiling=tiling,
            inputs=inputs,
            saved=saved,
            checksum_ptr=checksum,
            counters_ptr=counters,
            results=(grad_q, sums, delta),
            keys=keys,
            scoring=for_kernel(scoring, position_at),
        )
    if crowded is not None:
        del union, arguments  # so that the masks can take their memory
        masked.add_backward(
            (grad_q, sums), grad_out, grad_lse, q, k, v, indices, crowded, out, lse, scoring
        )
    return grad_q, *rounded_keys(sums, k, v, scoring.scale, tiling), delta
