"""The queries' side of the backward, and the statistics `[B,H,2,padded_tokens]` that it reads.

A head's statistics are each query's lse in base 2, then its delta: grad_out·out, less the gradient
of lse. They need only be set for the queries that some key's walk counts. Under a `Marked` walk,
delta must be finite in every tile, and a NaN belongs in lse instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..triton_tools.addressing import load_tile
from ..triton_tools.softmax import LN_2
from . import ring
from .registers import finite
from .walk import AnyWalk, position


class Queries(NamedTuple):
    """One head's queries and what goes with them.

    q and grad_out must be finite where masked, unless the walk is `Marked` and says otherwise.
    """

    q_descs: tl.tuple  # one, and another for any tail
    grad_out_desc: tl.tensor_descriptor
    statistics_desc: tl.tensor_descriptor
    batch: tl.tensor
    grad_out_batch: tl.tensor
    head: tl.tensor
    lse_at: tl.tensor  # where the head's lse starts in the statistics
    delta_at: tl.tensor
    sums_ptr: tl.tensor  # the head's grad_q
    tail_sums_ptr: tl.tensor  # a tail's sums follow all the rows of the first part


@triton.jit
def locate_queries(
    descs: tl.tuple,
    sums_ptr: tl.tensor,
    batch: tl.tensor,
    grad_out_batch: tl.tensor,
    head: tl.tensor,
    padded: tl.tensor,
    TILING: tl.constexpr,
) -> Queries:
    """`descs` describe q, grad_out and the statistics. `sums_ptr` points at the batch's first head.

    grad_out and the statistics may hold several batches for each of q's, one for each softmax.
    """
    q_descs, grad_out_desc, statistics_desc = descs
    if TILING.tail_dim == 0:
        q_descs = (q_descs,)
    lse_at = (grad_out_batch * q_descs[0].shape[1] + head) * 2 * padded
    sums_ptr += head.to(tl.int64) * padded * (TILING.width + TILING.tail_width)
    return Queries(
        q_descs,
        grad_out_desc,
        statistics_desc,
        batch,
        grad_out_batch,
        head,
        lse_at,
        lse_at + padded,
        sums_ptr,
        sums_ptr + padded.to(tl.int64) * TILING.width,
    )


@triton.jit
def store_statistics(
    ptr: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    padded: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
) -> None:
    """Store a tile's statistics, from lse in natural log. `head` counts through all batches."""
    ptr += head.to(tl.int64) * 2 * padded
    tl.store(ptr + token, lse * (1 / LN_2))
    tl.store(ptr + padded + token, delta)


@triton.jit
def load_statistics(
    ptr: tl.tensor, head: tl.tensor, token: tl.tensor, padded: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Read lse and delta back, for a program that owns the queries."""
    ptr += head.to(tl.int64) * 2 * padded
    return tl.load(ptr + token, valid, 0.0), tl.load(ptr + padded + token, valid, 0.0)


@triton.jit
def load_queries(queries: Queries, first: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """In Triton, the tiles of q's parts and of grad_out from token `first` on, lse and delta."""
    q: tl.tuple = (load_tile(queries.q_descs[0], queries.batch, queries.head, first, 0),)
    if TILING.tail_dim:
        q = q[0], load_tile(queries.q_descs[1], queries.batch, queries.head, first, TILING.width)
    grad_out = load_tile(queries.grad_out_desc, queries.grad_out_batch, queries.head, first, 0)
    if TILING.marked:
        q, grad_out = [finite(part) for part in q], finite(grad_out)
    lse = queries.statistics_desc.load([queries.lse_at + first])
    return q, grad_out, lse, queries.statistics_desc.load([queries.delta_at + first])


@gluon.jit
def _fill(
    stages: tl.tuple,
    queries: Queries,
    walk: AnyWalk,
    step: tl.tensor,
    first: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Start copying a step's tiles, from token `first` on, if the walk has that step."""
    q, grad_out, lse, delta, filled = stages
    stage, wanted = step % TILING.stages, step < walk.steps
    arrived, desc = filled.index(stage), queries.statistics_desc
    mbarrier.expect(arrived, TILING.stage_bytes + 2 * desc.block_type.nbytes, wanted)
    at = queries.batch, queries.head, first
    ring.start_tile(queries.q_descs, at, arrived, q, stage, wanted)
    at = queries.grad_out_batch, queries.head, first
    ring.start_tile((queries.grad_out_desc,), at, arrived, (grad_out,), stage, wanted)
    ring.start_copy(desc, [queries.lse_at + first], arrived, lse.index(stage), wanted)
    ring.start_copy(desc, [queries.delta_at + first], arrived, delta.index(stage), wanted)


@gluon.jit
def open_queries(queries: Queries, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Return the stages, and start filling them for the walk's first steps."""
    layout: tl.constexpr = queries.statistics_desc.layout
    stages = (
        [ring.allocate(desc, TILING) for desc in queries.q_descs],
        ring.allocate(queries.grad_out_desc, TILING),
        gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout),  # lse
        gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout),  # delta
        ring.open_barriers(TILING),
    )
    for step in gl.static_range(tl.constexpr(TILING.stages - 1)):
        _fill(stages, queries, walk, step, position(walk, step, TILING), TILING)
    return stages


@gluon.jit
def refill_queries(
    stages: tl.tuple,
    queries: Queries,
    walk: AnyWalk,
    step: tl.tensor,
    ahead: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Fill the stage that the previous step used, from token `ahead` on. See `ring`."""
    ring.barrier()
    _fill(stages, queries, walk, step + TILING.stages - 1, ahead, TILING)
    ring.barrier()  # or the compiler would put one before the next step's products
