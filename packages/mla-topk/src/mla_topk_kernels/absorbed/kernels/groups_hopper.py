"""The three warp groups of Hopper's forward and decoding kernels, for 64 heads of one query.

    left     scores a tile, does the softmax, and accumulates value channels 0 to 255
    right    accumulates channels 256 to 511 from the probabilities that left hands over
    loader   gathers kv tiles into two stages

One group's registers hold only half of the [64, 512] output, and shared memory holds only q and
two tiles. Right holds its product back until the next tile is scored, so that the tensor cores
have work during the softmax. Each half of a stage is therefore freed and refilled on its own.

The barriers' phases follow from `turn`, which counts a program's items, and `tile`, its tiles.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from ..._shared.gathering import fragments
from ..._shared.gathering.loads import (
    CHUNK,
    GROUP,
    TILE,
    Buffer,
    Expr,
    gather,
    share_rows,
    swizzle,
    thread_in_group,
)
from .primitives import NO_SCORE, output_scale

HEADS = 64
HALF = 256
VALUES = 512

# The softmax's shift may lag this far behind a row's maximum, in base 2, before the accumulators
# are rescaled. Probabilities then stay under 256, which fp16 holds.
_SLACK = 8.0

# From q·k, a head of the item, a slot and its tile to the score. None leaves the products alone.
Rescore = Callable[[Expr, Expr, Expr, Expr], Expr] | None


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
    """Start some channels' share of the scores."""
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
    score(shared, own.scores, tile, 0, HALF, clear=True)
    if dim > VALUES:
        score(shared, own.scores, tile, VALUES, dim)


@T.macro
def score_right(shared: Shared, scores: Buffer, tile: Expr) -> None:
    T.barrier_wait(shared.right_ready[tile & 1], (tile >> 1) & 1)
    T.fence_proxy_async()
    score(shared, scores, tile, HALF, VALUES)


@T.macro
def absorb(
    shared: Shared, own: Softmax, tile: Expr, turn: Expr, log2_scale: Expr, rescore: Rescore
) -> None:
    """Fold a tile's scores into the softmax, start its left product, and hand P over.

    The tensor cores wait for this, so what is seldom needed stands behind a vote of the warp.
    """
    T.warpgroup_fence_operand(own.scores, num_regs=32)
    T.warpgroup_fence_operand(own.total, num_regs=128)
    if rescore is not None:
        for h, s in T.Parallel(HEADS, TILE):
            own.scores[h, s] = rescore(own.scores[h, s], h, s, tile)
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
    T.wgmma_gemm(own.p, shared.keys[tile & 1, :, :HALF], own.total)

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
    if dim > VALUES:
        gather(shared.keys, stage, kv, rows, first=8, chunks=1, place=8)
    T.cp_async_barrier_noinc(shared.left_ready[stage])
    T.barrier_wait(shared.right_free[stage], freed)
    gather(shared.keys, stage, kv, rows, first=4, chunks=4, place=4)
    T.cp_async_barrier_noinc(shared.right_ready[stage])


@T.macro
def allocate_shared(dtype: str, dim: int) -> Shared:
    queries = T.alloc_shared((HEADS, dim), dtype)
    keys = T.alloc_shared((2, TILE, dim), dtype)
    tile_rows = T.alloc_shared((2, TILE), "int32")
    p = T.alloc_shared((HEADS, TILE), dtype)
    row_factor = T.alloc_shared((HEADS,), "float32")
    swizzle(queries, keys, p)
    return Shared(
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


@T.macro
def allocate_softmax(dtype: str) -> Softmax:
    return Softmax(
        total=T.alloc_fragment((HEADS, HALF), "float32"),
        scores=T.alloc_fragment((HEADS, TILE), "float32"),
        p=T.alloc_fragment((HEADS, TILE), dtype),
        rows=T.alloc_local((2,), "int32"),
        row_max=T.alloc_fragment((HEADS,), "float32"),
        shift=T.alloc_fragment((HEADS,), "float32"),
        row_sum=T.alloc_fragment((HEADS,), "float32"),
        of_tile=T.alloc_fragment((HEADS,), "float32"),
        factor=T.alloc_fragment((HEADS,), "float32"),
    )


@T.macro
def run_left(
    shared: Shared,
    own: Softmax,
    tile: T.Ref,
    tiles: Expr,
    turn: Expr,
    log2_scale: Expr,
    dim: int,
    rescore: Rescore,
) -> None:
    """Take an item's tiles. `own` then holds each head's whole statistics."""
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
            absorb(shared, own, tile, turn, log2_scale, rescore)
            score_left(shared, own, tile + 1, dim)
            T.wait_wgmma((dim - HALF) // CHUNK)  # for the left product alone
            T.barrier_arrive(shared.left_free[tile & 1])
            score_right(shared, own.scores, tile + 1)
            T.barrier_arrive(shared.right_turn)
            T.wait_wgmma(0)
            tile += 1
        T.barrier_arrive(shared.queries_free)
        absorb(shared, own, tile, turn, log2_scale, rescore)
        T.barrier_arrive(shared.right_turn)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(own.total, num_regs=128)
        T.barrier_arrive(shared.left_free[tile & 1])
        tile += 1
    fragments.across_lanes(own.row_max, summed=False)
    fragments.across_lanes(own.row_sum, summed=True)


@T.macro
def finish_left(shared: Shared, own: Softmax, tile: Expr, turn: Expr, head_sink: Buffer) -> None:
    """Normalise `own.total`, and let right do the same."""
    for h in T.Parallel(HEADS):
        own.factor[h] = output_scale(own.shift[h], own.row_sum[h], head_sink[h])
    T.barrier_wait(shared.p_free, (tile + turn + 1) & 1)
    T.copy(own.factor, shared.row_factor)
    T.barrier_arrive(shared.p_ready)
    fragments.rescale(own.total, own.factor)


@T.macro
def run_right(shared: Shared, total: Buffer, tile: T.Ref, tiles: Expr, turn: Expr) -> None:
    """Take an item's tiles. `total` then holds the output's right half."""
    T.clear(total)
    for _ in T.serial(tiles):
        take_factor(shared, total, tile, turn)
        T.barrier_wait(shared.right_turn, tile & 1)
        T.wgmma_gemm(shared.p, shared.keys[tile & 1, :, HALF:VALUES], total)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(total, num_regs=128)
        T.barrier_arrive(shared.right_free[tile & 1])
        T.barrier_arrive(shared.p_free)
        tile += 1
    take_factor(shared, total, tile, turn)
    T.barrier_arrive(shared.p_free)
