"""The rings of shared memory through which the loops stream keys or queries."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...tile_ops import smem
from ..masks.ranges import AnyWalk, position
from ..operands import Keys, Queries


@gluon.jit
def allocate_keys(keys: Keys, TILING: tl.constexpr) -> tl.tuple:
    all_k = [smem.allocate(desc, TILING) for desc in keys.k_descs]
    return all_k, smem.allocate(keys.v_desc, TILING)


@gluon.jit
def _fill_keys(
    stages: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    step: tl.tensor,
    first: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Start copying a step's tiles, from token `first` on, if the walk has that step."""
    all_k, all_v, filled = stages
    stage, wanted = step % TILING.stages, step < walk.steps
    arrived = filled.index(stage)
    mbarrier.expect(arrived, TILING.stage_bytes, wanted)
    at = keys.batch, keys.k_head, first
    smem.start_tile(keys.k_descs, at, arrived, all_k, stage, wanted)
    at = keys.batch, keys.v_head, first
    smem.start_tile((keys.v_desc,), at, arrived, (all_v,), stage, wanted)


@gluon.jit
def open_keys(rings: tl.tuple, keys: Keys, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Return the stages, and start filling them for the walk's first steps."""
    stages = rings[0], rings[1], smem.open_barriers(TILING)
    for step in gl.static_range(tl.constexpr(TILING.stages - 1)):
        _fill_keys(stages, keys, walk, step, position(walk, step, TILING), TILING)
    return stages


@gluon.jit
def refill_keys(
    stages: tl.tuple,
    keys: Keys,
    walk: AnyWalk,
    step: tl.tensor,
    ahead: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Fill the stage that the previous step used, from token `ahead` on. See `smem`."""
    smem.barrier()
    _fill_keys(stages, keys, walk, step + TILING.stages - 1, ahead, TILING)
    smem.barrier()  # or the compiler would put one before the next step's products


@gluon.jit
def _fill_queries(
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
    smem.start_tile(queries.q_descs, at, arrived, q, stage, wanted)
    at = queries.grad_out_batch, queries.head, first
    smem.start_tile((queries.grad_out_desc,), at, arrived, (grad_out,), stage, wanted)
    smem.start_copy(desc, [queries.lse_at + first], arrived, lse.index(stage), wanted)
    smem.start_copy(desc, [queries.delta_at + first], arrived, delta.index(stage), wanted)


@gluon.jit
def open_queries(queries: Queries, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Return the stages, and start filling them for the walk's first steps."""
    layout: tl.constexpr = queries.statistics_desc.layout
    stages = (
        [smem.allocate(desc, TILING) for desc in queries.q_descs],
        smem.allocate(queries.grad_out_desc, TILING),
        gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout),  # lse
        gl.allocate_shared_memory(tl.float32, [TILING.stages, TILING.step], layout),  # delta
        smem.open_barriers(TILING),
    )
    for step in gl.static_range(tl.constexpr(TILING.stages - 1)):
        _fill_queries(stages, queries, walk, step, position(walk, step, TILING), TILING)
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
    """Fill the stage that the previous step used, from token `ahead` on. See `smem`."""
    smem.barrier()
    _fill_queries(stages, queries, walk, step + TILING.stages - 1, ahead, TILING)
    smem.barrier()  # or the compiler would put one before the next step's products
