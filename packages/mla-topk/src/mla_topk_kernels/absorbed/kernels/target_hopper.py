"""The target on Hopper, for rows that one program can line up.

The time goes into gathering, so a program holds two blocks of heads and gathers their common rows
once. The blocks are two neighbouring queries, or the halves of one query with more than 64 heads.
Two warp groups take the common tiles in turn, and then each takes one query's own.

The result is also the scratch: a query's row holds its lined-up kv rows, each of which is replaced
by its mass once it is scored. At the end every thread fetches its slots' masses from their places.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..._shared.gathering.loads import (
    CHUNK,
    GROUP,
    PRELUDE,
    TILE,
    Buffer,
    Expr,
    Signature,
    load_heads,
    read_indices,
    swizzle,
    thread_in_group,
)
from .config import MOST_LINED_UP
from .lineup import THREADS, Lineup, line_up, write_lined_up
from .primitives import LOG2_E, log2_lse
from .stream import Stream, score_tile, start_stream


@dataclass
class Item:
    """What a program works on."""

    kv: Buffer
    target: Buffer  # as int32
    blocks: Buffer  # q's two blocks of heads
    head_lse: Buffer
    ring: Buffer
    first_token: Expr
    lineup: Lineup
    log2_scale: Expr

    @property
    def heads(self) -> int:
        return int(self.blocks.shape[0]) // 2


@T.macro
def _store_mass(x: Item, scores: Buffer, tile: Expr, block: int, queries: int) -> None:
    """Sum a tile's probabilities over each query's heads. The scores start at a block of them."""
    mass = T.alloc_fragment((TILE, queries), "float32")
    for s, h in T.Parallel(TILE, scores.shape[1]):
        scores[s, h] = T.exp2(scores[s, h] * x.log2_scale - x.head_lse[block * x.heads + h])
    T.reduce_sum(T.reshape(scores, (TILE, queries, scores.shape[1] // queries)), mass, dim=2)
    for s, side in T.Parallel(TILE, queries):
        if tile * TILE + s < x.target.shape[1]:
            bits = T.reinterpret(mass[s, side], "int32")
            x.target[T.int64(x.first_token + block + side), tile * TILE + s] = bits


@T.macro
def _read_rows(x: Item, rows: Buffer, side: int, tile: Expr) -> None:
    """Start reading a tile of one query's lined-up rows. Past their end all are -1."""
    token = T.min(x.first_token + side, x.target.shape[0] - 1)
    beyond = MOST_LINED_UP // TILE
    read_indices(
        rows, x.target, token, T.Select(tile * TILE < x.lineup.lengths[side], tile, beyond)
    )


