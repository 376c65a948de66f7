"""The forward on Hopper, for 512 value channels and more than 32 heads.

A program stays on its multiprocessor and takes (query, 64 heads) items in turn, so that the next
item's loads overlap this one's last products. Three warp groups share the work:

    left     scores a tile, does the softmax, and accumulates value channels 0 to 255
    right    accumulates channels 256 to 511 from the probabilities that left hands over
    loader   gathers kv tiles into two stages, and q

One group's registers hold only half of the [64, 512] output, and shared memory holds only q and
two tiles. Right holds its product back until the next tile is scored, so that the tensor cores
have work during the softmax. Each half of a stage is therefore freed and refilled on its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from .._shared.gathering import fragments
from .._shared.gathering.loads import (
    CHUNK,
    GROUP,
    PRELUDE,
    TILE,
    Buffer,
    Expr,
    Signature,
    gather,
    load_heads,
    read_indices,
    resolve_rows,
    share_rows,
    split_item,
    swizzle,
    thread_in_group,
)
from .primitives import NO_SCORE, output_scale, sink_of, store_statistics

HEADS = 64
_HALF = 256
_VALUES = 512

# The softmax's shift may lag this far behind a row's maximum, in base 2, before the accumulators
# are rescaled. Probabilities then stay under 256, which fp16 holds.
_SLACK = 8.0


@dataclass
class Shared:
    """Shared memory, and the barriers that guard it."""

    queries: Buffer
    keys: Buffer
    tile_rows: Buffer
    p: Buffer
    row_factor: Buffer
    queries_ready: Buffer
    queries_free: Buffer
    left_ready: Buffer
    left_free: Buffer
    right_ready: Buffer
    right_free: Buffer
    p_ready: Buffer  # also after an item's last tile, for the final factor alone
    p_free: Buffer
    right_turn: Buffer


@dataclass
class Softmax:
    """The left group's registers."""

    total: Buffer
    scores: Buffer
    p: Buffer
    rows: Buffer  # two of the tile's kv rows
    row_max: Buffer  # this and `row_sum` cover only a lane's own columns, until the item ends
    shift: Buffer
    row_sum: Buffer
    of_tile: Buffer
    factor: Buffer


