"""The keys' side of the backward: solve for grad_a, and give the gradients of k, v and β.

    grad_v = g·grad_out + Pᵀ·grad_a        grad_a = (1 - g)·grad_out - β·grad_v

One program owns a tile of keys for one query head. It is the forward's mirror image: tiles are
counted from the end of the sequence, so the loop over later queries needs no mask, and each
publishes its `grad_a` and statistics for the tiles before it. Scores are held as [keys, queries].

SOLVE and GRAD_K choose the work: both where the registers hold two accumulators, and one launch
for each where they do not.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from .._shared import flash
from .._shared.flash import along
from .._shared.runtime.card import architecture
from .._shared.triton_tools.addressing import View, view
from .._shared.triton_tools.counters import publish, wait_for
from .._shared.triton_tools.softmax import LOG2_E
from . import memory
from .chain import Schedule, Turns, take_ticket, tile_in_turn
from .config import tilings_for
from .holding import finish_holding, read_held, start_input, start_result
from .inverse import invert, solve
from .memory import Rows, by_head, fetch_input, fetch_result, is_real, store_result
from .primitives import gates
from .products import diagonal_places, pair_products, product
from .statistics import lse_at, statistics_of


class Solved(NamedTuple):
    """What the keys' side publishes, tile by tile."""

    grad_a: Tensor
    statistics: Tensor


