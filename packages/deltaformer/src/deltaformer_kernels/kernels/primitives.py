"""The maths of one tile, shared by the forward, the backward and decoding.

`products` and `row_max` are q·k before the scale. `lse` and `gate_logit` are in base 2:
`log2_scale` is scale·log₂e.
"""

import triton
import triton.language as tl

from .._shared.triton_tools.softmax import exponent, softmax_step
from .products import diagonal_places


@triton.jit
def finish_softmax(
    products: tl.tensor,
    log2_scale: tl.tensor,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Close the strictly causal softmax with a tile's products with its own keys.

    Returns that tile of P, the factor that normalises what was accumulated before it, `lse` and
    `gate_logit`. A first token, and a row that is not valid, get P = 0 and a gate of 1.
    """
    row, column = diagonal_places(TILING)
    own = tl.sum(tl.where(row == column, products, 0.0), 1)  # [rows]
    products = tl.where(row > column, products, -float("inf"))  # [rows, rows]
    p, decay, row_max, row_sum = softmax_step(products, log2_scale, row_max, row_sum)
    has_past = valid & (row_sum != 0)
    row_sum = tl.where(has_past, row_sum, 1.0)
    lse = tl.where(has_past, row_max * log2_scale + tl.log2(row_sum), 0.0)
    # Not the own score less lse, in which a large maximum has rounded the sum away.
    gate_logit = exponent(own, row_max, log2_scale) - tl.log2(row_sum)
    gate_logit = tl.where(has_past, gate_logit, float("inf"))
    norm = 1 / row_sum
    return tl.where(has_past[:, None], p * norm[:, None], 0.0), decay * norm, lse, gate_logit


@triton.jit
def gates(gate_logit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return g and 1 - g, each accurate where it is small."""
    small = tl.exp2(-tl.abs(gate_logit))
    large = 1 / (1 + small)
    small *= large
    return tl.where(gate_logit > 0, large, small), tl.where(gate_logit > 0, small, large)
