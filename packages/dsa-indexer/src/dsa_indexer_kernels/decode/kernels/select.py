"""Top-k on paged keys: score a slab of queries, then select in each row.

One program owns one row. With few long rows, a first round narrows each down, a part to a program.
The algorithm is in `select.cuh`.
"""

from pathlib import Path
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from ..._shared.gathering import compiling as tools
from ..._shared.gathering.compiling import packed
from ..._shared.runtime.sizes import ceil_div
from ...kernels.config import SCRATCH_BYTES
from ...kernels.select import with_radix_search
from . import config
from .score import Rows, score

_SOURCE = with_radix_search(
    Path(__file__).with_suffix(".cuh"), config.SELECT_THREADS, per_thread=8, run=8
)


def nominate_kernel() -> Any:
    rows, width, narrowed = map(T.dynamic, ("rows", "width", "narrowed"))

    @T.prim_func
    def indexer_nominate(
        scores: T.Tensor((rows, width), "int32"),
        seen: T.Tensor((rows, 2), "int32"),
        best: T.Tensor((rows, narrowed), "int32"),
        nominees: T.Tensor((rows, narrowed), "int32"),
        parts: T.int32,
        topk: T.int32,
        capacity: T.int32,
    ) -> None:
        with T.Kernel(rows, parts, threads=config.SELECT_THREADS, prelude=_SOURCE) as (row, part):
            T.call_extern(
                "void",
                "selection::nominate",
                T.access_ptr(scores[T.int64(row), 0], "r"),
                *(seen[row, 1], part, parts, topk, capacity),
                T.access_ptr(best[T.int64(row), part * capacity], "w"),
                T.access_ptr(nominees[T.int64(row), part * capacity], "w"),
            )

    return indexer_nominate


def elect_kernel() -> Any:
    rows, width, topk = map(T.dynamic, ("rows", "width", "topk"))

    @T.prim_func
    def indexer_elect(
        scores: T.Tensor((rows, width), "int32"),
        seen: T.Tensor((rows, 2), "int32"),
        nominees: T.Tensor((rows, T.dynamic("narrowed")), "int32"),
        page_table: T.Tensor((T.dynamic("requests"), T.dynamic("pages")), "int32"),
        indices: T.Tensor((rows, topk), "int32"),
        slots: T.Tensor((rows, topk), "int32"),
        nominated: T.int32,
        page_size: T.int32,
    ) -> None:
        with T.Kernel(rows, threads=config.SELECT_THREADS, prelude=_SOURCE) as row:
            T.call_extern(
                "void",
                "selection::elect",
                T.access_ptr(scores[T.int64(row), 0], "r"),
                T.Select(nominated > 0, nominated, seen[row, 1]),
                T.access_ptr(nominees[T.int64(row), 0], "r"),
                *(nominated > 0, topk),
                T.access_ptr(page_table[T.int64(seen[row, 0]), 0], "r"),
                page_size,
                T.access_ptr(indices[T.int64(row), 0], "w"),
                T.access_ptr(slots[T.int64(row), 0], "w"),
            )

    return indexer_elect


def _select(rows: Rows, page_table: Tensor, page_size: int, count: int) -> tuple[Tensor, Tensor]:
    (scores, seen), gpu = rows, tools.gpu_of(page_table)
    tokens, longest = scores.shape
    parts = config.select_parts(tokens, longest, count, gpu.multiprocessors)
    nominees, nominated = seen, 0  # without a first round they are not read
    if parts > 1:
        capacity = ceil_div(count, 4) * 4
        nominated = parts * capacity
        best, nominees = seen.new_empty(tokens, nominated), seen.new_empty(tokens, nominated)
        tools.build(nominate_kernel, gpu)(scores, seen, best, nominees, parts, count, capacity)
        scores = best
    indices, slots = seen.new_empty(tokens, count), seen.new_empty(tokens, count)
    elect = tools.build(elect_kernel, gpu)
    elect(scores, seen, nominees, page_table, indices, slots, nominated, page_size)
    return indices, slots


def topk(
    q: Tensor,
    weights: Tensor,
    q_scale: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    requests: Tensor | None,
    count: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Launch the selection. See `reference.topk`."""
    weights, page_table, lengths = (x.contiguous() for x in (weights, page_table, lengths))
    q_scale, requests = (None if x is None else x.contiguous() for x in (q_scale, requests))
    inputs = packed(q), weights, q_scale, cache, page_table, lengths, requests, scale
    width = ceil_div(page_table.shape[1] * cache.shape[1], config.KEYS) * config.KEYS
    size, results = max(1, SCRATCH_BYTES // (4 * width)), []
    for first in range(0, len(q), size):
        slab = range(first, min(first + size, len(q)))
        rows = Rows(lengths.new_empty(len(slab), width), lengths.new_empty(len(slab), 2))
        score(*inputs, slab, rows, tools.gpu_of(q).multiprocessors)
        results.append(_select(rows, page_table, cache.shape[1], count))
        del rows  # so that the next slab can take their memory
    indices, slots = (x[0] if len(x) == 1 else torch.cat(x) for x in zip(*results, strict=True))
    return indices, slots
