"""The forward pass, in one launch: u = v - β·a with a = P·u, and out = (1 - g)·a + g·u.

One program owns a tile of one head's queries. It runs FlashAttention's loop over the earlier keys
with u as the values, as fast as earlier programs finish them (see `chain`), then solves the
triangular system among its own rows. That system's inverse needs the softmax's denominator but
no u, so it is computed before the wait for the previous tile. Only two products and a store
then lie between one tile's u and the next's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.flash.step import locate
from .._shared.runtime.card import architecture
from .._shared.scoring import Scoring
from .._shared.tile_ops import along
from .._shared.triton_tools.addressing import View, addressable, view
from .._shared.triton_tools.counters import signal, wait_for
from .._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
    scores,
)
from .._shared.triton_tools.softmax import softmax_step
from . import memory
from .chain import Schedule, Turns, take_ticket
from .config import prefetches_keys, tilings_for
from .holding import finish_holding, read_held, start_input, start_result
from .inverse import invert, solve
from .memory import Rows, by_head, is_real, place_of, position_at, previous, store_result
from .primitives import finish_softmax, gates
from .products import pair_products, product


@triton.jit
def _start_keys(k: View, rows: Rows, ratio: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Start holding the previous tile's keys, and the tile's own."""
    k_previous = start_input(k, previous(rows, TILING), ratio, TILING)
    return k_previous, start_input(k, rows, ratio, TILING)


@tile_ops.Kernel
def forward_kernel(
    inputs: tl.tuple,  # q, k and v as a `View` each, and a pointer to β
    k_desc: tl.tensor_descriptor,
    u_desc: tl.tensor_descriptor,
    results: tl.tuple,  # pointers
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    whole_rows: tl.int32,
    interleave: tl.int32,
    together: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    ratio: tl.int32,
    gated: tl.int32,
    keep_a: tl.int32,
    scoring: KernelScoring,
    COPY_ENGINE: tl.constexpr,
    EARLY_KEYS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    out_ptr, u_ptr, a_ptr, lse_ptr, gate_logit_ptr = results
    q, k, v, beta_ptr = inputs
    turns = Turns(tiles_ptr, whole_rows, interleave, together, tokens, heads)
    tile, head, progress_ptr = take_ticket(turns, counters_ptr)
    rows = Rows(tile, head, tile.index * TILING.rows, tokens, heads)
    dtype: tl.constexpr = u_ptr.dtype.element_ty

    if tile.length < tl.minimum(rows.first + TILING.rows, tile.extent):
        memory.zero_padding(out_ptr, rows, TILING)
        memory.zero_padding(u_ptr, rows, TILING)
        if keep_a:
            memory.zero_padding(a_ptr, rows, TILING)
        is_padding = memory.locate_padding(rows, TILING)[1]
        tl.store(by_head(lse_ptr, rows, TILING), 0.0, is_padding)
        tl.store(by_head(gate_logit_ptr, rows, TILING), 0.0, is_padding)
    if rows.first >= tile.length:
        return

    queries = start_input(q, rows, 1, TILING)  # [rows, width]
    beta = memory.load_beta(beta_ptr, rows, TILING)
    if EARLY_KEYS:
        k_previous, k_own = _start_keys(k, rows, ratio, TILING)

    # All tiles but the previous one, in runs of as many as are finished.
    keys = flash.Keys((k_desc,), u_desc, tile.batch, head // ratio, head)
    softmax, place, done = flash.open_softmax(TILING), place_of(rows), 0
    while done < tile.index - 1:
        ready = tl.minimum(wait_for(progress_ptr, done + 1, COPY_ENGINE), tile.index - 1)
        steps = (ready - done) * (TILING.rows // TILING.step)
        walk = flash.run(tile.start + done * TILING.rows, steps, TILING)
        finish_holding(TILING)
        softmax = flash.accumulate(softmax, (queries,), keys, walk, scoring, place, TILING)
        done = ready
    a, row_max, row_sum = flash.close_softmax(softmax, TILING)

    if not EARLY_KEYS:
        k_previous, k_own = _start_keys(k, rows, ratio, TILING)
    finish_holding(TILING)
    products = pair_products(queries, k_previous, TILING)  # [rows, rows]
    at = locate(products, scoring, place, place.first_row - TILING.rows, False, TILING)
    products = scores(products, scoring, at)
    products = tl.where(tile.index > 0, products, -float("inf"))
    row_max, row_sum = along(0, row_max, products, TILING), along(0, row_sum, products, TILING)
    p, fade, row_max, row_sum = softmax_step(products, scoring.log2_scale, row_max, row_sum)
    p_previous = tile_ops.hold(p.to(dtype), TILING)

    products = pair_products(queries, k_own, TILING)
    at = locate(products, scoring, place, place.first_row, False, TILING)
    products = scores(products, scoring, at)
    real = along(0, is_real(rows, TILING), products, TILING)
    p, norm, lse, gate_logit = finish_softmax(products, scoring, real, row_max, row_sum, TILING)
    strict = (along(0, beta, p, TILING)[:, None] * p).to(dtype)
    p = tile_ops.hold(p.to(dtype), TILING)
    gate_logit = along(0, tl.where(gated != 0, gate_logit, float("inf")), a, TILING)
    tl.store(by_head(lse_ptr, rows, TILING), along(0, lse, a, TILING), is_real(rows, TILING))
    tl.store(by_head(gate_logit_ptr, rows, TILING), gate_logit, is_real(rows, TILING))
    values = start_input(v, rows, ratio, TILING)
    correction = tile_ops.hold(invert(strict, dtype, TILING), TILING)  # [rows, rows]
    finish_holding(TILING)
    a, values = a * along(0, fade, a, TILING)[:, None], read_held(values, TILING)

    wait_for(progress_ptr, tile.index, False)
    u_previous = start_result(u_ptr, previous(rows, TILING), TILING)
    finish_holding(TILING)
    a = product(p_previous, u_previous, a, TILING)
    a *= along(0, norm, a, TILING)[:, None]
    u = solve(correction, values - beta[:, None] * a, dtype, TILING).to(dtype)
    store_result(u_ptr, rows, u, TILING)
    signal(progress_ptr)

    a = product(p, u, a, TILING)  # from the rounded u, or the backward's delta would not cancel
    if keep_a:
        store_result(a_ptr, rows, a, TILING)
    gate, rest = gates(gate_logit)
    store_result(out_ptr, rows, rest[:, None] * a + gate[:, None] * u, TILING)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scoring: Scoring,
    gated: bool,
    keep_a: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    batch, tokens, heads, dim = q.shape
    tiling = tilings_for(dim)["forward"]
    q, k, v = map(addressable, (q, k, v))
    out, u = q.new_empty(q.shape), q.new_empty(q.shape)
    a = q.new_empty(q.shape if keep_a else 0)
    lse, gate_logit = (q.new_empty(batch, heads, tokens, dtype=torch.float32) for _ in range(2))
    programs, turns = Schedule(q, offsets, lengths, forward=True).of("forward", tiling.rows)
    forward_kernel(
        programs,
        tiling,
        inputs=(view(q), view(k), view(v), beta.contiguous()),
        k_desc=tile_ops.describe(k, tiling),
        u_desc=tile_ops.describe(u, tiling),
        results=(out, u, a, lse, gate_logit),
        **turns,
        ratio=heads // k.shape[2],
        gated=int(gated),
        keep_a=int(keep_a),
        scoring=for_kernel(scoring, position_at),
        COPY_ENGINE=architecture() >= 90,
        EARLY_KEYS=prefetches_keys(tiling),
    )
    return out, u, a, lse, gate_logit
