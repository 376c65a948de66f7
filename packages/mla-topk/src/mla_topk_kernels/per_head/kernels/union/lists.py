"""The union of neighbouring queries' keys, for a slab of queries.

A *group* is as many neighbouring queries as fill a program's rows with their heads of one KV head.
Its union is the list of the keys that any of them chose. All heads share it.
These kernels make it from the marks:

    unite    one program a group: list the keys that are marked for any of its queries
    leave    one program a run of groups: empty their lists if those are crowded (see `backward`)
    pack     one program a run of a list's tiles: pack each query's bits as the loop reads them

Each pass makes its lists again, since to keep them would take several times the indices' memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._shared.runtime.sizes import ceil_div
from ...._shared.tile_ops import LARGEST_TILE
from .. import config
from ..marks import mark, words_for
from ..primitives import adjacent_slots, load_range

_QUERIES, _WORDS = tl.constexpr(16), tl.constexpr(128)  # whose marks `unite` reads at once
_MOST_QUERIES = tl.constexpr(LARGEST_TILE)
_TILES = tl.constexpr(32)  # that a program of `pack` owns


class Union(NamedTuple):
    """A kernel argument. A list has room for `capacity` keys."""

    counts: Any  # [groups]
    keys: Any  # [groups, capacity], as a `GatheredWalk` takes them
    words: Any  # [queries, tiles, 4]. For the target it is `pick`'s places, [groups, S / 32]
    key_ranges: Any


@triton.jit(do_not_specialize=["slab_start", "slab_size", "queries", "words", "capacity"])
def unite_kernel(
    bits_ptr: tl.tensor,
    union: Union,
    slab_start: tl.tensor,
    slab_size: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    capacity: tl.tensor,
    STEP: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    group = tl.num_programs(0) - 1 - tl.program_id(0)
    first, end = group * queries, tl.minimum((group + 1) * queries, slab_size)
    query = first + tl.arange(0, _MOST_QUERIES)
    start, stop = load_range(union.key_ranges, slab_start + query, query < end)
    end_word = tl.cdiv(tl.max(tl.where(start < stop, stop, 0)), 32)
    first_word = tl.min(tl.where(start < stop, start // 32, end_word)) & -4

    keys_ptr, count, last = union.keys + group.to(tl.int64) * capacity, 0, 0
    for at in range(first_word, end_word, _WORDS):
        word, marks = at + tl.arange(0, _WORDS), tl.zeros([_QUERIES, _WORDS], tl.int32)
        for some in range(first, end, _QUERIES):
            row = (some + tl.arange(0, _QUERIES)).to(tl.int64)[:, None]
            marks |= tl.load(bits_ptr + row * words + word, (row < end) & (word < end_word), 0)
        united, bit = tl.reduce_or(marks, 0), tl.arange(0, 32)[None, :]
        chosen = united[:, None] >> bit & 1  # [words, 32]
        key, each = 32 * word[:, None] + bit, tl.sum(chosen, 1)
        before = count + tl.cumsum(each) - each
        tl.store(keys_ptr + before[:, None] + tl.cumsum(chosen, 1) - 1, key, chosen != 0)
        if PLACES:
            places = before.to(tl.int64) << 32 | united.to(tl.uint32).to(tl.int64)
            tl.store(union.words + group.to(tl.int64) * words + word, places, word < end_word)
        count, last = count + tl.sum(each), tl.maximum(last, tl.max(key * chosen))
    spare = tl.arange(0, STEP)
    tl.store(keys_ptr + count + spare, last, spare < (-count & STEP - 1))
    tl.store(union.counts + group, count)


@triton.jit(do_not_specialize=["slab_start", "slab_size", "queries", "run"])
def leave_kernel(
    union: Union,
    crowded_ptr: tl.tensor,
    slab_start: tl.tensor,
    slab_size: tl.tensor,
    queries: tl.tensor,
    run: tl.tensor,
    share: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    query = tl.program_id(0) * run + tl.arange(0, RUN)
    real, token = (tl.arange(0, RUN) < run) & (query < slab_size), slab_start + query
    start, end = load_range(union.key_ranges, token, real)
    count = tl.load(union.counts + query // queries, real, 0)
    crowded = tl.sum(count - share * tl.maximum(end - start, 0)) > 0
    tl.debug_barrier()  # all counts have been read
    tl.store(
        union.counts + query // queries, tl.where(crowded, 0, count), real & (query % queries == 0)
    )
    tl.store(crowded_ptr + 2 * token, start, real)
    tl.store(crowded_ptr + 2 * token + 1, tl.where(crowded, end, start), real)


@triton.jit(do_not_specialize=["slab_size", "queries", "words", "capacity"])
def pack_kernel(
    bits_ptr: tl.tensor,
    union: Union,
    slab_size: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    capacity: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """A thread owns one word of a tile, and keeps the keys of its bits in registers."""
    runs = tl.cdiv(capacity, _TILES * STEP)
    group, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    count = tl.load(union.counts + group)
    if run * _TILES * STEP >= count:
        return
    word = run * 4 * _TILES + tl.arange(0, 4 * _TILES)
    keys: tl.tuple = ()
    listed = 0 * word
    for bit in tl.static_range(STEP // 4):
        place = word // 4 * STEP + word % 4 * 2 + (bit // 2 * 8 + bit % 2)
        keys += (tl.load(union.keys + group.to(tl.int64) * capacity + place, place < count, 0),)
        listed |= (place < count).to(tl.int32) << bit
    for query in range(group * queries, tl.minimum((group + 1) * queries, slab_size)):
        row, packed = tl.cast(query, tl.int64), 0 * word
        for bit in tl.static_range(STEP // 4):
            marks = tl.load(bits_ptr + row * words + (keys[bit] >> 5))
            packed |= (marks >> (keys[bit] & 31) & 1) << bit
        words_ptrs = union.words + row * (capacity // STEP * 4) + word
        tl.store(words_ptrs, packed & listed, word // 4 * STEP < count)


def unions(
    indices: Tensor,
    key_ranges: Tensor,
    keys: int,
    queries: int,
    step: int,
    *,
    check: bool = False,
    for_target: bool = False,
    crowded: Tensor | None = None,
) -> Iterator[tuple[range, Union]]:
    """Give each slab with the lists of its groups of `queries`, which the next overwrites.

    `check` refuses repeats. Lists `for_target` have each key's place, and no masks.
    Given `crowded`, queries whose union is most of what they see get an empty list. Their key
    ranges are written there for the masked kernels, and the other queries get empty ranges.
    """
    indices, key_ranges = adjacent_slots(indices), key_ranges.contiguous()
    capacity = ceil_div(min(keys, queries * indices.shape[1]), step) * step
    words = words_for(keys) if for_target else queries * (capacity // step) * 4
    word = torch.int64 if for_target else torch.int32
    each = (4 * capacity + word.itemsize * words) // queries + 4 * words_for(keys)
    slabs = list(config.slabs(len(indices), each, queries))
    groups = ceil_div(len(slabs[0]), queries)
    counts = key_ranges.new_empty(groups, dtype=torch.int32)
    lists = counts.new_empty(groups, capacity)
    union = Union(counts, lists, key_ranges.new_empty(groups, words, dtype=word), key_ranges)
    for slab in slabs:
        bits, groups = (
            mark(indices, key_ranges, slab, range(keys), check),
            ceil_div(len(slab), queries),
        )
        sizes = {"slab_size": len(slab), "queries": queries, "capacity": capacity, "STEP": step}
        common = {"bits_ptr": bits, "union": union, "words": bits.shape[1], **sizes}
        unite_kernel[(groups,)](
            **common, slab_start=slab.start, PLACES=for_target, num_warps=8, enable_fp_fusion=True
        )
        if crowded is not None:
            run = config.CROWDED_RUN // queries * queries
            leave_kernel[(ceil_div(len(slab), run),)](
                union=union,
                crowded_ptr=crowded,
                slab_start=slab.start,
                slab_size=len(slab),
                queries=queries,
                run=run,
                share=config.CROWDED,
                RUN=config.CROWDED_RUN,
                enable_fp_fusion=True,
            )
        if not for_target:
            pack_kernel[(groups * ceil_div(capacity, _TILES.value * step),)](
                **common, enable_fp_fusion=True
            )
        del bits, common
        yield slab, union
