"""The queries' side of the backward: the gradient of q.

    grad_scores = P ∘ (grad_a·uᵀ - delta) + diag(grad_logit)        grad_q = scale·grad_scores·k

One program owns a tile of one head's queries. It waits until the keys' side has solved them.
"""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from .._shared import flash, tile_ops
from .._shared.runtime.card import architecture
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import view
from .._shared.triton_tools.counters import wait_for
from .._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
)
from .backward_keys import Solved
from .chain import Turns, progress_of, tile_in_turn
from .config import tilings_for
from .memory import (
    Rows,
    fetch_input,
    fetch_result,
    is_real,
    place_of,
    position_at,
    store_result,
    zero_padding,
)
from .statistics import statistics_of


@tile_ops.Kernel
def backward_queries_kernel(
    inputs: tl.tuple,  # q and k as a `View` each, then pointers to what `Solved` holds
    k_desc: tl.tensor_descriptor,
    u_desc: tl.tensor_descriptor,
    grad_q_ptr: tl.tensor,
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
    SOLVED_ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    q, k, grad_a_ptr, statistics_ptr = inputs
    turn = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest loops start first
    if OVERLAP:  # noqa: SIM102 (the outer condition is decided when compiling)
        if turn == 0:  # whatever follows this launch takes the keys' side to be over too
            gdc_wait()
    turns = Turns(tiles_ptr, whole_rows, interleave, together, tokens, heads)
    tile, head = tile_in_turn(turns, turn)
    rows = Rows(tile, head, tile.index * TILING.rows, tokens, heads)
    if tile.length < tl.minimum(rows.first + TILING.rows, tile.extent):
        zero_padding(grad_q_ptr, rows, TILING)
    if rows.first >= tile.length:
        return
    needed = tl.cdiv(tile.length - rows.first, SOLVED_ROWS)  # they are counted from the end
    wait_for(progress_of(counters_ptr, tile, head, heads), needed, False)

    own = statistics_of(statistics_ptr, rows, padded, TILING)
    lse = tl.load(own.lse, is_real(rows, TILING), 0.0)
    delta = tl.load(own.delta, is_real(rows, TILING), 0.0)
    queries, grad_a = fetch_input(q, rows, 1, TILING), fetch_result(grad_a_ptr, rows, TILING)
    start, first = tile.start, tile.start + rows.first
    last = start + tl.minimum(rows.first + TILING.rows, tile.length) - 1
    ends = first + tile_ops.rows(TILING)  # each query sees the tokens before it
    walk = flash.span(start + 0 * ends, ends, (start, first), (start, last), TILING)
    keys = flash.Keys((k_desc,), u_desc, tile.batch, head // ratio, head)
    grad_q = flash.differentiate_queries(
        queries, grad_a, (lse, delta), keys, walk, scoring, place_of(rows), TILING
    )

    own = statistics_of(statistics_ptr, rows, padded, TILING)
    grad_own = tl.load(own.grad_own, is_real(rows, TILING), 0.0)
    grad_q += grad_own[:, None] * tile_ops.arrive(fetch_input(k, rows, ratio, TILING), TILING)
    store_result(grad_q_ptr, rows, grad_q * scoring.scale, TILING)  # [rows, width]


def backward_queries(
    grad_q: Tensor,
    solved: Solved,
    q: Tensor,
    k: Tensor,
    u: Tensor,
    programs: int,
    turns: dict[str, Any],
    scoring: Scoring,
) -> None:
    """Fill the gradient of q."""
    heads, dim = q.shape[2:]
    tilings, overlap = tilings_for(dim), architecture() >= 90
    tiling, solver = tilings["grad_q"], tilings.get("solve") or tilings["solve_and_grad_k"]
    backward_queries_kernel(
        programs,
        tiling,
        inputs=(view(q), view(k), solved.grad_a, solved.statistics),
        k_desc=tile_ops.describe(k, tiling),
        u_desc=tile_ops.describe(u, tiling),
        grad_q_ptr=grad_q,
        **turns,
        padded=solved.statistics.shape[-1],
        ratio=heads // k.shape[2],
        scoring=for_kernel(scoring, position_at),
        SOLVED_ROWS=solver.rows,
        OVERLAP=overlap,
        launch_pdl=overlap,
    )
