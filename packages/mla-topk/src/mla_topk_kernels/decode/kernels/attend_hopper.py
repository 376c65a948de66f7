"""Decoding on Hopper, for 512 value channels.

One program owns 64 heads of one query, and one split of its slots. Its warp groups are those of the
forward. On an FP8 cache the loader also converts each tile, one half while the other is on its way
from memory.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tilelang.language as T

from ..._shared.gathering import fragments
from ..._shared.gathering.loads import (
    GROUP,
    PRELUDE,
    TILE,
    Buffer,
    Expr,
    Signature,
    copy_chunks,
    index_at,
    kv_row,
    load_heads,
    read_indices,
    resolve_rows,
    share_rows,
    split_item,
    thread_in_group,
)
from ...absorbed.kernels import groups_hopper as groups
from ...absorbed.kernels.groups_hopper import HALF, HEADS, VALUES, Shared
from ...absorbed.kernels.primitives import LOG2_E, logaddexp, sink_of
from ...absorbed.kernels.scoring import Maths
from ..reference import ROTARY_AT, ROW_BYTES

_UNPACK = Path(__file__).with_name("unpack.cuh").read_text("utf-8")
_THREADS = 3 * GROUP
_RAW_WORDS = 33  # of half a tile, in each thread


@dataclass
class Pages:
    """A cache that is indexed by slot and column, although its pages have gaps between them."""

    rows: Buffer
    page_size: int
    gap: int

    @property
    def shape(self) -> Any:
        return self.rows.shape

    def __getitem__(self, at: tuple[Expr, Expr]) -> Expr:
        slot, column = at
        if self.gap:
            column = T.int64(column) + T.truncdiv(T.int64(slot), self.page_size) * self.gap
        return self.rows[slot, column]


@T.macro
def _count_tiles(slots: Buffer, token: Expr, split: Expr, splits: Expr, capacity: Expr) -> Expr:
    """The split's tiles up to the last that has a valid slot. All threads must call this."""
    by_warp = T.alloc_shared((_THREADS // 32,), "int32")
    tiles = T.alloc_var("int32", init=0)
    own_tiles = T.truncdiv(T.ceildiv(slots.shape[1], TILE) - split + splits - 1, splits)
    for place in T.serial(T.get_thread_binding(), own_tiles * TILE, _THREADS):
        slot = index_at(slots, token, (split + place // TILE * splits) * TILE + place % TILE)
        tiles = T.Select(kv_row(slot, 0, capacity) >= 0, place // TILE + 1, tiles)
    tiles = T.call_extern("int32", "__reduce_max_sync", -1, tiles)
    if T.get_thread_binding() % 32 == 0:
        by_warp[T.get_thread_binding() // 32] = tiles
    T.sync_threads()
    for warp in T.unroll(_THREADS // 32):
        tiles = T.max(tiles, by_warp[warp])
    return tiles


def _prefetch(cache: Pages, rows: Buffer) -> Expr:
    return T.call_extern(
        "void", "latents::prefetch", T.access_ptr(cache.rows[0, 0], "r"), rows.data
    )


def _arrive(raw: Buffer) -> Expr:
    return T.call_extern("void", "latents::arrive", raw.data)


def _fetch(half: int, raw: Buffer, cache: Pages, rows: Buffer) -> Expr:
    source = T.access_ptr(cache.rows[0, 0], "r")
    return T.call_extern("void", f"latents::fetch<{half}>", raw.data, source, rows.data)


def _unpack(half: int, keys: Buffer, stage: Expr, raw: Buffer) -> Expr:
    first = T.access_ptr(keys[stage, thread_in_group() // 8, thread_in_group() % 8 * 16], "w", 8)
    return T.call_extern("void", f"latents::unpack<{half}>", first, raw.data)


@T.macro
def _load_fp8(
    shared: Shared,
    cache: Pages,
    slots: Buffer,
    token: Expr,
    split: Expr,
    splits: Expr,
    tiles: Expr,
) -> None:
    ahead = T.alloc_local((4,), "int32")
    following, rows = T.alloc_local((4,), "int32"), T.alloc_local((4,), "int32")
    left, right = T.alloc_local((_RAW_WORDS,), "uint32"), T.alloc_local((_RAW_WORDS,), "uint32")
    read_indices(ahead, slots, token, split)
    resolve_rows(rows, ahead, 0, cache.shape[0])
    read_indices(ahead, slots, token, split + splits)
    _fetch(0, left, cache, rows)
    _prefetch(cache, rows)
    for tile in T.serial(tiles):
        stage, freed = tile & 1, ((tile >> 1) + 1) & 1
        _arrive(left)
        resolve_rows(following, ahead, 0, cache.shape[0])
        T.barrier_wait(shared.left_free[stage], freed)
        _fetch(1, right, cache, rows)
        for i in T.unroll(4):
            row, column = 16 * i + thread_in_group() // 8, thread_in_group() % 8 * 8
            copy_chunks(
                shared.keys[stage, row, VALUES + column],
                cache[T.int64(rows[i]), ROTARY_AT + 2 * column],
                1,
                rows[i] >= 0,
            )
        T.cp_async_barrier_noinc(shared.left_ready[stage])
        share_rows(shared.tile_rows, stage, rows)
        _unpack(0, shared.keys, stage, left)
        T.barrier_arrive(shared.left_ready[stage])
        _prefetch(cache, following)

        _arrive(right)
        T.barrier_wait(shared.right_free[stage], freed)
        for i in T.unroll(4):
            rows[i] = following[i]
        _fetch(0, left, cache, rows)
        read_indices(ahead, slots, token, split + (tile + 2) * splits)
        _unpack(1, shared.keys, stage, right)
        T.barrier_arrive(shared.right_ready[stage])


@T.macro
def _load_plain(
    shared: Shared,
    cache: Pages,
    slots: Buffer,
    token: Expr,
    split: Expr,
    splits: Expr,
    tiles: Expr,
) -> None:
    ahead, rows = T.alloc_local((4,), "int32"), T.alloc_local((4,), "int32")
    read_indices(ahead, slots, token, split)
    for tile in T.serial(tiles):
        resolve_rows(rows, ahead, 0, cache.shape[0])
        read_indices(ahead, slots, token, split + (tile + 1) * splits)
        groups.load_tile(shared, cache, rows, tile, cache.shape[1].value)


def _rescorer(
    maths: Maths | None, positions: Buffer, token: Expr, first_head: Expr, split: Expr, splits: Expr
) -> groups.Rescore:
    """A row of `positions` has the keys', and then the query's."""
    if maths is None:
        return None
    row, last = T.int64(token), positions.shape[1] - 1

    def rescore(product: Expr, head: Expr, slot: Expr, tile: Expr) -> Expr:
        key = positions[row, T.min((split + tile * splits) * TILE + slot, last)]
        return maths.score(product, first_head + head, positions[row, last], key)

    return rescore


def decode_hopper_kernel(
    dtype: str, dim: int, fp8: bool, page_size: int, gap: int, maths: Maths | None
) -> Any:
    sig, part_rows = Signature(dtype, dim, VALUES), T.dynamic("part_rows")
    positions_type = T.StridedTensor(
        (sig.tokens, T.dynamic("places")), (T.dynamic("step"), 1), "int32"
    )
    cache_type = T.Tensor((sig.keys, ROW_BYTES), "uint8") if fp8 else sig.kv
    load = _load_fp8 if fp8 else _load_plain
    prelude = f"{PRELUDE}constexpr long long SLOTS_IN_PAGE = {page_size}, GAP = {gap};\n{_UNPACK}"

    @T.prim_func
    def mla_decode_hopper(
        q: sig.q,
        cache: cache_type,
        slots: sig.indices,
        positions: positions_type,
        sink: T.Tensor((T.dynamic("sinks"),), "float32"),
        out: T.Tensor((part_rows, sig.heads, VALUES), dtype),
        shifts: T.Tensor((part_rows, sig.heads), "float32"),
        totals: T.Tensor((part_rows, sig.heads), "float32"),
        lse: T.Tensor((part_rows, sig.heads), "float32"),
        splits: T.int32,
        log2_scale: T.float32,
    ) -> None:
        items = part_rows * T.ceildiv(sig.heads, HEADS)
        with T.Kernel(items, threads=_THREADS, prelude=prelude) as program:
            shared = groups.allocate_shared(dtype, dim)
            row, first_head = split_item(program, sig.heads, HEADS)
            token, split = split_item(row, splits, 1)
            if T.get_thread_binding() < GROUP:
                load_heads(shared.queries, q, token, first_head)
                T.cp_async_barrier_noinc(shared.queries_ready[0])
            tiles = _count_tiles(slots, token, split, splits, sig.keys)
            tile = T.alloc_var("int32", init=0)

            if T.get_thread_binding() < GROUP:
                T.set_max_nreg(232, 1)
                own = groups.allocate_softmax(dtype)
                head_sink = T.alloc_fragment((HEADS,), "float32")
                for h in T.Parallel(HEADS):
                    head_sink[h] = sink_of(sink, first_head + h)
                rescore = _rescorer(maths, positions, token, first_head, split, splits)
                groups.run_left(shared, own, tile, tiles, 0, log2_scale, dim, rescore)
                groups.finish_left(shared, own, tile, 0, head_sink)
                fragments.store(out, row, first_head, 0, own.total)
                for h in T.Parallel(HEADS):
                    if first_head + h < sig.heads:
                        of_keys = (own.shift[h] + T.log2(own.row_sum[h])) / LOG2_E
                        shifts[T.int64(row), first_head + h] = own.shift[h]
                        totals[T.int64(row), first_head + h] = own.row_sum[h]
                        lse[T.int64(row), first_head + h] = logaddexp(of_keys, head_sink[h])

            elif T.get_thread_binding() < 2 * GROUP:
                T.set_max_nreg(160, 0)
                total = T.alloc_fragment((HEADS, HALF), "float32")
                groups.run_right(shared, total, tile, tiles, 0)
                fragments.store(out, row, first_head, HALF, total)

            else:
                T.set_max_nreg(112, 0)
                load(shared, Pages(cache, page_size, gap), slots, token, split, splits, tiles)

    return mla_decode_hopper
