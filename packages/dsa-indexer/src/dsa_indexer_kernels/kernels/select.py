"""Top-k selection: score a slab of queries into a reused buffer, then select in each row.

One program owns one row. The algorithm is in `radix.cuh`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from .._shared.gathering import compiling as tools
from .._shared.gathering.compiling import packed
from .._shared.runtime.sizes import ceil_div
from . import config
from .score import score, score_width

_THREADS, _WORKSPACE_WORDS, _SHORTLIST = 256, 2048 + 32, 4096  # as in select.cuh
_RESIDENT = 4  # programs on a multiprocessor, which hide each other's barriers


def with_radix_search(source: Path, threads: int, per_thread: int, run: int) -> str:
    """CUDA source, after `radix.cuh` and the constants that it needs."""
    sizes = f"THREADS = {threads}, PER_THREAD = {per_thread}, RUN = {run}"
    texts = (path.read_text("utf-8") for path in (Path(__file__).with_name("radix.cuh"), source))
    return f"namespace selection {{ constexpr int {sizes}; }}\n{''.join(texts)}"


_SOURCE = with_radix_search(Path(__file__).with_suffix(".cuh"), _THREADS, per_thread=16, run=4)


def select_kernel(capacity: int) -> Any:
    rows, width, tokens, topk = map(T.dynamic, ("rows", "width", "tokens", "topk"))

    @T.prim_func
    def indexer_select(
        scores: T.Tensor((rows, width), "float32"),
        key_ranges: T.Tensor((tokens, 2), "int32"),
        indices: T.Tensor((tokens, topk), "int32"),
        probs: T.Tensor((tokens, topk), "float32"),
        first_token: T.int32,
        count: T.int32,
    ) -> None:
        with T.Kernel(count, threads=_THREADS, prelude=_SOURCE) as program:
            T.annotate_min_blocks_per_sm(_RESIDENT)
            memory = T.alloc_shared(
                (_WORKSPACE_WORDS + max(2 * capacity, 2 * _SHORTLIST),), "int32"
            )
            row = T.int64(count - 1 - program)  # the longest rows start first
            token = first_token + row
            T.call_extern(
                "void",
                "selection::select",
                T.access_ptr(scores[row, 0], "r"),
                key_ranges[token, 0],
                key_ranges[token, 1],
                topk,
                T.access_ptr(indices[token, 0], "w"),
                T.access_ptr(probs[token, 0], "w"),
                T.access_ptr(memory[0], "rw"),
            )

    return indexer_select


def _in_turns(launch: Callable[[range, Tensor], None], slabs: list[range], scratch: Tensor) -> None:
    """Give two streams every other slab, and a half of the scratch each.

    One's scoring then fills the multiprocessors that the other's last rows leave idle.
    """
    streams = torch.cuda.current_stream(), torch.cuda.Stream()
    streams[1].wait_stream(streams[0])
    try:
        for turn, slab in enumerate(slabs):
            with torch.cuda.stream(streams[turn % 2]):
                launch(slab, scratch[turn % 2])
    finally:
        streams[0].wait_stream(streams[1])


def topk(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    key_ranges: Tensor,
    count: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Launch the selection. See `reference.topk`."""
    q, weights, k, key_ranges = map(packed, (q, weights, k, key_ranges))
    k_scale = None if k_scale is None else packed(k_scale)
    tokens, width = q.shape[0], score_width(k)
    indices = key_ranges.new_empty(tokens, count)
    probs = torch.empty_like(indices, dtype=torch.float32)
    select = tools.build(select_kernel, tools.gpu_of(q), config.select_capacity(count))

    def launch(slab: range, scores: Tensor) -> None:
        score(q, weights, k, k_scale, key_ranges, scale, slab, scores)
        select(scores, key_ranges, indices, probs, slab.start, len(slab))

    if 4 * tokens * width <= config.SCRATCH_BYTES:
        launch(range(tokens), probs.new_empty(tokens, width))
    else:
        size = ceil_div(tokens, ceil_div(tokens, max(1, config.SCRATCH_BYTES // (8 * width))))
        slabs = [range(tokens)[first : first + size] for first in range(0, tokens, size)]
        _in_turns(launch, slabs, probs.new_empty(2, size, width))
    return indices, probs
