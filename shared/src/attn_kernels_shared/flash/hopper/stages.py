"""The rings of shared memory through which the loops stream keys or queries."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...tile_ops import smem
from ...triton_tools.addressing import View, row_pointers
from ..fp8 import values_at
from ..masks.gathered import listed_keys
from ..masks.ranges import AnyWalk, position
from ..operands import AnyKeys, Queries


@gluon.jit
def _allocate_rows(
    x: View, WIDTH: tl.constexpr, TILING: tl.constexpr
) -> gl.shared_memory_descriptor:
    shape: tl.constexpr = [TILING.stages, TILING.step, WIDTH]
    return gl.allocate_shared_memory(x.ptr.dtype.element_ty, shape, smem.operand_layout(WIDTH))


@gluon.jit
def allocate_keys(keys: AnyKeys, TILING: tl.constexpr) -> tl.tuple:
    if TILING.gathered:
        all_k: tl.tuple = (_allocate_rows(keys.k, TILING.width, TILING),)
        if TILING.tail_dim:
            all_k = all_k[0], _allocate_rows(keys.k, TILING.tail_width, TILING)
        return all_k, _allocate_rows(keys.v, TILING.values.width, TILING)
    else:
        all_k = [smem.allocate(desc, TILING) for desc in keys.k_descs]
        return all_k, smem.allocate(keys.v_desc, TILING)


@gluon.jit
def source_of(walk: AnyWalk, step: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """What `fill_keys` copies for a step: its first token, or if it gathers, each of its tokens."""
    if TILING.gathered:
        slot = gl.arange(0, TILING.step, gl.SliceLayout(1, smem.copy_layout(TILING.warps)))
        return listed_keys(walk, step, slot, TILING)
    else:
        return position(walk, step, TILING)


@gluon.jit
def fill_keys(
    stages: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    step: tl.tensor,
    source: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Start copying a step's tiles from their `source_of`, if the walk has that step."""
    all_k, all_v, filled = stages
    stage, wanted = step % TILING.stages, step < walk.steps
    arrived = filled.index(stage)
    if not TILING.gathered:
        mbarrier.expect(arrived, TILING.stage_bytes, wanted)
        at = keys.batch, keys.k_head, source
        smem.start_tile(keys.k_descs, at, arrived, all_k, stage, wanted)
        at = keys.batch, keys.v_head, values_at(source, TILING) if TILING.fp8 else source
        smem.start_tile((keys.v_desc,), at, arrived, (all_v,), stage, wanted)
    elif wanted:
        k_ptrs = row_pointers(keys.k, 0 * keys.head, source, keys.head)
        v_ptrs = row_pointers(keys.v, 0 * keys.head, source, keys.head)
        smem.start_rows(all_k[0].index(stage), k_ptrs, TILING.dim)
        if TILING.tail_dim:
            smem.start_rows(all_k[1].index(stage), k_ptrs + TILING.dim, TILING.tail_dim)
        smem.start_rows(all_v.index(stage), v_ptrs, TILING.values.dim)
        smem.arrive_after_rows(arrived)


@gluon.jit
def open_keys(rings: tl.tuple, keys: AnyKeys, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Return the stages, and start filling all but one for the walk's first steps."""
    stages = rings[0], rings[1], smem.open_barriers(TILING)
    if TILING.gathered:
        smem.barrier()  # every thread uses the barriers, which one has set up
    for step in gl.static_range(tl.constexpr(TILING.stages - 1)):
        fill_keys(stages, keys, walk, step, source_of(walk, step, TILING), TILING)
    return stages


@gluon.jit
def refill_keys(
    stages: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    step: tl.tensor,
    ahead: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Fill the stage that the previous step used, from the source `ahead`. See `smem`."""
    smem.barrier()
    fill_keys(stages, keys, walk, step + TILING.stages - 1, ahead, TILING)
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
