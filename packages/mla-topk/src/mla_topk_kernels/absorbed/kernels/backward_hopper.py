"""The backward on Hopper.

    grad_scores = scale·P ∘ (grad_out·vᵀ - delta)
    grad_q = grad_scores·kv        grad_kv += grad_scoresᵀ·q + Pᵀ·grad_out

One program owns 64 heads: of one query, or of several (see `teams`). Its time is set by how fast L2
can add into grad_kv, so one warp group does nothing else, and is kept a tile behind the others:

    scorer      computes P and grad_scores, as [slots, heads], and up to half of grad_q
    loader      gathers the kv tile, and computes the rest of grad_q
    scatterer   takes P and grad_scores into registers, and turns them into grad_kv piece by piece

Shared memory holds q, grad_out and a single tile. Summing two programs' shares within a cluster
first would not help: it halves the adds, but as many bytes leave each multiprocessor.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from ..._shared.gathering import fragments, sweep
from ..._shared.gathering.loads import (
    CHUNK,
    GROUP,
    PRELUDE,
    TILE,
    Buffer,
    Signature,
    gather,
    load_heads,
    padded,
    read_indices,
    resolve_rows,
    share_rows,
    split_item,
    swizzle,
    thread_in_group,
)
from . import teams
from .primitives import add_mass, compute_delta, log2_lse
from .scoring import Maths, exponent

HEADS = 64
_PIECE = 32  # channels of grad_kv that are computed and sent together: one 128-byte line


@T.macro
def _start_product(product: Buffer, keys: Buffer, heads: Buffer) -> None:
    """Start keys·headsᵀ over all the channels that `heads` has."""
    T.wgmma_gemm(keys[0, :, :CHUNK], heads[:, :CHUNK], product, transpose_B=True, clear_accum=True)
    # Unrolled, the compiler would keep every step's descriptors in registers, and spill.
    for chunk in T.unroll(1, heads.shape[1] // CHUNK, unroll_factor=1):
        T.wgmma_gemm(
            keys[0, :, chunk * CHUNK : (chunk + 1) * CHUNK],
            heads[:, chunk * CHUNK : (chunk + 1) * CHUNK],
            product,
            transpose_B=True,
        )


def _scatter_tile(
    grad_kv: Buffer,
    targets: Buffer,
    grad_scores: Buffer,
    queries: Buffer,
    p: Buffer,
    upstream: Buffer,
    pieces: tuple[Buffer, Buffer],
    add: bool,
) -> None:
    """Emit the scatter of one tile. One piece's products run while the one before is sent."""

    dim, dim_v = grad_kv.shape[1].value, upstream.shape[1].value

    @T.macro
    def multiply(piece: Buffer, channel: int) -> None:
        T.wgmma_gemm(grad_scores, queries[:, channel : channel + _PIECE], piece, clear_accum=True)
        if channel < dim_v:
            T.wgmma_gemm(p, upstream[:, channel : channel + _PIECE], piece)

    @T.macro
    def send(piece: Buffer, channel: int, still_running: int) -> None:
        T.wait_wgmma(still_running)
        T.warpgroup_fence_operand(piece, num_regs=_PIECE // 2)
        fragments.scatter(grad_kv, channel, piece, targets, add)

    channels = range(0, dim, _PIECE)
    for step, channel in enumerate(channels):
        multiply(pieces[step % 2], channel)
        if step > 0:
            send(pieces[1 - step % 2], channel - _PIECE, 2 if channel < dim_v else 1)
    send(pieces[step % 2], channel, 0)


def backward_hopper_kernel(
    dtype: str,
    dim: int,
    dim_v: int,
    with_mass: bool,
    shares: str | None,
    in_teams: bool,
    maths: Maths | None,
) -> Any:
    """Given the dtype of `shares`, it stores those in the place of adding to grad_kv.

    `in_teams`, it takes the results of `teams.unite` for its indices and its plan. A team's
    heads are of several queries, so that is for plain scores only.
    """
    sig, width = Signature(dtype, dim, dim_v), padded(dim)
    # grad_q's parts end here and at `dim`. An accumulator has at most four chunks.
    end = min(dim // CHUNK, 8) * CHUNK
    half = end // (2 * CHUNK) * CHUNK

    @T.prim_func
    def mla_backward_hopper(
        q: sig.q,
        kv: sig.kv,
        indices: sig.indices,
        plan: sig.plan,
        out: sig.out,
        lse: sig.per_head,
        grad_out: sig.out,
        grad_lse: sig.per_head,
        grad_q: sig.q,
        grad_kv: T.Tensor((T.dynamic("grad_rows"), dim), shares or "float32"),
        delta: sig.per_head,
        mass: T.Tensor((T.dynamic("mass_rows"), sig.topk), "float32"),
        clock: sig.clock,
        team_size: T.int32,
        scale: T.float32,
    ) -> None:
        items = sig.tokens * T.ceildiv(sig.heads, HEADS)
        with T.Kernel(items, threads=3 * GROUP, prelude=PRELUDE) as program:
            queries = T.alloc_shared((HEADS, width), dtype)
            upstream = T.alloc_shared((HEADS, dim_v), dtype)
            keys = T.alloc_shared((1, TILE, width), dtype)
            p_shared = T.alloc_shared((TILE, HEADS), dtype)
            grad_shared = T.alloc_shared((TILE, HEADS), dtype)
            tile_rows = T.alloc_shared((2, TILE), "int32")
            row_lse = T.alloc_shared((HEADS,), "float32")
            row_delta = T.alloc_shared((HEADS,), "float32")
            row_bit = T.alloc_shared((HEADS,), "int32")
            swizzle(queries, upstream, keys, p_shared, grad_shared)

            heads_ready = T.alloc_barrier(2 * GROUP)
            keys_ready, keys_free = T.alloc_barrier(2 * GROUP), T.alloc_barrier(2 * GROUP)
            grad_ready, grad_free = T.alloc_barrier(GROUP), T.alloc_barrier(GROUP)

            # Backwards, so that the longest rows start first.
            if in_teams:
                token = teams.token_of(items - 1 - program, sig.tokens, team_size)
                first_head, end_head, first_tile = 0, plan[token, 0] * sig.heads, 0
            else:
                token, first_head = split_item(items - 1 - program, sig.heads, HEADS)
                end_head, first_tile = sig.heads, plan[token, 2]
            tiles = plan[token, 3] - first_tile

            if in_teams and end_head == 0:  # the team's leader serves this query
                pass

            elif T.get_thread_binding() < GROUP:
                T.set_max_nreg(200, 1)
                left = T.alloc_fragment((HEADS, half), "float32")
                product = T.alloc_fragment((TILE, HEADS), "float32")
                rounded = T.alloc_fragment((TILE, HEADS), dtype)
                slopes = T.alloc_fragment((TILE, HEADS), "float32")
                load_heads(queries, q, token, first_head, end_head=end_head)
                load_heads(upstream, grad_out, token, first_head, end_head=end_head)
                T.cp_async_barrier_noinc(heads_ready[0])
                if thread_in_group() < HEADS:
                    head = first_head + thread_in_group()
                    row_lse[thread_in_group()] = log2_lse(lse, token, head, end_head)
                    if in_teams:
                        row_bit[thread_in_group()] = teams.bit_of(head, sig.heads)
                T.barrier_arrive(heads_ready)
                T.clear(left)
                T.barrier_wait(heads_ready, 0)
                for tile in T.serial(tiles):
                    T.barrier_wait(keys_ready, tile & 1)
                    T.fence_proxy_async()
                    _start_product(product, keys, queries)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(product, num_regs=32)
                    for s, h in T.Parallel(TILE, HEADS):
                        entry = tile_rows[tile & 1, s]
                        at = first_head + h, plan[token, 0] + plan[token, 1] - 1, entry
                        if maths is not None:
                            slopes[s, h] = maths.slope(product[s, h], *at)
                        product[s, h] = T.Select(
                            entry & row_bit[h] == 0 if in_teams else entry < 0,
                            0.0,
                            T.exp2(exponent(maths, product[s, h], scale, *at) - row_lse[h]),
                        )
                    T.copy(product, rounded)
                    if with_mass:
                        add_mass(mass, token, first_tile + tile, product)
                    _start_product(product, keys, upstream)
                    T.barrier_wait(grad_free, tile & 1)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(product, num_regs=32)
                    for s, h in T.Parallel(TILE, HEADS):
                        product[s, h] = scale * (product[s, h] - row_delta[h]) * rounded[s, h]
                        if maths is not None:  # a masked pair's slope may be NaN
                            product[s, h] = T.Select(
                                product[s, h] == 0, 0.0, product[s, h] * slopes[s, h]
                            )
                    T.copy(product, grad_shared)
                    T.copy(rounded, p_shared)
                    T.fence_proxy_async()
                    T.barrier_arrive(grad_ready)

                    T.barrier_wait(grad_ready, tile & 1)
                    T.wgmma_gemm(grad_shared, keys[0, :, :half], left, transpose_A=True)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(left, num_regs=half // 2)
                    T.barrier_arrive(keys_free)
                fragments.store(grad_q, token, first_head, 0, left, end_head)

            elif T.get_thread_binding() < 2 * GROUP:
                T.set_max_nreg(192, 1)
                right = T.alloc_fragment((HEADS, end - half), "float32")
                rest = T.alloc_fragment((HEADS, max(dim - end, _PIECE)), "float32")
                rows = T.alloc_local((4,), "int32")
                start, visible, length = plan[token, 0], plan[token, 1], plan[token, 2]
                read = partial(teams.read_entries, length=length) if in_teams else read_indices
                read(rows, indices, token, first_tile)
                T.clear(right)
                if dim > end:
                    T.clear(rest)
                sweep.wait_for_wave(clock, visible, dim)
                for tile in T.serial(tiles):
                    if not in_teams:
                        resolve_rows(rows, rows, start, visible)
                    T.barrier_wait(keys_free, (tile + 1) & 1)
                    share_rows(tile_rows, tile & 1, rows)
                    T.barrier_arrive(keys_ready)
                    if in_teams:
                        teams.keep_rows(rows)
                    gather(keys, 0, kv, rows, 0, width // CHUNK)
                    T.cp_async_barrier_noinc(keys_ready[0])
                    read(rows, indices, token, first_tile + tile + 1)

                    T.barrier_wait(grad_ready, tile & 1)
                    T.wgmma_gemm(grad_shared, keys[0, :, half:end], right, transpose_A=True)
                    if dim > end:
                        T.wgmma_gemm(grad_shared, keys[0, :, end:dim], rest, transpose_A=True)
                    T.wait_wgmma(0)
                    T.warpgroup_fence_operand(right, num_regs=(end - half) // 2)
                    if dim > end:
                        T.warpgroup_fence_operand(rest, num_regs=(dim - end) // 2)
                    T.barrier_arrive(keys_free)
                sweep.finish(clock, visible, dim)
                fragments.store(grad_q, token, first_head, half, right, end_head)
                if dim > end:
                    fragments.store(grad_q, token, first_head, end, rest, end_head)

            else:
                T.set_max_nreg(112, 0)
                p = T.alloc_fragment((TILE, HEADS), dtype)
                grad_scores = T.alloc_fragment((TILE, HEADS), dtype)
                even = T.alloc_fragment((TILE, _PIECE), "float32")
                odd = T.alloc_fragment((TILE, _PIECE), "float32")
                targets = T.alloc_local((4,), "int32")
                own_heads = token, first_head, end_head
                compute_delta(row_delta, delta, out, grad_out, grad_lse, *own_heads, tiles > 0)
                T.barrier_arrive(grad_free)  # the first one also says that delta is there
                for tile in T.serial(tiles):
                    T.barrier_wait(grad_ready, tile & 1)
                    T.copy(p_shared, p)
                    T.copy(grad_shared, grad_scores)
                    for i in T.unroll(4):
                        targets[i] = tile_rows[tile & 1, fragments.scatter_row(i)]
                        if shares:
                            slot = (first_tile + tile) * TILE + fragments.scatter_row(i)
                            own = (items - 1 - program) * sig.topk + slot
                            targets[i] = T.Select(targets[i] < 0, -1, own)
                    if in_teams:
                        teams.keep_rows(targets)
                    T.barrier_arrive(grad_free)
                    _scatter_tile(
                        grad_kv, targets, grad_scores, queries, p, upstream, (even, odd), not shares
                    )

    return mla_backward_hopper
