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
from .loads import TILE, Signature, index_at, kv_row

_WARPS = 4
_SLOTS_AT_ONCE = 512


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
            found = T.alloc_local((_SLOTS_AT_ONCE // 32,), "int32")
            first_tile = T.alloc_var("int32", init=2**30)
            end_tile = T.alloc_var("int32", init=0)
            if token < sig.tokens:
                start = T.clamp(key_ranges[token, 0], 0, keys)
                visible = T.clamp(key_ranges[token, 1], 0, keys) - start
                for run in T.serial(T.ceildiv(sig.topk, _SLOTS_AT_ONCE)):
                    for i in T.unroll(_SLOTS_AT_ONCE // 32):
                        found[i] = index_at(indices, token, run * _SLOTS_AT_ONCE + 32 * i + lane)
                    for i in T.unroll(_SLOTS_AT_ONCE // 32):
                        if kv_row(found[i], start, visible) >= 0:
                            tile = (run * _SLOTS_AT_ONCE + 32 * i) // TILE
                            first_tile = T.min(first_tile, tile)
                            end_tile = tile + 1
                end_tile = T.warp_reduce_max(end_tile)
                first_tile = T.warp_reduce_min(first_tile)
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
