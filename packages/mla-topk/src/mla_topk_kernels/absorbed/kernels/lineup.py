"""Lining up the keys that two neighbouring queries have in common.

Each query's valid rows get new places: first the rows that both chose, in one order, then its own.
A whole program does this, each thread holding a few slots of both queries. Rows are matched through
a table without probing, so a collision loses a match and nothing else.
"""

from dataclasses import dataclass

import tilelang.language as T

from ..._shared.gathering.loads import Buffer, Expr, kv_row
from .config import MOST_LINED_UP

THREADS = 256
_FIRST, _SECOND, _COMMON = range(3)  # the rows of only one query, and those of both

# The scratch starts with the table, from a row to the first query's slot. For each such slot follow
# its row (later its place), and the second query's slot with the same row.
_TABLE = _BY_SLOT = 4 * MOST_LINED_UP
_PARTNER = _BY_SLOT + MOST_LINED_UP


@dataclass
class Lineup:
    """One thread's share of the slots of one or two queries."""

    rows: Buffer  # [queries, runs]: the kv row in a slot, or -1
    places: Buffer  # [queries, runs]: where a valid one goes
    lengths: Buffer  # [3]: each query's number of valid rows, then the number in common

    @property
    def queries(self) -> int:
        return int(self.rows.shape[0])

    @property
    def runs(self) -> int:
        return int(self.rows.shape[1])

    @property
    def common(self) -> Expr:
        return self.lengths[_COMMON]

    def slot(self, run: Expr) -> Expr:
        return (_warp() * self.runs + run) * 32 + _lane()


def _lane() -> Expr:
    return T.get_thread_binding() % 32


def _warp() -> Expr:
    return T.get_thread_binding() // 32


@T.macro
def _keep_largest(table: Buffer, place: Expr, value: Expr) -> None:
    """Settle a contest for a place the same way on every run."""
    T.call_extern("void", "atomicMax", T.access_ptr(table[place], "rw"), value)


@T.macro
def _number(x: Lineup, lists: Buffer, places: Buffer) -> None:
    """Count the rows of each list into `x.lengths`, and give each row its place in its list."""
    warps = THREADS // 32
    counts = T.alloc_shared((lists.shape[0], warps), "int32")
    before = T.alloc_var("int32")
    for kind in T.unroll(lists.shape[0]):
        x.lengths[kind] = 0
        for run in T.unroll(x.runs):
            votes = T.uint32(T.ballot(lists[kind, run] >= 0))
            earlier = votes & ((T.uint32(1) << T.uint32(_lane())) - 1)
            places[kind, run] = x.lengths[kind] + T.int32(T.popcount(earlier))
            x.lengths[kind] += T.int32(T.popcount(votes))
        if _lane() == 0:
            counts[kind, _warp()] = x.lengths[kind]
    T.sync_threads()
    for kind in T.unroll(lists.shape[0]):
        count = counts[kind, _lane() % warps]
        before = T.warp_reduce_sum(T.Select(_lane() < _warp(), count, 0))
        x.lengths[kind] = T.warp_reduce_sum(T.Select(_lane() < warps, count, 0))
        for run in T.unroll(x.runs):
            places[kind, run] += before


@T.macro
def _match(x: Lineup, scratch: Buffer) -> None:
    """Sort two queries' rows into the three lists, and place each own list after the common one."""
    found = T.alloc_local((x.runs,), "int32")
    lists, places = T.alloc_local((3, x.runs), "int32"), T.alloc_local((3, x.runs), "int32")
    for place in T.Parallel(_TABLE):
        scratch[place] = 0
    for run in T.unroll(x.runs):
        scratch[_BY_SLOT + x.slot(run)] = x.rows[_FIRST, run]
        scratch[_PARTNER + x.slot(run)] = -1
    T.sync_threads()
    for run in T.unroll(x.runs):
        if x.rows[_FIRST, run] >= 0:
            _keep_largest(scratch, x.rows[_FIRST, run] & (_TABLE - 1), x.slot(run))
    T.sync_threads()
    for run in T.unroll(x.runs):
        found[run] = scratch[x.rows[_SECOND, run] & (_TABLE - 1)]
        if T.And(x.rows[_SECOND, run] >= 0, scratch[_BY_SLOT + found[run]] == x.rows[_SECOND, run]):
            _keep_largest(scratch, _PARTNER + found[run], x.slot(run))
    T.sync_threads()
    for run in T.unroll(x.runs):
        matched = scratch[_PARTNER + x.slot(run)] >= 0
        lists[_COMMON, run] = T.Select(matched, x.rows[_FIRST, run], -1)
        lists[_FIRST, run] = T.Select(matched, -1, x.rows[_FIRST, run])
        taken = scratch[_PARTNER + found[run]] == x.slot(run)
        lists[_SECOND, run] = T.Select(taken, -1, x.rows[_SECOND, run])

    _number(x, lists, places)
    for run in T.unroll(x.runs):
        scratch[_BY_SLOT + x.slot(run)] = places[_COMMON, run]
    T.sync_threads()
    for side in T.unroll(2):
        x.lengths[side] += x.common
        for run in T.unroll(x.runs):
            in_common = scratch[_BY_SLOT + T.Select(side == _FIRST, x.slot(run), found[run])]
            own = lists[side, run] >= 0
            x.places[side, run] = T.Select(own, x.common + places[side, run], in_common)


@T.macro
def line_up(
    indices: Buffer,
    key_ranges: Buffer,
    keys: Expr,
    first_token: Expr,
    queries: int,
    scratch: Buffer,
) -> Lineup:
    """Line up two queries, or just close the gaps in one. A query past the last has no rows.

    `scratch` is at least 48 KB of shared memory, as int32. It is free again after the next barrier.
    """
    shape = queries, MOST_LINED_UP // THREADS
    x = Lineup(
        T.alloc_local(shape, "int32"), T.alloc_local(shape, "int32"), T.alloc_local((3,), "int32")
    )
    ranges, (tokens, topk) = T.alloc_local((queries, 2), "int32"), indices.shape
    for side in T.unroll(queries):  # no load waits for another
        token = T.int64(T.min(first_token + side, tokens - 1))
        for run in T.unroll(x.runs):
            x.rows[side, run] = indices[token, T.min(x.slot(run), topk - 1)]
        for bound in T.unroll(2):
            ranges[side, bound] = key_ranges[token, bound]
    for side in T.unroll(queries):
        start = T.clamp(ranges[side, 0], 0, keys)
        end = T.Select(first_token + side < tokens, T.clamp(ranges[side, 1], 0, keys), 0)
        for run in T.unroll(x.runs):
            index = T.Select(x.slot(run) < topk, x.rows[side, run], -1)
            x.rows[side, run] = kv_row(index, start, end - start)
    if queries == 2:
        _match(x, scratch)
    else:
        _number(x, x.rows, x.places)
    return x


@T.macro
def write_lined_up(x: Lineup, lists: Buffer, first_token: Expr) -> None:
    """Write each query's rows to their places, and -1 after them."""
    for side in T.unroll(x.queries):
        token = T.int64(first_token + side)
        if token < lists.shape[0]:
            for run in T.unroll(x.runs):
                if x.rows[side, run] >= 0:
                    lists[token, x.places[side, run]] = x.rows[side, run]
                if T.And(x.slot(run) >= x.lengths[side], x.slot(run) < lists.shape[1]):
                    lists[token, x.slot(run)] = -1