@triton.jit
def _own_probabilities(
    k: tl.tensor,
    q: tl.tensor,
    lse: tl.tensor,
    rows: Rows,
    log2_scale: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Pᵀ among the tile's own tokens."""
    products = pair_products(k, q, TILING)  # [keys, queries]
    key, query = diagonal_places(TILING)
    exponents = products * log2_scale - along(1, lse, products, TILING)[None, :]
    real = along(0, is_real(rows, TILING), products, TILING)[:, None]
    return tl.exp2(tl.where(real & (key < query), exponents, -float("inf")))


@flash.Kernel
def backward_keys_kernel(
    q: View,
    k: View,
    grad_out: View,
    q_desc: tl.tensor_descriptor,
    grad_a_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    beta_ptr: tl.tensor,
    u_ptr: tl.tensor,
    a_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    gate_logit_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    grad_a_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    whole_rows: tl.int32,
    interleave: tl.int32,
    together: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    ratio: tl.int32,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    COPY_ENGINE: tl.constexpr,
    SOLVE: tl.constexpr,
    GRAD_K: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    if COPY_ENGINE:  # a card that has one can also start the next launch early
        gdc_launch_dependents()
    turns = Turns(tiles_ptr, whole_rows, interleave, together, tokens, heads)
    if SOLVE:
        tile, head, progress_ptr = take_ticket(turns, counters_ptr)
    else:
        tile, head = tile_in_turn(turns, tl.program_id(0))
    # The first position is negative in a part-filled tile.
    rows = Rows(tile, head, tile.length - (tile.index + 1) * TILING.rows, tokens, heads)
    dtype: tl.constexpr = a_ptr.dtype.element_ty

    if (rows.first < 0) & (tile.length < tile.extent):
        memory.zero_padding(grad_k_ptr, rows, TILING)
        memory.zero_padding(grad_v_ptr, rows, TILING)
        padding, is_padding = memory.locate_padding(rows, TILING)
        tl.store(memory.by_token(grad_beta_ptr, padding, 1, TILING), 0.0, is_padding)
    if rows.first + TILING.rows <= 0:
        return

    # All the loads go first, so that they wait together. Tiles are [rows, width].
    keys, u = start_input(k, rows, ratio, TILING), fetch_result(u_ptr, rows, TILING)
    lse = tl.load(by_head(lse_ptr, rows, TILING), is_real(rows, TILING), 0.0)
    grad_k, grad_v = flash.zeros(TILING), flash.zeros(TILING)
    if SOLVE:
        queries, upstream = start_input(q, rows, 1, TILING), fetch_input(grad_out, rows, 1, TILING)
        a, beta = fetch_result(a_ptr, rows, TILING), memory.load_beta(beta_ptr, rows, TILING)
        gate, rest = gates(
            tl.load(by_head(gate_logit_ptr, rows, TILING), is_real(rows, TILING), 0.0)
        )
        grad_logit = along(0, tl.sum(upstream * (u.to(tl.float32) - a), 1), grad_v, TILING)
        grad_logit *= gate * rest
    u = flash.hold(u, TILING)
    finish_holding(TILING)

    if SOLVE:
        p = _own_probabilities(keys, queries, lse, rows, log2_scale, TILING)
        key, query = diagonal_places(TILING)
        weights = p * along(1, rest, p, TILING)[None, :]
        weights = tl.where(key == query, along(0, gate, p, TILING)[:, None], weights).to(dtype)
        strict = (p * along(1, beta, p, TILING)[None, :]).to(dtype)
        grad_v = product(weights, upstream, None, TILING)
        correction = flash.hold(invert(strict, dtype, TILING), TILING)

    at = lse_at(rows, padded)
    later = flash.Queries(
        (q_desc,),
        grad_a_desc,
        statistics_desc,
        tile.batch,
        tile.batch,
        head,
        at,
        at + padded,
        statistics_ptr,  # in the place of the sums, which this loop has none of
        statistics_ptr,
    )
    done = 0
    while done < tile.index:
        ready = wait_for(progress_ptr, done + 1, COPY_ENGINE) if SOLVE else tile.index
        last = tile.start + tile.length - done * TILING.rows - TILING.step
        walk = flash.run(last, (ready - done) * (TILING.rows // TILING.step), TILING)
        grad_k, grad_v = flash.differentiate_keys(
            keys, u, grad_k, grad_v, later, walk, log2_scale, TILING, GRAD_K, SOLVE
        )
        done = ready

    if GRAD_K:
        queries = start_input(q, rows, 1, TILING)
    own, real = statistics_of(statistics_ptr, rows, padded, TILING), is_real(rows, TILING)
    lse = tl.load(by_head(lse_ptr, rows, TILING), real, 0.0)
    if SOLVE:
        upstream, a = start_input(grad_out, rows, 1, TILING), start_result(a_ptr, rows, TILING)
        grad_v = tl.where(real[:, None], grad_v, 0.0)  # a row of zeros has scores that may overflow
        grad_v = solve(correction, grad_v, dtype, TILING)
        finish_holding(TILING)
        a = read_held(a, TILING)
        grad_beta = -tl.sum(grad_v * a, 1)
        store_result(grad_v_ptr, rows, grad_v, TILING)  # after `publish`, it would spill more
        grad_a = (rest[:, None] * read_held(upstream, TILING) - beta[:, None] * grad_v).to(dtype)
        store_result(grad_a_ptr, rows, grad_a, TILING)
        delta = tl.sum(grad_a.to(tl.float32) * a, 1) + grad_logit
        tl.store(own.lse, lse, real)
        tl.store(own.delta, delta, real)
        tl.store(own.grad_logit, grad_logit, real)
        publish(progress_ptr)
        tl.store(memory.by_token(grad_beta_ptr, rows, 1, TILING), grad_beta, real)
    else:
        grad_a = fetch_result(grad_a_ptr, rows, TILING)
        delta, grad_logit = tl.load(own.delta, real, 0.0), tl.load(own.grad_logit, real, 0.0)
        finish_holding(TILING)

    if GRAD_K:
        grad_p = pair_products(u, flash.hold(grad_a, TILING), TILING)  # [keys, queries]
        p = _own_probabilities(keys, queries, lse, rows, log2_scale, TILING)
        grad_scores = p * (grad_p - along(1, delta, p, TILING)[None, :])
        key, query = diagonal_places(TILING)
        grad_scores = tl.where(key == query, along(0, grad_logit, p, TILING)[:, None], grad_scores)
        grad_k = product(grad_scores.to(dtype), queries, grad_k, TILING)
        store_result(grad_k_ptr, rows, grad_k * scale, TILING)


def backward_keys(
    grads: tuple[Tensor, Tensor, Tensor],
    solved: Solved,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    lse: Tensor,
    gate_logit: Tensor,
    schedule: Schedule,
    scale: float,
) -> None:
    """Fill `solved`, and each query head's gradients of k, v and β."""
    heads, dim = q.shape[2:]
    tilings, ratio = tilings_for(dim), heads // k.shape[2]
    (grad_k, grad_v, grad_beta), (grad_a, statistics) = grads, solved
    for launch in ["solve_and_grad_k"] if "solve_and_grad_k" in tilings else ["solve", "grad_k"]:
        tiling = tilings[launch]
        programs, turns = schedule.of(launch, tiling.rows)
        backward_keys_kernel(
            programs,
            tiling,
            q=view(q),
            k=view(k),
            grad_out=view(grad_out),
            q_desc=flash.describe(q, tiling),
            grad_a_desc=flash.describe(grad_a, tiling),
            statistics_desc=flash.describe_statistics(statistics, tiling),
            beta_ptr=beta,
            u_ptr=u,
            a_ptr=a,
            lse_ptr=lse,
            gate_logit_ptr=gate_logit,
            grad_k_ptr=grad_k,
            grad_v_ptr=grad_v,
            grad_beta_ptr=grad_beta,
            grad_a_ptr=grad_a,
            statistics_ptr=statistics,
            **turns,
            padded=statistics.shape[-1],
            ratio=ratio,
            scale=scale,
            log2_scale=scale * LOG2_E,
            COPY_ENGINE=architecture() >= 90,
            SOLVE=launch != "grad_k",
            GRAD_K=launch != "solve",
        )
