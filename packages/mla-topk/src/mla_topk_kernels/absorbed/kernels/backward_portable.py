"""The backward for other channel counts than Hopper's kernel takes, and for other GPUs.

The maths is that of `backward_hopper`. One program owns one query and 16 or 32 heads, and adds each
tile's share into an fp32 grad_kv. The first 512 channels are one tile, and any others are a second.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._shared.triton_tools.scoring import (
    KernelScoring,
    pair,
    probabilities,
    score_gradients,
)
from ..._shared.triton_tools.softmax import LN_2

_FIRST, _REST = tl.constexpr(512), tl.constexpr(64)


class Saved(NamedTuple):
    """Contiguous tensors with a row for each query's head."""

    q: Any
    out: Any
    lse: Any
    grad_out: Any
    grad_lse: Any


@triton.jit
def _channels(
    rows: tl.tensor, valid: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """Pointers to a tile of some rows of `DIM` channels, and which of them exist."""
    channel = START + tl.arange(0, WIDTH)[None, :]
    return rows[:, None] + channel, valid[:, None] & (channel < DIM)


@triton.jit
def _load(
    rows: tl.tensor, valid: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    pointers, mask = _channels(rows, valid, START, WIDTH, DIM)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _send(
    rows: tl.tensor,
    valid: tl.tensor,
    x: tl.tensor,
    START: tl.constexpr,
    DIM: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    pointers, mask = _channels(rows, valid, START, x.shape[1], DIM)
    if ADD:
        tl.atomic_add(pointers, x, mask, sem="relaxed")
    else:
        tl.store(pointers, x, mask)


@triton.jit(
    do_not_specialize=["heads", "topk", "stride"], do_not_specialize_on_alignment=["indices_ptr"]
)
def backward_kernel(
    saved: Saved,
    kv_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    results: tl.tuple,  # pointers. The last may be None
    heads: tl.tensor,
    topk: tl.tensor,
    stride: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    TILE: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    grad_q_ptr, grad_kv_ptr, delta_ptr, mass_ptr = results
    item = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest rows start first
    blocks = tl.cdiv(heads, HEADS)
    token, head = (item // blocks).to(tl.int64), item % blocks * HEADS + tl.arange(0, HEADS)
    start, visible = tl.load(plan_ptr + 4 * token), tl.load(plan_ptr + 4 * token + 1)
    first_tile, end_tile = tl.load(plan_ptr + 4 * token + 2), tl.load(plan_ptr + 4 * token + 3)

    row, real = token * heads + head, head < heads
    q = _load(saved.q + row * DIM, real, 0, WIDTH, DIM)  # [HEADS, WIDTH]
    q_rest = _load(saved.q + row * DIM, real, _FIRST, _REST, DIM)
    grad_out = _load(saved.grad_out + row * DIM_V, real, 0, WIDTH, DIM_V)
    out = _load(saved.out + row * DIM_V, real, 0, WIDTH, DIM_V)
    delta = tl.sum(grad_out.to(tl.float32) * out, 1)
    if DIM_V > _FIRST:
        grad_out_rest = _load(saved.grad_out + row * DIM_V, real, _FIRST, _REST, DIM_V)
        out_rest = _load(saved.out + row * DIM_V, real, _FIRST, _REST, DIM_V)
        delta += tl.sum(grad_out_rest.to(tl.float32) * out_rest, 1)
    delta = tl.where(end_tile > 0, delta, 0.0) - tl.load(saved.grad_lse + row, real, 0.0)
    tl.store(delta_ptr + row, delta, real)
    lse = tl.load(saved.lse + row, real, -float("inf")) / LN_2

    grad_q = tl.zeros([HEADS, WIDTH], tl.float32)
    grad_q_rest = tl.zeros([HEADS, _REST], tl.float32)
    for first in range(first_tile * TILE, end_tile * TILE, KEYS):
        slot = first + tl.arange(0, KEYS)
        index = tl.load(indices_ptr + token * stride + slot, slot < topk, -1)
        valid, key = (index >= 0) & (index < visible), (start + index).to(tl.int64)
        kv = _load(kv_ptr + key * DIM, valid, 0, WIDTH, DIM)  # [KEYS, WIDTH]
        products, grad_p = tl.dot(q, kv.T), tl.dot(grad_out, kv.T)  # [HEADS, KEYS]
        if DIM > _FIRST:
            kv_rest = _load(kv_ptr + key * DIM, valid, _FIRST, _REST, DIM)
            products = tl.dot(q_rest, kv_rest.T, products)
        if DIM_V > _FIRST:
            grad_p = tl.dot(grad_out_rest, kv_rest.T, grad_p)
        counts = valid[None, :] & (lse != -float("inf"))[:, None]
        at = pair(scoring, head[:, None], start + visible - 1, (start + index)[None, :])
        p = tl.where(counts, probabilities(products, lse[:, None], scoring, at), 0.0)
        grad_scores = score_gradients(p, grad_p, delta[:, None], products, scoring, at)
        grad_scores = (scoring.scale * grad_scores).to(q.dtype)
        if mass_ptr is not None:
            tl.atomic_add(mass_ptr + token * topk + slot, tl.sum(p, 0), valid, sem="relaxed")

        target = grad_kv_ptr + (item.to(tl.int64) * topk + slot if SHARES else key) * DIM
        grad_q = tl.dot(grad_scores, kv, grad_q)
        grad_kv = tl.dot(p.to(q.dtype).T, grad_out, tl.dot(grad_scores.T, q))
        _send(target, valid, grad_kv, 0, DIM, not SHARES)
        if DIM > _FIRST:
            grad_q_rest = tl.dot(grad_scores, kv_rest, grad_q_rest)
            grad_kv_rest = tl.dot(grad_scores.T, q_rest)
            if DIM_V > _FIRST:
                grad_kv_rest = tl.dot(p.to(q.dtype).T, grad_out_rest, grad_kv_rest)
            _send(target, valid, grad_kv_rest, _FIRST, DIM, not SHARES)
    _send(grad_q_ptr + row * DIM, real, grad_q, 0, DIM, False)
    if DIM > _FIRST:
        _send(grad_q_ptr + row * DIM, real, grad_q_rest, _FIRST, DIM, False)
