"""The keys' side of the loops in which a program owns queries, and the ring that streams it."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..triton_tools.addressing import load_tile
from . import ring
from .walk import AnyWalk, position


class Keys(NamedTuple):
    """One head's keys and values."""

    k_descs: tl.tuple  # one, and another for any tail
    v_desc: tl.tensor_descriptor
    batch: tl.tensor
    k_head: tl.tensor
    v_head: tl.tensor


@triton.jit
def load_keys(keys: Keys, first: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """In Triton, the tiles of k's parts and of v from token `first` on."""
    k: tl.tuple = (load_tile(keys.k_descs[0], keys.batch, keys.k_head, first, 0),)
    if TILING.tail_dim:
        k = k[0], load_tile(keys.k_descs[1], keys.batch, keys.k_head, first, TILING.width)
    return k, load_tile(keys.v_desc, keys.batch, keys.v_head, first, 0)


@gluon.jit
def allocate_keys(keys: Keys, TILING: tl.constexpr) -> tl.tuple:
    all_k = [ring.allocate(desc, TILING) for desc in keys.k_descs]
    return all_k, ring.allocate(keys.v_desc, TILING)


@gluon.jit
def _fill(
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
    ring.start_tile(keys.k_descs, at, arrived, all_k, stage, wanted)
    at = keys.batch, keys.v_head, first
    ring.start_tile((keys.v_desc,), at, arrived, (all_v,), stage, wanted)


@gluon.jit
def open_keys(rings: tl.tuple, keys: Keys, walk: AnyWalk, TILING: tl.constexpr) -> tl.tuple:
    """Return the stages, and start filling them for the walk's first steps."""
    stages = rings[0], rings[1], ring.open_barriers(TILING)
    for step in gl.static_range(tl.constexpr(TILING.stages - 1)):
        _fill(stages, keys, walk, step, position(walk, step, TILING), TILING)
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
    """Fill the stage that the previous step used, from token `ahead` on. See `ring`."""
    ring.barrier()
    _fill(stages, keys, walk, step + TILING.stages - 1, ahead, TILING)
    ring.barrier()  # or the compiler would put one before the next step's products
