"""The forward, backward and target for queries that choose very few of their keys.

One program owns one query and up to 16 heads of one group, and gathers their keys tile by tile.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._shared.runtime.sizes import ceil_div
from ..._shared.scoring import Scoring
from ..._shared.triton_tools.addressing import View, load_rows, row_pointers, store_rows, tile_width
from ..._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
    pair,
    probabilities,
    score_gradients,
    scores,
)
from ..._shared.triton_tools.softmax import NO_SCORE, normalise, softmax_step
from . import config
from .primitives import adjacent_slots, load_keys, load_range, log2_lse, view_of, with_sink

HEADS = tl.constexpr(config.GATHERED_HEADS)
KEYS = tl.constexpr(config.GATHERED_KEYS)
_SIZES = ["topk", "stride", "heads", "kv_heads", "sinks"]


class Choice(NamedTuple):
    """One query's keys."""

    indices_ptr: tl.tensor
    topk: tl.tensor
    start: tl.tensor
    end: tl.tensor


@triton.jit
def _own_heads(
    item: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The KV head of one of a query's items of work, its `[HEADS]`, and which of those exist."""
    group = heads // kv_heads
    blocks = tl.cdiv(group, HEADS)
    member = item % blocks * HEADS + tl.arange(0, HEADS)
    return item // blocks, item // blocks * group + member, member < group


@triton.jit
def _choice(
    indices_ptr: tl.tensor, ranges_ptr: tl.tensor, topk: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, Choice]:
    token = tl.program_id(0).to(tl.int64)
    start, end = load_range(ranges_ptr, token, True)
    return token, Choice(indices_ptr + token * stride, topk, start, end)


@triton.jit
def _tile(choice: Choice, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slot = first + tl.arange(0, KEYS)
    return load_keys(choice.indices_ptr, slot, choice.topk, choice.start, choice.end)


@triton.jit
def _rows(
    x: View, token: tl.tensor, head: tl.tensor, valid: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Some tokens of one head, or some heads of one token."""
    return load_rows(row_pointers(x, 0 * tl.program_id(0), token, head), valid, DIM)


@triton.jit(do_not_specialize=_SIZES)
def gather_forward_kernel(
    q: View,
    k: View,
    v: View,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    results: tl.tuple,  # pointers
    topk: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    sinks: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
) -> None:
    out_ptr, lse_ptr = results
    token, choice = _choice(indices_ptr, ranges_ptr, topk, stride)
    kv_head, head, real = _own_heads(tl.program_id(1), heads, kv_heads)
    queries = _rows(q, token, head, real, DIM)  # [HEADS, D]
    row_max, row_sum = tl.full([HEADS], NO_SCORE, tl.float32), tl.zeros([HEADS], tl.float32)
    total = tl.zeros([HEADS, tile_width(DIM_V)], tl.float32)
    for first in range(0, topk, KEYS):
        key, valid = _tile(choice, first)
        products = tl.dot(queries, _rows(k, key, kv_head, valid, DIM).T)  # [HEADS, KEYS]
        at = pair(scoring, head[:, None], choice.end - 1, key[None, :])
        products = tl.where(valid[None, :], scores(products, scoring, at), -float("inf"))
        p, decay, row_max, row_sum = softmax_step(products, scoring.log2_scale, row_max, row_sum)
        values = _rows(v, key, kv_head, valid, DIM_V)
        total = tl.dot(p.to(values.dtype), values, total * decay[:, None])
    out, lse = normalise(total, scoring.log2_scale, row_max, row_sum)
    out, lse = with_sink(out, lse, tl.load(sink_ptr + head, real & (head < sinks), -float("inf")))
    store_rows(out_ptr + (token * heads + head) * DIM_V, real, out, DIM_V)
    tl.store(lse_ptr + token * heads + head, lse, real)


@triton.jit
def _scatter(
    sums_ptr: tl.tensor, row: tl.tensor, valid: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    channel = tl.arange(0, tile.shape[1])[None, :]
    kept = valid[:, None] & (channel < DIM)
    tl.atomic_add(sums_ptr + row[:, None] * DIM + channel, tile, kept, sem="relaxed")


@triton.jit(do_not_specialize=_SIZES)
def gather_backward_kernel(
    q: View,
    k: View,
    v: View,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    saved: tl.tuple,  # the forward's results and their gradients
    results: tl.tuple,  # pointers
    topk: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
) -> None:
    grad_q_ptr, grad_k_ptr, grad_v_ptr, delta_ptr = results
    out, grad_out, lse_ptr, grad_lse_ptr = saved
    token, choice = _choice(indices_ptr, ranges_ptr, topk, stride)
    kv_head, head, real = _own_heads(tl.program_id(1), heads, kv_heads)
    row = token * heads + head
    queries = _rows(q, token, head, real, DIM)  # [HEADS, D]
    upstream = _rows(grad_out, token, head, real, DIM_V)
    outputs = _rows(out, token, head, real, DIM_V)
    delta = tl.sum(tl.where(outputs == 0, 0.0, upstream.to(tl.float32) * outputs), 1)
    delta -= tl.load(grad_lse_ptr + row, real, 0.0)
    lse = log2_lse(tl.load(lse_ptr + row, real, 0.0))
    grad_q = tl.zeros(queries.shape, tl.float32)
    for first in range(0, topk, KEYS):
        key, valid = _tile(choice, first)
        keys, values = _rows(k, key, kv_head, valid, DIM), _rows(v, key, kv_head, valid, DIM_V)
        products, at = (
            tl.dot(keys, queries.T),
            pair(scoring, head[None, :], choice.end - 1, key[:, None]),
        )
        p = probabilities(products, lse[None, :], scoring, at)  # [KEYS, HEADS]
        grad_scores = score_gradients(
            p, tl.dot(values, upstream.T), delta[None, :], products, scoring, at
        )
        counts = valid[:, None] & real[None, :]
        p = tl.where(counts, p, 0.0).to(keys.dtype)
        grad_scores = tl.where(counts, grad_scores, 0.0).to(keys.dtype)
        grad_q = tl.dot(grad_scores.T, keys, grad_q)
        key_row = key.to(tl.int64) * kv_heads + kv_head
        _scatter(grad_k_ptr, key_row, valid, tl.dot(grad_scores, queries) * scoring.scale, DIM)
        _scatter(grad_v_ptr, key_row, valid, tl.dot(p, upstream), DIM_V)
    store_rows(grad_q_ptr + row * DIM, real, grad_q * scoring.scale, DIM)
    tl.store(delta_ptr + row, delta, real)


@triton.jit(do_not_specialize=_SIZES)
def gather_target_kernel(
    q: View,
    k: View,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    topk: tl.tensor,
    stride: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
) -> None:
    """Here a program owns one tile of a query's slots, for all heads."""
    token, choice = _choice(indices_ptr, ranges_ptr, topk, stride)
    key, valid = _tile(choice, tl.program_id(1) * KEYS)
    mass = tl.zeros([KEYS, HEADS], tl.float32)
    for item in range(kv_heads * tl.cdiv(heads // kv_heads, HEADS)):
        kv_head, head, real = _own_heads(item, heads, kv_heads)
        lse = log2_lse(tl.load(lse_ptr + token * heads + head, real, float("inf")))
        products = tl.dot(_rows(k, key, kv_head, valid, DIM), _rows(q, token, head, real, DIM).T)
        at = pair(scoring, head[None, :], choice.end - 1, key[:, None])
        mass += probabilities(products, lse[None, :], scoring, at)
    slot = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    tl.store(mass_ptr + token * topk + slot, tl.where(valid, tl.sum(mass, 1), 0.0), slot < topk)


def _common(
    q: Tensor, k: Tensor, indices: Tensor, key_ranges: Tensor, scoring: Scoring
) -> dict[str, Any]:
    indices = adjacent_slots(indices)
    return {
        "q": view_of(q),
        "k": view_of(k),
        "indices_ptr": indices,
        "ranges_ptr": key_ranges.contiguous(),
        "topk": indices.shape[1],
        "stride": indices.stride(0),
        "heads": q.shape[1],
        "kv_heads": k.shape[1],
        "scoring": for_kernel(scoring),
        "DIM": q.shape[2],
        "num_stages": 2,
    }


def _grid(q: Tensor, k: Tensor) -> tuple[int, int]:
    return len(q), k.shape[1] * ceil_div(q.shape[1] // k.shape[1], config.GATHERED_HEADS)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    sink: Tensor | None,
    scoring: Scoring,
) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
    gather_forward_kernel[_grid(q, k)](
        **_common(q, k, indices, key_ranges, scoring),
        v=view_of(v),
        sink_ptr=lse if sink is None else sink.contiguous(),
        results=(out, lse),
        sinks=0 if sink is None else len(sink),
        DIM_V=v.shape[2],
    )
    return out, lse


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_q, delta = q.new_empty(q.shape), lse.new_empty(lse.shape)
    grad_k, grad_v = lse.new_zeros(k.shape), lse.new_zeros(v.shape)
    gather_backward_kernel[_grid(q, k)](
        **_common(q, k, indices, key_ranges, scoring) | {"num_stages": 1, "num_warps": 8},
        v=view_of(v),
        saved=(view_of(out), view_of(grad_out), lse.contiguous(), grad_lse.contiguous()),
        results=(grad_q, grad_k, grad_v, delta),
        DIM_V=v.shape[2],
    )
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), delta


def mass(
    q: Tensor, k: Tensor, indices: Tensor, key_ranges: Tensor, lse: Tensor, scoring: Scoring
) -> Tensor:
    """The target, before it is normalised."""
    result = lse.new_empty(indices.shape)
    gather_target_kernel[len(q), ceil_div(indices.shape[1], config.GATHERED_KEYS)](
        **_common(q, k, indices, key_ranges, scoring), lse_ptr=lse.contiguous(), mass_ptr=result
    )
    return result
