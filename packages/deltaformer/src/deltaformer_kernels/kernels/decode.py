"""Appending a few tokens to a cache: one split-KV pass over it, then a small finish.

In the pass, one program owns a slice of one head's cache, and leaves its share of the new
queries' softmax and of a = P·u. The slices are cut from each row's own length on the device, so
the grid depends on shapes alone and can be captured. In the finish, one program owns one head:
it merges the shares, solves among the new tokens as the forward does, and writes the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.sizes import padded_dim
from .._shared.triton_tools.softmax import LOG2_E, NO_SCORE, softmax_step
from .config import configs_for, decode_programs, multiprocessors
from .memory import Rows, load_beta, read_rows, store_rows
from .primitives import finish_softmax, gates, invert, solve

_SIZES = ["tokens", "capacity", "heads", "ratio", "splits"]


@triton.jit
def _rows(token: tl.tensor, head: tl.tensor, heads: tl.tensor, valid: tl.tensor) -> Rows:
    return Rows(token * heads + head, tl.arange(0, valid.shape[0]) * heads, valid)


@triton.jit(do_not_specialize=_SIZES)
def decode_split_kernel(
    q_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    u_cache_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    part_a_ptr: tl.tensor,
    part_max_ptr: tl.tensor,
    part_sum_ptr: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
    LOOP_BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    batch, split = (program // heads // splits).to(tl.int64), program // heads % splits
    head, length = program % heads, tl.minimum(tl.load(lengths_ptr + batch), capacity)
    share = tl.cdiv(length, splits * LOOP_BLOCK) * LOOP_BLOCK
    valid = tl.arange(0, BLOCK) < tokens
    q = read_rows(q_ptr, _rows(batch * tokens, head, heads, valid), DIM, BLOCK_D)  # [BLOCK, D]

    row_max = tl.full([BLOCK], NO_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK], tl.float32)
    a = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for key in range(split * share, tl.minimum((split + 1) * share, length), LOOP_BLOCK):
        token, cached = batch * capacity + key, key + tl.arange(0, LOOP_BLOCK) < length
        k = read_rows(
            k_cache_ptr, _rows(token, head // ratio, heads // ratio, cached), DIM, BLOCK_D
        )
        u = read_rows(u_cache_ptr, _rows(token, head, heads, cached), DIM, BLOCK_D)
        products = tl.where(cached[None, :], tl.dot(q, k.T), -float("inf"))  # [BLOCK, LOOP_BLOCK]
        p, decay, row_max, row_sum = softmax_step(products, log2_scale, row_max, row_sum)
        a = tl.dot(p.to(u.dtype), u, a * decay[:, None])

    part = _rows((batch * splits + split) * tokens, head, heads, valid)
    store_rows(part_a_ptr, part, a, DIM)
    tl.store(part_max_ptr + part.base + part.steps, row_max, valid)
    tl.store(part_sum_ptr + part.base + part.steps, row_sum, valid)


@triton.jit(do_not_specialize=_SIZES, debug=True)  # debug keeps the assertion
def decode_finish_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    u_cache_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    part_a_ptr: tl.tensor,
    part_max_ptr: tl.tensor,
    part_sum_ptr: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    UNROLL: tl.constexpr = max(1, 8192 // (BLOCK * BLOCK_D))
    batch, head = (tl.program_id(0) // heads).to(tl.int64), tl.program_id(0) % heads
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    length = tl.load(lengths_ptr + batch)
    count = tokens if counts_ptr is None else tl.load(counts_ptr + batch)
    tl.device_assert(length + count <= capacity, "lengths must fit the cache's capacity")
    valid = tl.arange(0, BLOCK) < tl.minimum(count, capacity - length)

    rows = _rows(batch * tokens, head, heads, valid)
    kv_rows = _rows(batch * tokens, head // ratio, heads // ratio, valid)
    q, beta = read_rows(q_ptr, rows, DIM, BLOCK_D), load_beta(beta_ptr, rows)
    k, v = read_rows(k_ptr, kv_rows, DIM, BLOCK_D), read_rows(v_ptr, kv_rows, DIM, BLOCK_D)

    row_max = tl.full([BLOCK], NO_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK], tl.float32)
    a = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=UNROLL):  # so that their loads overlap
        part = _rows((batch * splits + split) * tokens, head, heads, valid)
        part_max = tl.load(part_max_ptr + part.base + part.steps, valid, NO_SCORE)
        part_sum = tl.load(part_sum_ptr + part.base + part.steps, valid, 0.0)
        new_max = tl.maximum(row_max, part_max)
        decay = tl.exp2((row_max - new_max) * log2_scale)
        weight = tl.exp2((part_max - new_max) * log2_scale)
        a = a * decay[:, None] + read_rows(part_a_ptr, part, DIM, BLOCK_D) * weight[:, None]
        row_max, row_sum = new_max, row_sum * decay + part_sum * weight

    p_own, norm, _, gate_logit = finish_softmax(tl.dot(q, k.T), log2_scale, valid, row_max, row_sum)
    a *= norm[:, None]
    u = solve(invert(beta[:, None] * p_own, dtype), v - beta[:, None] * a).to(dtype)
    a = tl.dot(p_own.to(dtype), u, a)
    gate, rest = gates(gate_logit)
    out = tl.where(valid[:, None], rest[:, None] * a + gate[:, None] * u, 0.0)
    store_rows(out_ptr, Rows(rows.base, rows.steps, tl.arange(0, BLOCK) < tokens), out, DIM)

    end = batch * capacity + length
    store_rows(u_cache_ptr, _rows(end, head, heads, valid), u, DIM)
    if head % ratio == 0:
        store_rows(k_cache_ptr, _rows(end, head // ratio, heads // ratio, valid), k, DIM)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    counts: Tensor | None,
    k_cache: Tensor,
    u_cache: Tensor,
    lengths: Tensor,
    scale: float,
) -> Tensor:
    """Launch a decoding step. See `reference.decode`."""
    batch, tokens, heads, dim = q.shape
    config, capacity = configs_for(dim)["decode"], k_cache.shape[1]
    slab = 64 if dim <= 128 else 32  # what one program's registers hold
    if tokens > slab:
        slabs = []
        for first in range(0, tokens, slab):
            q_s, k_s, v_s, beta_s = (x[:, first : first + slab] for x in (q, k, v, beta))
            kept = None if counts is None else (counts - first).clamp(0, slab)
            slabs.append(decode(q_s, k_s, v_s, beta_s, kept, k_cache, u_cache, lengths, scale))
        return torch.cat(slabs, dim=1)

    splits = decode_programs(dim) * multiprocessors(q) // (batch * heads)
    splits = max(1, min(splits, capacity // (4 * config.loop_block)))
    part_a = q.new_empty(batch, splits, tokens, heads, dim, dtype=torch.float32)
    out = q.new_empty(q.shape)
    common = {
        "q_ptr": q.contiguous(),
        "k_cache_ptr": k_cache,
        "u_cache_ptr": u_cache,
        "lengths_ptr": lengths,
        "part_a_ptr": part_a,
        "part_max_ptr": part_a.new_empty(part_a.shape[:-1]),
        "part_sum_ptr": part_a.new_empty(part_a.shape[:-1]),
        "tokens": tokens,
        "capacity": capacity,
        "heads": heads,
        "ratio": heads // k.shape[2],
        "splits": splits,
        "log2_scale": scale * LOG2_E,
        "DIM": dim,
        "BLOCK_D": padded_dim(dim),
        "BLOCK": config.block if tokens <= config.block else slab,
    }
    decode_split_kernel[(batch * splits * heads,)](
        **common,
        LOOP_BLOCK=config.loop_block,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    decode_finish_kernel[(batch * heads,)](
        **common,
        k_ptr=k.contiguous(),
        v_ptr=v.contiguous(),
        beta_ptr=beta.contiguous(),
        counts_ptr=counts,
        out_ptr=out,
        sanitize_overflow=False,
    )
    lengths += tokens if counts is None else counts
    return out
