"""The forward for few heads, for small channel counts, and for GPUs other than Hopper.

One program owns one query and 16 or 32 heads. Scores and the output are held transposed, with
heads last, since tensor cores need 64 rows but take few columns. A program loads a tile and then
computes on it; a second one on the same multiprocessor fills the gaps.
"""

from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from ..._shared.gathering import compiling as tools
from ..._shared.gathering.compiling import dtype_name, packed, rows_packed
from ..._shared.gathering.loads import (
    CHUNK,
    GROUP,
    PRELUDE,
    TILE,
    Signature,
    finish_copies,
    gather,
    load_heads,
    padded,
    read_indices,
    resolve_rows,
    share_rows,
    split_item,
    swizzle,
)
from ..._shared.gathering.plan import build_plan, make_plan
from ..._shared.scoring import Scoring
from . import config
from .forward_hopper import forward_hopper_kernel, programs_for
from .primitives import NO_SCORE, output_scale, sink_of, store_statistics
from .repeats import distinct_rows
from .scoring import Maths


def forward_kernel(
    dtype: str, dim: int, dim_v: int, heads: int, wgmma: bool, maths: Maths | None
) -> Any:
    sig = Signature(dtype, dim, dim_v)
    values, by_row = padded(dim_v), T.GemmWarpPolicy.FullRow
    batch = heads // 4 if wgmma else 1  # batched reductions do not compile for sm_100

    @T.prim_func
    def mla_forward(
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
    ) -> None:
        items = sig.tokens * T.ceildiv(sig.heads, heads)
        with T.Kernel(items, threads=GROUP, prelude=PRELUDE) as program:
            queries = T.alloc_shared((heads, padded(dim)), dtype)
            keys = T.alloc_shared((1, TILE, padded(dim)), dtype)
            p = T.alloc_shared((heads, TILE), dtype)
            tile_rows = T.alloc_shared((1, TILE), "int32")
            swizzle(queries, keys, p)
            scores = T.alloc_fragment((TILE, heads), "float32")
            sums = T.alloc_fragment((TILE, heads), "float32")
            total = T.alloc_fragment((values, heads), "float32")
            row_max = T.alloc_fragment((heads,), "float32")
            reduced = T.alloc_fragment((heads,), "float32")
            factor = T.alloc_fragment((heads,), "float32")
            rows = T.alloc_local((4,), "int32")

            # Backwards, so that the longest rows start first.
            token, first_head = split_item(items - 1 - program, sig.heads, heads)
            start, visible = plan[token, 0], plan[token, 1]
            first_tile, end_tile = plan[token, 2], plan[token, 3]
            load_heads(queries, q, token, first_head)
            read_indices(rows, indices, token, first_tile)
            T.clear(total)
            T.clear(sums)
            T.fill(row_max, NO_SCORE)

            for tile in T.serial(first_tile, end_tile):
                resolve_rows(rows, rows, start, visible)
                T.sync_threads()
                gather(keys, 0, kv, rows, 0, padded(dim) // CHUNK)
                share_rows(tile_rows, 0, rows)
                read_indices(rows, indices, token, tile + 1)
                finish_copies()

                T.gemm(keys[0, :, :], queries, scores, False, True, by_row, clear_accum=True)
                if maths is not None:
                    for s, h in T.Parallel(TILE, heads):
                        scores[s, h] = maths.score(
                            scores[s, h], first_head + h, start + visible - 1, tile_rows[0, s]
                        )
                for s, h in T.Parallel(TILE, heads):
                    scores[s, h] = T.Select(
                        tile_rows[0, s] < 0, -T.infinity("float32"), scores[s, h] * log2_scale
                    )
                T.reduce_max(scores, reduced, dim=0, batch=batch)
                for h in T.Parallel(heads):
                    reduced[h] = T.max(row_max[h], reduced[h])
                    factor[h] = T.exp2(row_max[h] - reduced[h])
                    row_max[h] = reduced[h]
                for s, h in T.Parallel(TILE, heads):
                    scores[s, h] = T.exp2(scores[s, h] - row_max[h])
                    sums[s, h] = sums[s, h] * factor[h] + scores[s, h]
                for s, h in T.Parallel(TILE, heads):
                    p[h, s] = scores[s, h]
                if wgmma:
                    T.fence_proxy_async()
                for c, h in T.Parallel(values, heads):
                    total[c, h] *= factor[h]
                T.gemm(keys[0, :, :values], p, total, True, True, by_row)

            finish_copies()
            T.reduce_sum(sums, reduced, dim=0)
            for h in T.Parallel(heads):
                head_sink = sink_of(sink, first_head + h)
                factor[h] = output_scale(row_max[h], reduced[h], head_sink)
            for h in T.Parallel(heads):
                statistics = sink_of(sink, first_head + h), row_max[h], row_max[h], reduced[h]
                store_statistics(lse, keys_lse, max_logits, token, first_head + h, *statistics)
            for c, h in T.Parallel(values, heads):
                queries[h, c] = total[c, h] * factor[h]
            for h, c in T.Parallel(heads, values):
                if T.And(first_head + h < sig.heads, c < dim_v):
                    out[T.int64(token), first_head + h, c] = queries[h, c]

    return mla_forward


def forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the forward. See `reference.forward`."""
    (tokens, heads, dim), gpu, indices = q.shape, tools.gpu_of(q), rows_packed(indices)
    out = q.new_empty(tokens, heads, dim_v)
    lse, keys_lse, max_logits = (q.new_empty(tokens, heads, dtype=torch.float32) for _ in range(3))
    results, sink = (out, lse, keys_lse, max_logits), lse.new_empty(0) if sink is None else sink
    dtype, maths = dtype_name(q.dtype), Maths.of(scoring)
    if config.fits_hopper_forward(gpu, heads, dim, dim_v):
        kernel = tools.build(forward_hopper_kernel, gpu, dtype, dim, maths, own_barriers=True)
        programs = [programs_for(q, gpu.multiprocessors)]
    else:
        sizes, programs = (dim, dim_v, config.narrow_heads(gpu, heads)), []
        kernel = tools.build(forward_kernel, gpu, dtype, *sizes, gpu.wgmma, maths, overlay=True)
    build_plan(gpu)
    distinct_rows(indices, key_ranges, wanted=False)
    plan = make_plan(indices, key_ranges, len(kv), gpu)
    inputs = packed(q), packed(kv), indices, plan, packed(sink)
    kernel(*inputs, *results, scoring.log2_scale, *programs)
    return results