@T.macro
def score(
    shared: Shared, scores: Buffer, tile: Expr, first: int, end: int, clear: bool = False
) -> None:
    """Start some channels' share of the scores. `tile` counts all of this program's tiles."""
    # Unrolled, the compiler would keep every step's descriptors in registers, and spill.
    for chunk in T.unroll(first // CHUNK, end // CHUNK, unroll_factor=1):
        T.wgmma_gemm(
            shared.queries[:, chunk * CHUNK : (chunk + 1) * CHUNK],
            shared.keys[tile & 1, :, chunk * CHUNK : (chunk + 1) * CHUNK],
            scores,
            transpose_B=True,
            clear_accum=chunk == first // CHUNK if clear else False,
        )


@T.macro
def score_left(shared: Shared, own: Softmax, tile: Expr, dim: int) -> None:
    """Start a tile's scores: the left channels, and those that are no value."""
    T.barrier_wait(shared.left_ready[tile & 1], (tile >> 1) & 1)
    T.fence_proxy_async()
    for i in T.vectorized(2):
        own.rows[i] = shared.tile_rows[tile & 1, thread_in_group() % 32 * 2 + i]
    score(shared, own.scores, tile, 0, _HALF, clear=True)
    if dim > _VALUES:
        score(shared, own.scores, tile, _VALUES, dim)


@T.macro
def score_right(shared: Shared, scores: Buffer, tile: Expr) -> None:
    T.barrier_wait(shared.right_ready[tile & 1], (tile >> 1) & 1)
    T.fence_proxy_async()
    score(shared, scores, tile, _HALF, _VALUES)


@T.macro
def absorb(shared: Shared, own: Softmax, tile: Expr, turn: Expr, log2_scale: Expr) -> None:
    """Fold a tile's scores into the softmax, start its left product, and hand P over.

    The tensor cores wait for this, so what is seldom needed stands behind a vote of the warp.
    """
    T.warpgroup_fence_operand(own.scores, num_regs=32)
    T.warpgroup_fence_operand(own.total, num_regs=128)
    if T.any_sync(T.min(own.rows[0], own.rows[1]) < 0) != 0:
        for h, s in T.Parallel(HEADS, TILE):
            ignored = shared.tile_rows[tile & 1, s] < 0
            own.scores[h, s] = T.Select(ignored, -T.infinity("float32"), own.scores[h, s])
    fragments.within_lane(own.of_tile, own.scores, summed=False)
    for h in T.Parallel(HEADS):
        own.row_max[h] = T.max(own.row_max[h], own.of_tile[h] * log2_scale)
        own.of_tile[h] = own.row_max[h] - own.shift[h] - _SLACK
        own.factor[h] = 1.0
    if fragments.any_positive(own.of_tile):
        fragments.across_lanes(own.row_max, summed=False)
        for h in T.Parallel(HEADS):
            own.factor[h] = T.exp2(own.shift[h] - own.row_max[h])
            own.shift[h] = own.row_max[h]
        fragments.rescale(own.total, own.factor)
    for h, s in T.Parallel(HEADS, TILE):
        # Rounded as the maximum was. Fused with the subtraction, a huge one would not cancel.
        own.scores[h, s] = T.exp2(T.ieee_mul(own.scores[h, s], log2_scale) - own.shift[h])
    T.copy(own.scores, own.p)
    T.wgmma_gemm(own.p, shared.keys[tile & 1, :, :_HALF], own.total)

    T.barrier_wait(shared.p_free, (tile + turn + 1) & 1)
    T.copy(own.p, shared.p)
    T.copy(own.factor, shared.row_factor)
    fragments.within_lane(own.of_tile, own.scores, summed=True)
    for h in T.Parallel(HEADS):
        own.row_sum[h] = own.row_sum[h] * own.factor[h] + own.of_tile[h]
    T.fence_proxy_async()
    T.barrier_arrive(shared.p_ready)


@T.macro
def take_factor(shared: Shared, total: Buffer, tile: Expr, turn: Expr) -> None:
    """Wait for left's next hand-over, and rescale right's accumulator by it."""
    factor = T.alloc_local((2,), "float32")
    T.barrier_wait(shared.p_ready, (tile + turn) & 1)
    for half in T.unroll(2):
        factor[half] = shared.row_factor[fragments.row_of(half)]
    fragments.rescale(total, factor)


@T.macro
def load_tile(shared: Shared, kv: Buffer, rows: Buffer, tile: Expr, dim: int) -> None:
    stage, freed = tile & 1, ((tile >> 1) + 1) & 1
    T.barrier_wait(shared.left_free[stage], freed)
    share_rows(shared.tile_rows, stage, rows)
    T.barrier_arrive(shared.left_ready[stage])
    gather(shared.keys, stage, kv, rows, first=0, chunks=4)
    if dim > _VALUES:
        gather(shared.keys, stage, kv, rows, first=8, chunks=1, place=8)
    T.cp_async_barrier_noinc(shared.left_ready[stage])
    T.barrier_wait(shared.right_free[stage], freed)
    gather(shared.keys, stage, kv, rows, first=4, chunks=4, place=4)
    T.cp_async_barrier_noinc(shared.right_ready[stage])


def _dealt(items: Expr, program: Expr, programs: Expr, turn: Expr) -> Expr:
    """Items are dealt out from the last, back and forth, so that causal rows even out."""
    return items - 1 - turn * programs - T.Select((turn & 1) == 0, program, programs - 1 - program)


def forward_hopper_kernel(dtype: str, dim: int) -> Any:
    sig = Signature(dtype, dim, _VALUES)

    @T.prim_func
    def mla_forward_hopper(
        q: sig.q,
        kv: sig.kv,
        indices: sig.indices,
        plan: sig.plan,
        sink: T.Tensor((T.dynamic("sinks"),), "float32"),
        out: sig.out,
        lse: sig.per_head,
        keys_lse: sig.per_head,
        max_logits: sig.per_head,
        log2_scale: T.float32,
        programs: T.int32,
    ) -> None:
        with T.Kernel(programs, threads=3 * GROUP, prelude=PRELUDE) as program:
            queries = T.alloc_shared((HEADS, dim), dtype)
            keys = T.alloc_shared((2, TILE, dim), dtype)
            tile_rows = T.alloc_shared((2, TILE), "int32")
            p = T.alloc_shared((HEADS, TILE), dtype)
            row_factor = T.alloc_shared((HEADS,), "float32")
            swizzle(queries, keys, p)
            shared = Shared(
                queries,
                keys,
                tile_rows,
                p,
                row_factor,
                queries_ready=T.alloc_barrier(GROUP),
                queries_free=T.alloc_barrier(GROUP),
                left_ready=T.alloc_barrier([2 * GROUP] * 2),  # the copies, and `tile_rows`
                left_free=T.alloc_barrier([GROUP] * 2),
                right_ready=T.alloc_barrier([GROUP] * 2),
                right_free=T.alloc_barrier([GROUP] * 2),
                p_ready=T.alloc_barrier(GROUP),
                p_free=T.alloc_barrier(GROUP),
                right_turn=T.alloc_barrier(GROUP),
            )
            items = sig.tokens * T.ceildiv(sig.heads, HEADS)
            item_at = partial(_dealt, items, program, programs)
            turns = T.alloc_var("int32", init=T.truncdiv(items, programs))
            turns += T.Select(item_at(turns) >= 0, 1, 0)
            tile = T.alloc_var("int32", init=0)

            if T.get_thread_binding() < GROUP:
                T.set_max_nreg(240, 1)
                own = Softmax(
                    total=T.alloc_fragment((HEADS, _HALF), "float32"),
                    scores=T.alloc_fragment((HEADS, TILE), "float32"),
                    p=T.alloc_fragment((HEADS, TILE), dtype),
                    rows=T.alloc_local((2,), "int32"),
                    row_max=T.alloc_fragment((HEADS,), "float32"),
                    shift=T.alloc_fragment((HEADS,), "float32"),
                    row_sum=T.alloc_fragment((HEADS,), "float32"),
                    of_tile=T.alloc_fragment((HEADS,), "float32"),
                    factor=T.alloc_fragment((HEADS,), "float32"),
                )
                head_sink = T.alloc_fragment((HEADS,), "float32")
                for turn in T.serial(turns):
                    token, first_head = split_item(item_at(turn), sig.heads, HEADS)
                    tiles = plan[token, 3] - plan[token, 2]
                    for h in T.Parallel(HEADS):
                        head_sink[h] = sink_of(sink, first_head + h)
                    T.clear(own.total)
                    T.clear(own.row_sum)
                    T.fill(own.row_max, NO_SCORE)
                    T.fill(own.shift, NO_SCORE)
                    T.barrier_wait(shared.queries_ready, turn & 1)
                    if tiles == 0:
                        T.barrier_arrive(shared.queries_free)
                    else:
                        score_left(shared, own, tile, dim)
                        score_right(shared, own.scores, tile)
                        T.wait_wgmma(0)
                        for _ in T.serial(tiles - 1):
                            absorb(shared, own, tile, turn, log2_scale)
                            score_left(shared, own, tile + 1, dim)
                            T.wait_wgmma((dim - _HALF) // CHUNK)  # for the left product alone
                            T.barrier_arrive(shared.left_free[tile & 1])
                            score_right(shared, own.scores, tile + 1)
                            T.barrier_arrive(shared.right_turn)
                            T.wait_wgmma(0)
                            tile += 1
                        T.barrier_arrive(shared.queries_free)
                        absorb(shared, own, tile, turn, log2_scale)
                        T.barrier_arrive(shared.right_turn)
                        T.wait_wgmma(0)
                        T.warpgroup_fence_operand(own.total, num_regs=128)
                        T.barrier_arrive(shared.left_free[tile & 1])
                        tile += 1

                    fragments.across_lanes(own.row_max, summed=False)
                    fragments.across_lanes(own.row_sum, summed=True)
                    for h in T.Parallel(HEADS):
                        own.factor[h] = output_scale(own.shift[h], own.row_sum[h], head_sink[h])
                    for h in T.Parallel(HEADS):
                        statistics = own.row_max[h], own.shift[h], own.row_sum[h]
                        results = lse, keys_lse, max_logits
                        store_statistics(*results, token, first_head + h, head_sink[h], *statistics)
                    T.barrier_wait(shared.p_free, (tile + turn + 1) & 1)
                    T.copy(own.factor, row_factor)
                    T.barrier_arrive(shared.p_ready)
                    fragments.rescale(own.total, own.factor)
                    fragments.store(out, token, first_head, 0, own.total)

            elif T.get_thread_binding() < 2 * GROUP:
                T.set_max_nreg(184, 1)
                total = T.alloc_fragment((HEADS, _HALF), "float32")
                for turn in T.serial(turns):
                    token, first_head = split_item(item_at(turn), sig.heads, HEADS)
                    tiles = plan[token, 3] - plan[token, 2]
                    T.clear(total)
                    for _ in T.serial(tiles):
                        take_factor(shared, total, tile, turn)
                        T.barrier_wait(shared.right_turn, tile & 1)
                        T.wgmma_gemm(p, keys[tile & 1, :, _HALF:_VALUES], total)
                        T.wait_wgmma(0)
                        T.warpgroup_fence_operand(total, num_regs=128)
                        T.barrier_arrive(shared.right_free[tile & 1])
                        T.barrier_arrive(shared.p_free)
                        tile += 1
                    take_factor(shared, total, tile, turn)
                    T.barrier_arrive(shared.p_free)
                    fragments.store(out, token, first_head, _HALF, total)

            else:
                T.set_max_nreg(80, 0)
                ahead, rows = T.alloc_local((4,), "int32"), T.alloc_local((4,), "int32")
                for turn in T.serial(turns):
                    token, first_head = split_item(item_at(turn), sig.heads, HEADS)
                    start, visible, first_tile = plan[token, 0], plan[token, 1], plan[token, 2]
                    tiles = plan[token, 3] - first_tile
                    if thread_in_group() == 0:
                        fragments.prefetch(q, token, first_head)
                    read_indices(ahead, indices, token, first_tile)
                    for step in T.serial(T.max(tiles, 1)):
                        if step < tiles:
                            resolve_rows(rows, ahead, start, visible)
                            read_indices(ahead, indices, token, first_tile + step + 1)
                            load_tile(shared, kv, rows, tile, dim)
                            tile += 1
                        if step == 0:  # a stage frees up before the last item's q does
                            T.barrier_wait(shared.queries_free, (turn + 1) & 1)
                            load_heads(queries, q, token, first_head)
                            T.cp_async_barrier_noinc(shared.queries_ready[0])

    return mla_forward_hopper
