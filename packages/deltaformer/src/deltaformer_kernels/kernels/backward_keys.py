"""The keys' side of the backward: solve for grad_a, and give the gradients of k, v and β.

    grad_v = g·grad_out + Pᵀ·grad_a        grad_a = (1 - g)·grad_out - β·grad_v

One program owns a tile of keys for one query head. It is the forward's mirror image: tiles are
counted from the end of the sequence, so the loop over later queries needs no mask, and each
hands its `grad_a` and statistics to the tiles before it. Scores are held as [keys, queries].

SOLVE and GRAD_K choose the work: both where the registers hold two accumulators, and one launch
for each where they do not.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from .._shared import flash, tile_ops
from .._shared.flash.step import locate
from .._shared.runtime.card import architecture
from .._shared.scoring import Pair, Scoring
from .._shared.tile_ops import along
from .._shared.triton_tools.addressing import view
from .._shared.triton_tools.counters import signal, wait_for
from .._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
    probabilities,
    score_gradients,
    times_slope,
)
from . import memory
from .chain import Schedule, Turns, take_ticket, tile_in_turn
from .config import tilings_for
from .holding import finish_holding, read_held, start_input, start_result
from .inverse import invert, solve
from .keys_loop import differentiate_keys
from .memory import (
    Rows,
    by_head,
    fetch_input,
    fetch_result,
    is_real,
    place_of,
    position_at,
    store_result,
)
from .primitives import gates
from .products import diagonal_places, pair_products, product
from .statistics import lse_at, statistics_of


class Solved(NamedTuple):
    """What the keys' side hands on, tile by tile."""

    grad_a: Tensor
    statistics: Tensor


@triton.jit
def _own_tile(
    k: tl.tensor,
    q: tl.tensor,
    lse: tl.tensor,
    rows: Rows,
    scoring: KernelScoring,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, Pair]:
    """Pᵀ among the tile's own tokens, then their products and positions."""
    products, place = pair_products(k, q, TILING), place_of(rows)  # [keys, queries]
    key, query = diagonal_places(TILING)
    at = locate(products, scoring, place, place.first_row, True, TILING)
    p = probabilities(products, along(1, lse, products, TILING)[None, :], scoring, at)
    real = along(0, is_real(rows, TILING), products, TILING)[:, None]
    return tl.where(real & (key < query), p, 0.0), products, at


@tile_ops.Kernel
def backward_keys_kernel(
    inputs: tl.tuple,  # q, k and grad_out as a `View` each, and a pointer to β
    q_desc: tl.tensor_descriptor,
    grad_a_desc: tl.tensor_descriptor,
    statistics_desc: tl.tensor_descriptor,
    saved: tl.tuple,  # pointers to the forward's results
    results: tl.tuple,  # pointers
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    whole_rows: tl.int32,
    interleave: tl.int32,
    together: tl.int32,
    tokens: tl.int32,
    padded: tl.int32,
    heads: tl.int32,
    ratio: tl.int32,
    scoring: KernelScoring,
    COPY_ENGINE: tl.constexpr,
    SOLVE: tl.constexpr,
    GRAD_K: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    grad_k_ptr, grad_v_ptr, grad_beta_ptr, grad_a_ptr, statistics_ptr = results
    u_ptr, a_ptr, lse_ptr, gate_logit_ptr = saved
    q, k, grad_out, beta_ptr = inputs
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
    grad_k, grad_v = tile_ops.zeros(TILING), tile_ops.zeros(TILING)
    if SOLVE:
        queries, upstream = start_input(q, rows, 1, TILING), fetch_input(grad_out, rows, 1, TILING)
        a, beta = fetch_result(a_ptr, rows, TILING), memory.load_beta(beta_ptr, rows, TILING)
        gate, rest = gates(
            tl.load(by_head(gate_logit_ptr, rows, TILING), is_real(rows, TILING), 0.0)
        )
        grad_logit = along(0, tl.sum(upstream * (u.to(tl.float32) - a), 1), grad_v, TILING)
        grad_logit *= gate * rest
    u = tile_ops.hold(u, TILING)
    finish_holding(TILING)

    if SOLVE:
        p, products, pairs = _own_tile(keys, queries, lse, rows, scoring, TILING)
        key, query = diagonal_places(TILING)
        grad_own = grad_logit  # of a token's product with its own key
        if scoring.is_edited:
            diagonal = tl.where(key == query, along(0, grad_logit, p, TILING)[:, None], 0.0)
            diagonal = times_slope(diagonal, products, scoring, pairs)
            grad_own = along(0, tl.sum(diagonal, 1), grad_v, TILING)
        weights = p * along(1, rest, p, TILING)[None, :]
        weights = tl.where(key == query, along(0, gate, p, TILING)[:, None], weights).to(dtype)
        strict = (p * along(1, beta, p, TILING)[None, :]).to(dtype)
        grad_v = product(weights, upstream, None, TILING)
        correction = tile_ops.hold(invert(strict, dtype, TILING), TILING)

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
        grad_k, grad_v = differentiate_keys(
            (keys, u), (grad_k, grad_v), later, walk, scoring, place_of(rows), TILING, GRAD_K, SOLVE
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
        store_result(grad_v_ptr, rows, grad_v, TILING)  # after `signal`, it would spill more
        grad_a = (rest[:, None] * read_held(upstream, TILING) - beta[:, None] * grad_v).to(dtype)
        store_result(grad_a_ptr, rows, grad_a, TILING)
        delta = tl.sum(grad_a.to(tl.float32) * a, 1) + grad_logit
        tl.store(own.lse, lse, real)
        tl.store(own.delta, delta, real)
        tl.store(own.grad_own, grad_own, real)
        signal(progress_ptr)
        tl.store(memory.by_token(grad_beta_ptr, rows, 1, TILING), grad_beta, real)
    else:
        grad_a = fetch_result(grad_a_ptr, rows, TILING)
        delta, grad_own = tl.load(own.delta, real, 0.0), tl.load(own.grad_own, real, 0.0)
        finish_holding(TILING)

    if GRAD_K:
        grad_p = pair_products(u, tile_ops.hold(grad_a, TILING), TILING)  # [keys, queries]
        p, products, pairs = _own_tile(keys, queries, lse, rows, scoring, TILING)
        delta = along(1, delta, p, TILING)[None, :]
        grad_scores = score_gradients(p, grad_p, delta, products, scoring, pairs)
        key, query = diagonal_places(TILING)
        grad_scores = tl.where(key == query, along(0, grad_own, p, TILING)[:, None], grad_scores)
        grad_k = product(grad_scores.to(dtype), queries, grad_k, TILING)
        store_result(grad_k_ptr, rows, grad_k * scoring.scale, TILING)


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
    scoring: Scoring,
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
            inputs=(view(q), view(k), view(grad_out), beta),
            q_desc=tile_ops.describe(q, tiling),
            grad_a_desc=tile_ops.describe(grad_a, tiling),
            statistics_desc=tile_ops.describe_statistics(statistics, tiling),
            saved=(u, a, lse, gate_logit),
            results=(grad_k, grad_v, grad_beta, grad_a, statistics),
            **turns,
            padded=statistics.shape[-1],
            ratio=ratio,
            scoring=for_kernel(scoring, position_at),
            COPY_ENGINE=architecture() >= 90,
            SOLVE=launch != "grad_k",
            GRAD_K=launch != "solve",
        )
