"""Tile geometry, tensor signatures and the loads of rows and heads.

A tile is 64 slots of one query's indices, and the kv rows they name. One warp group loads it with
cp.async, eight lanes to each 128-byte line, so a thread serves four rows, 16 apart. Ignored slots
and channels past D are filled with zeros and never read from global memory.
"""

from pathlib import Path
from typing import Any

import tilelang.language as T
from tilelang.layout import make_full_bank_swizzled_layout

TILE = 64  # slots in a tile
CHUNK = 64  # channels in a 128-byte line
GROUP = 128  # threads in a warp group

PRELUDE = "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.cuh")))

Buffer = Any
Expr = Any


def padded(channels: int) -> int:
    """Round up to whole 128-byte lines."""
    return -(-channels // CHUNK) * CHUNK


class Signature:
    """The types of the kernels' tensors. Only the dtype and the channel counts are compiled in.

    Each type is made anew on every use, because TileLang takes two parameters that share a type
    object for one tensor.
    """

    def __init__(self, dtype: str, dim: int, dim_v: int) -> None:
        self._dtype, self._dim, self._dim_v = dtype, dim, dim_v
        names = ("tokens", "keys", "heads", "topk", "stride")
        self.tokens, self.keys, self.heads, self.topk, self._stride = map(T.dynamic, names)

    @property
    def q(self) -> Any:
        return T.Tensor((self.tokens, self.heads, self._dim), self._dtype)

    @property
    def kv(self) -> Any:
        return T.Tensor((self.keys, self._dim), self._dtype)

    @property
    def indices(self) -> Any:
        return T.StridedTensor((self.tokens, self.topk), (self._stride, 1), "int32")

    @property
    def plan(self) -> Any:
        return T.Tensor((self.tokens, 4), "int32")

    @property
    def out(self) -> Any:
        return T.Tensor((self.tokens, self.heads, self._dim_v), self._dtype)

    @property
    def per_head(self) -> Any:
        return T.Tensor((self.tokens, self.heads), "float32")

    @property
    def clock(self) -> Any:
        return T.Tensor((T.dynamic("clocks"),), "int32")


def swizzle(*buffers: Buffer) -> None:
    """Lay shared tiles out as tensor cores read them fastest."""
    T.annotate_layout({buffer: make_full_bank_swizzled_layout(buffer) for buffer in buffers})


def thread_in_group() -> Expr:
    return T.get_thread_binding() % GROUP


@T.macro
def split_item(item: Expr, heads: Expr, block: int) -> tuple[Expr, Expr]:
    """Return the query and the first head of one of the `[T, ceil(H/block)]` items of work.

    They are variables, or TileLang would redo the division wherever they are used.
    """
    blocks = T.ceildiv(heads, block)
    token = T.alloc_var("int32", init=T.truncdiv(item, blocks))
    first_head = T.alloc_var("int32", init=(item - token * blocks) * block)
    return token, first_head


def heads_end(x: Buffer, end_head: Expr | None) -> Expr:
    """Where a token's heads end. An `end_head` past H runs on into those of the next tokens."""
    return x.shape[1] if end_head is None else end_head


def index_at(indices: Buffer, token: Expr, slot: Expr) -> Expr:
    """The index in a slot, or -1 past the row's end."""
    topk = indices.shape[1]
    return T.Select(slot < topk, indices[T.int64(token), T.min(slot, topk - 1)], -1)


def kv_row(index: Expr, start: Expr, visible: Expr) -> Expr:
    """The kv row that an index names, or -1 if it is ignored."""
    return T.Select(T.And(index >= 0, index < visible), start + index, -1)


def copy_chunks(destination: Expr, source: Expr, chunks: int, valid: Expr, first: Expr = 0) -> Expr:
    """Start copying eight channels of each of some chunks of a row, or zeros."""
    name = f"copy_chunks<{chunks}, {2 * CHUNK * destination.buffer.shape[-2]}>"
    pointers = T.access_ptr(destination, "w", 8), T.access_ptr(source, "r", 8)
    return T.call_extern("void", name, *pointers, first, valid)


@T.macro
def read_indices(ahead: Buffer, indices: Buffer, token: Expr, tile: Expr) -> None:
    """Start reading the indices of this thread's four rows of a tile."""
    for i in T.unroll(4):
        ahead[i] = index_at(indices, token, tile * TILE + 16 * i + thread_in_group() // 8)


@T.macro
def resolve_rows(rows: Buffer, ahead: Buffer, start: Expr, visible: Expr) -> None:
    for i in T.unroll(4):
        rows[i] = kv_row(ahead[i], start, visible)


@T.macro
def gather(
    keys: Buffer, stage: Expr, kv: Buffer, rows: Buffer, first: Expr, chunks: int, place: Expr = 0
) -> None:
    """Start copying the kv `rows`, from their chunk `first` to chunk `place` of `keys[stage]`."""
    for i in T.unroll(4):
        row, column = 16 * i + thread_in_group() // 8, thread_in_group() % 8 * 8
        if kv.shape[1] % CHUNK == 0:
            copy_chunks(
                keys[stage, row, place * CHUNK + column],
                kv[T.int64(rows[i]), column],
                chunks,
                rows[i] >= 0,
                first,
            )
        else:
            for chunk in T.unroll(chunks):
                channel = (first + chunk) * CHUNK + column
                copy_chunks(
                    keys[stage, row, (place + chunk) * CHUNK + column],
                    kv[T.int64(rows[i]), channel],
                    1,
                    T.And(rows[i] >= 0, channel < kv.shape[1]),
                )


@T.macro
def share_rows(tile_rows: Buffer, stage: Expr, rows: Buffer) -> None:
    """Tell the other threads which kv row each slot of the tile holds."""
    if thread_in_group() % 8 == 0:
        for i in T.unroll(4):
            tile_rows[stage, 16 * i + thread_in_group() // 8] = rows[i]


@T.macro
def load_heads(
    shared: Buffer,
    x: Buffer,
    token: Expr,
    first_head: Expr,
    count: int = 0,
    first_row: Expr = 0,
    end_head: Expr = None,
) -> None:
    """Start copying one token's heads, from `first_head` on, out of `[T,H,channels]`.

    They fill `shared`, or only `count` of its rows from `first_row` on.
    """
    for i in T.unroll((count if count > 0 else shared.shape[0].value) // 16):
        row, column = first_row + 16 * i + thread_in_group() // 8, thread_in_group() % 8 * 8
        head, whole = first_head + row - first_row, x.shape[2].value // CHUNK
        if x.shape[2] >= CHUNK:
            copy_chunks(
                shared[row, column],
                x[T.int64(token), head, column],
                x.shape[2].value // CHUNK,
                head < heads_end(x, end_head),
            )
        if x.shape[2] % CHUNK != 0:
            channel = whole * CHUNK + column
            valid = T.And(head < heads_end(x, end_head), channel < x.shape[2])
            copy_chunks(shared[row, channel], x[T.int64(token), head, channel], 1, valid)


@T.macro
def finish_copies() -> None:
    """Wait for the whole program's copies."""
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.sync_threads()