@T.macro
def _score_tiles(x: Item, group: int) -> None:
    """Score every other common tile, and then the tiles of this group's query alone."""
    paired = x.lineup.queries == 2
    side = group if paired else 0
    end = T.alloc_var("int32", init=T.ceildiv(x.lineup.lengths[side], TILE))
    common = T.alloc_var("int32", init=x.lineup.common // TILE if paired else end)
    stream = Stream(
        x.kv,
        x.ring,
        rows=T.alloc_local((4,), "int32"),
        next_rows=T.alloc_local((4,), "int32"),
        stage=T.alloc_local((1,), "int32"),
        stages=int(x.ring.shape[0]) // 2,
        wgmma=True,
        group=group,
    )
    both = T.alloc_fragment((TILE, 2 * x.heads), "float32")
    _read_rows(x, stream.rows, side, T.min(group, common))
    start_stream(stream)

    for turn in T.serial((common + 1 - group) // 2):
        _read_rows(x, stream.next_rows, side, T.min(2 * (turn + 1) + group, common))
        score_tile(stream, both, x.blocks)
        _store_mass(x, both, 2 * turn + group, 0, x.lineup.queries)
    if paired:
        own = T.alloc_fragment((TILE, x.heads), "float32")
        for tile in T.serial(common, end):
            _read_rows(x, stream.next_rows, side, tile + 1)
            score_tile(stream, own, x.blocks, group * x.heads)
            _store_mass(x, own, tile, group, 1)
    T.ptx_wait_group(0)


@T.macro
def _finish(x: Item, normalize: Expr) -> None:
    """Move the masses back to their slots, and normalise them."""
    lineup, warps, lane = x.lineup, THREADS // 32, T.get_thread_binding() % 32
    sums = T.alloc_shared((lineup.queries, warps), "float32")
    values = T.alloc_local((lineup.queries, lineup.runs), "float32")
    total = T.alloc_var("float32")
    for side in T.unroll(lineup.queries):
        for run in T.unroll(lineup.runs):
            values[side, run] = 0.0
            if lineup.rows[side, run] >= 0:
                bits = x.target[T.int64(x.first_token + side), lineup.places[side, run]]
                values[side, run] = T.reinterpret(bits, "float32")
    for side in T.unroll(lineup.queries):
        total = 0.0
        for run in T.unroll(lineup.runs):
            total += values[side, run]
        total = T.warp_reduce_sum(total)
        sums[side, T.get_thread_binding() // 32] = total
    T.sync_threads()
    for side in T.unroll(lineup.queries):
        total = T.warp_reduce_sum(T.Select(lane < warps, sums[side, lane % warps], 0.0))
        total = T.if_then_else(T.And(normalize != 0, total != 0), total, 1.0)
        token = T.int64(x.first_token + side)
        for run in T.unroll(lineup.runs):
            if T.And(token < x.target.shape[0], lineup.slot(run) < x.target.shape[1]):
                share = values[side, run] / total
                x.target[token, lineup.slot(run)] = T.reinterpret(share, "int32")


def target_hopper_kernel(dtype: str, dim: int, heads: int, queries: int, stages: int) -> Any:
    """A program has two blocks of `heads`, from one or two `queries`, and a ring for each."""
    sig = Signature(dtype, dim, dim)

    @T.prim_func
    def mla_target_hopper(
        q: sig.q,
        kv: sig.kv,
        indices: sig.indices,
        key_ranges: T.Tensor((sig.tokens, 2), "int32"),
        lse: sig.per_head,
        target: T.Tensor((sig.tokens, sig.topk), "int32"),
        scale: T.float32,
        normalize: T.int32,
    ) -> None:
        items = T.ceildiv(sig.tokens, queries)
        with T.Kernel(items, threads=THREADS, prelude=PRELUDE) as program:
            blocks = T.alloc_shared((2 * heads, dim), dtype)
            ring = T.alloc_shared((2 * stages, TILE, CHUNK), dtype)
            head_lse = T.alloc_shared((2 * heads,), "float32")
            swizzle(blocks, ring)
            T.annotate_min_blocks_per_sm(2 if heads == 16 else 1)

            first_token = (items - 1 - program) * queries  # the longest rows start first
            group = T.get_thread_binding() // GROUP
            token = T.min(first_token + group * (queries - 1), sig.tokens - 1)
            first_head = group * (2 - queries) * heads
            load_heads(blocks, q, token, first_head, heads, group * heads)
            T.ptx_commit_group()
            scratch = T.view(ring, (stages * TILE * CHUNK,), "int32")
            lineup = line_up(indices, key_ranges, sig.keys, first_token, queries, scratch)
            write_lined_up(lineup, target, first_token)
            if thread_in_group() < heads:
                head = first_head + thread_in_group()
                head_lse[group * heads + thread_in_group()] = log2_lse(lse, token, head)
            T.ptx_wait_group(0)
            T.fence_proxy_async()
            T.sync_threads()

            item = Item(kv, target, blocks, head_lse, ring, first_token, lineup, scale * LOG2_E)
            if T.get_thread_binding() < GROUP:
                _score_tiles(item, 0)
            else:
                _score_tiles(item, 1)
            T.sync_threads()
            _finish(item, normalize)

    return mla_target_hopper
