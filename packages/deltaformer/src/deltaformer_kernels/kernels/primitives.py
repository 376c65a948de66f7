"""The maths of one tile, shared by the forward, the backward and decoding.

`scores` and `row_max` are in the units of `triton_tools.scoring`. `lse` and `gate_logit` are in
base 2.
"""

import triton
import triton.language as tl

from .._shared.triton_tools.scoring import (
    KernelScoring,
)
from .._shared.triton_tools.softmax import exponent, softmax_step
from .products import diagonal_places


@triton.jit
def finish_softmax(
    scores: tl.tensor,
    scoring: KernelScoring,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Close the strictly causal softmax with a tile's scores for its own keys.

    Returns that tile of P, the factor that normalises what was accumulated before it, `lse` and
    `gate_logit`. A first token, and a row that is not valid, get P = 0 and a gate of 1.
    """
    row, column = diagonal_places(TILING)
    log2_scale = scoring.log2_scale
    own = tl.sum(tl.where(row == column, scores, 0.0), 1)  # [rows]
    scores = tl.where(row > column, scores, -float("inf"))  # [rows, rows]
    p, decay, row_max, row_sum = softmax_step(scores, log2_scale, row_max, row_sum)
    has_past = valid & (row_sum != 0)
    row_sum = tl.where(has_past, row_sum, 1.0)
    lse = tl.where(has_past, row_max * log2_scale + tl.log2(row_sum), 0.0)
    # Not the own score less lse, in which a large maximum has rounded the sum away.
    gate_logit = exponent(own, row_max, log2_scale) - tl.log2(row_sum)
    gate_logit = tl.where(has_past, gate_logit, float("inf"))
    if scoring.is_edited:  # its mask may hide a token's own key
        gate_logit = tl.where(own == -float("inf"), own, gate_logit)
    norm = 1 / row_sum
    return tl.where(has_past[:, None], p * norm[:, None], 0.0), decay * norm, lse, gate_logit


@triton.jit
def gates(gate_logit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return g and 1 - g, each accurate where it is small."""
    small = tl.exp2(-tl.abs(gate_logit))
    large = 1 / (1 + small)
    small *= large
    return tl.where(gate_logit > 0, large, small), tl.where(gate_logit > 0, small, large)
