"""A pass over the indices that tells each query which of its tiles to visit.

One warp owns one query. It writes `(start, visible, first_tile, end_tile)`: the clamped key range
and the span of tiles that hold a valid index. Every warp group of the other kernels then knows
its loop count up front, and the padding at either end of a row costs nothing.
"""

from typing import Any

import tilelang.language as T
from torch import Tensor

from .. import tilelang_tools as tools
from ..tilelang_tools import packed
from .loads import TILE, Buffer, Expr, Signature, index_at

_WARPS = 4
_SLOTS_AT_ONCE = 512


@T.macro
def find_tiles(
    indices: Buffer, token: Expr, visible: Expr, first_run: Expr, warps: int
) -> tuple[Expr, Expr]:
    """The span of tiles with a valid index, in the runs of a row that one of `warps` scans."""
    found = T.alloc_local((_SLOTS_AT_ONCE // 32,), "int32")
    first_tile = T.alloc_var("int32", init=2**30)
    end_tile = T.alloc_var("int32", init=0)
    for turn in T.serial(T.ceildiv(indices.shape[1], warps * _SLOTS_AT_ONCE)):
        first_slot = (first_run + turn * warps) * _SLOTS_AT_ONCE
        for i in T.unroll(_SLOTS_AT_ONCE // 32):
            found[i] = index_at(indices, token, first_slot + 32 * i + T.get_thread_binding() % 32)
        for i in T.unroll(_SLOTS_AT_ONCE // 32):
            if T.And(found[i] >= 0, found[i] < visible):
                first_tile = T.min(first_tile, (first_slot + 32 * i) // TILE)
                end_tile = (first_slot + 32 * i) // TILE + 1
    first_tile = T.warp_reduce_min(first_tile)
    end_tile = T.warp_reduce_max(end_tile)
    return first_tile, end_tile


def plan_kernel() -> Any:
    sig = Signature("float16", 8, 8)

    @T.prim_func
    def plan_tiles(
        indices: sig.indices,
        key_ranges: T.Tensor((sig.tokens, 2), "int32"),
        plan: sig.plan,
        keys: T.int32,
    ) -> None:
        with T.Kernel(T.ceildiv(sig.tokens, _WARPS), threads=32 * _WARPS) as program:
            token, lane = (
                program * _WARPS + T.get_thread_binding() // 32,
                T.get_thread_binding() % 32,
            )
            if token < sig.tokens:
                start = T.clamp(key_ranges[token, 0], 0, keys)
                visible = T.clamp(key_ranges[token, 1], 0, keys) - start
                first_tile, end_tile = find_tiles(indices, token, visible, 0, 1)
                if lane == 0:
                    plan[token, 0] = start
                    plan[token, 1] = visible
                    plan[token, 2] = T.min(first_tile, end_tile)
                    plan[token, 3] = end_tile

    return plan_tiles


def make_plan(indices: Tensor, key_ranges: Tensor, keys: int, gpu: tools.Gpu) -> Tensor:
    """Return int32 `[T,4]`. `keys` is the number of kv rows."""
    plan = indices.new_empty(len(indices), 4)
    tools.build(plan_kernel, gpu)(indices, packed(key_ranges), plan, keys)
    return plan
