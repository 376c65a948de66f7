"""The backward for small channel counts and for GPUs other than Hopper.

    grad_scores = scale·P ∘ (grad_out·vᵀ - delta)
    grad_q = grad_scores·kv        grad_kv += grad_scoresᵀ·q + Pᵀ·grad_out

One program owns one query and 16 or 32 heads, with heads last as in `forward`. It adds each
tile's share into an fp32 grad_kv, 64 channels at a time.
"""

from typing import Any

import tilelang.language as T
import torch
from torch import Tensor

from .._shared.checks import alert_not_deterministic
from .._shared.gathering import compiling as tools
from .._shared.gathering import fragments, sweep
from .._shared.gathering.compiling import dtype_name, packed, rows_packed
from .._shared.gathering.loads import (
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
from .._shared.gathering.plan import make_plan
from . import config
from .backward_hopper import backward_hopper_kernel
from .primitives import LOG2_E, add_mass, compute_delta, log2_lse


def backward_kernel(
    dtype: str, dim: int, dim_v: int, heads: int, wgmma: bool, with_mass: bool
) -> Any:
    sig = Signature(dtype, dim, dim_v)
    channels, values, by_row = padded(dim), padded(dim_v), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def mla_backward(
        q: sig.q,
        kv: sig.kv,
        indices: sig.indices,
        plan: sig.plan,
        out: sig.out,
        lse: sig.per_head,
        grad_out: sig.out,
        grad_lse: sig.per_head,
        grad_q: sig.q,
        grad_kv: sig.grad_kv,
        delta: sig.per_head,
        mass: T.Tensor((T.dynamic("mass_rows"), sig.topk), "float32"),
        clock: sig.clock,
        wave: T.int32,
        scale: T.float32,
    ) -> None:
        items = sig.tokens * T.ceildiv(sig.heads, heads)
        with T.Kernel(items, threads=GROUP, prelude=PRELUDE) as program:
            queries = T.alloc_shared((heads, channels), dtype)
            upstream = T.alloc_shared((heads, values), dtype)
            keys = T.alloc_shared((1, TILE, channels), dtype)
            grad_shared = T.alloc_shared((heads, TILE), dtype)
            tile_rows = T.alloc_shared((1, TILE), "int32")
            delta_shared = T.alloc_shared((heads,), "float32")
            swizzle(queries, upstream, keys, grad_shared)
            scores = T.alloc_fragment((TILE, heads), "float32")
            grad_p = T.alloc_fragment((TILE, heads), "float32")
            p = T.alloc_fragment((TILE, heads), dtype)
            grad_scores = T.alloc_fragment((TILE, heads), dtype)
            total = T.alloc_fragment((channels, heads), "float32")
            piece = T.alloc_fragment((TILE, CHUNK), "float32")
            head_lse = T.alloc_fragment((heads,), "float32")
            rows = T.alloc_local((4,), "int32")

            # Backwards, so that the longest rows start first.
            token, first_head = split_item(items - 1 - program, sig.heads, heads)
            start, visible = plan[token, 0], plan[token, 1]
            first_tile, end_tile = plan[token, 2], plan[token, 3]
            load_heads(queries, q, token, first_head)
            load_heads(upstream, grad_out, token, first_head)
            read_indices(rows, indices, token, first_tile)
            compute_delta(
                delta_shared, delta, out, grad_out, grad_lse, token, first_head, end_tile > 0
            )
            for h in T.Parallel(heads):
                head_lse[h] = log2_lse(lse, token, first_head + h)
            T.clear(total)

            sweep.wait_for_wave(clock, program, wave, visible, dim)
            for tile in T.serial(first_tile, end_tile):
                resolve_rows(rows, rows, start, visible)
                T.sync_threads()
                gather(keys, 0, kv, rows, 0, channels // CHUNK)
                share_rows(tile_rows, 0, rows)
                read_indices(rows, indices, token, tile + 1)
                finish_copies()

                T.gemm(keys[0, :, :], queries, scores, False, True, by_row, clear_accum=True)
                T.gemm(keys[0, :, :values], upstream, grad_p, False, True, by_row, clear_accum=True)
                for s, h in T.Parallel(TILE, heads):
                    scores[s, h] = T.Select(
                        tile_rows[0, s] < 0,
                        0.0,
                        T.exp2(scores[s, h] * (scale * LOG2_E) - head_lse[h]),
                    )
                    grad_p[s, h] = scale * scores[s, h] * (grad_p[s, h] - delta_shared[h])
                if with_mass:
                    add_mass(mass, token, tile, scores)
                T.copy(scores, p)
                T.copy(grad_p, grad_scores)
                for s, h in T.Parallel(TILE, heads):
                    grad_shared[h, s] = grad_scores[s, h]
                if wgmma:
                    T.fence_proxy_async()
                T.gemm(keys[0, :, :], grad_shared, total, True, True, by_row)

                for chunk in T.serial(channels // CHUNK):
                    first = chunk * CHUNK
                    T.clear(piece)
                    T.gemm(grad_scores, queries[:, first : first + CHUNK], piece, policy=by_row)
                    if first < values:
                        T.gemm(p, upstream[:, first : first + CHUNK], piece, policy=by_row)
                    for s, c in T.Parallel(TILE, CHUNK):
                        if T.And(tile_rows[0, s] >= 0, first + c < dim):
                            T.atomic_add(grad_kv[T.int64(tile_rows[0, s]), first + c], piece[s, c])

            sweep.finish(clock)
            finish_copies()
            for c, h in T.Parallel(channels, heads):
                queries[h, c] = total[c, h]
            for h, c in T.Parallel(heads, channels):
                if T.And(first_head + h < sig.heads, c < dim):
                    grad_q[T.int64(token), first_head + h, c] = queries[h, c]

    return mla_backward


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    with_mass: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward. See `reference.backward`."""
    alert_not_deterministic("sparse_mla's backward on CUDA")
    (_, heads, dim), dim_v = q.shape, out.shape[2]
    gpu, indices = tools.gpu_of(q), rows_packed(indices)
    grad_q, delta = q.new_empty(q.shape), lse.new_empty(lse.shape)
    sums = kv.new_zeros(kv.shape, dtype=torch.float32)
    mass = sums.new_zeros(len(q) if with_mass else 1, indices.shape[1])
    if in_step := sweep.sweeps(kv, indices):
        indices, slots = sweep.sort_rows(indices, key_ranges, with_mass)
    plan, clock = (
        make_plan(indices, key_ranges, len(kv), gpu),
        sweep.new_clock(q, in_step),
    )
    saved = map(packed, (out, lse, grad_out, grad_lse))
    inputs = packed(q), packed(kv), indices, plan, *saved
    args = *inputs, grad_q, sums, delta, mass, clock, gpu.multiprocessors, scale
    if config.fits_hopper_kernels(gpu, dim, dim_v):
        kernel = tools.build(
            backward_hopper_kernel, gpu, dtype_name(q), dim, with_mass, own_barriers=True
        )
        kernel(*args)
        sums = fragments.unshuffle(sums)
    else:
        narrow = config.narrow_heads(heads)
        tools.build(backward_kernel, gpu, dtype_name(q), dim, dim_v, narrow, gpu.wgmma, with_mass)(
            *args
        )
    if in_step and with_mass:
        mass = torch.empty_like(mass).scatter_(1, slots, mass)
    grad_kv = sums.to(kv.dtype, memory_format=torch.contiguous_format).view(kv.shape)
    return grad_q, grad_kv, delta, mass if with_mass else mass.new_empty(0)
