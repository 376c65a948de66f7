"""The maths of one tile, shared by the forward, the backward and decoding.

`products` and `row_max` are q·k before the scale. `lse` and `gate_logit` are in base 2:
`log2_scale` is scale·log₂e.
"""

import triton
import triton.language as tl

from .._shared.triton_tools.softmax import exponent, softmax_step


@triton.jit
def finish_softmax(
    products: tl.tensor,
    log2_scale: tl.tensor,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Close the strictly causal softmax with a tile's products with its own keys.

    Returns that tile of P, the factor that normalises what was accumulated before it, `lse` and
    `gate_logit`. A first token, and a row that is not valid, get P = 0 and a gate of 1.
    """
    rows = tl.arange(0, products.shape[0])
    own = tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)  # [BLOCK]
    products = tl.where(rows[:, None] > rows[None, :], products, -float("inf"))  # [BLOCK, BLOCK]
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


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _paired(blocks: tl.tensor) -> tl.tensor:
    """Whether a row's block and a column's are the two halves of one larger block."""
    return (blocks ^ 1)[:, None] == blocks[None, :]


@triton.jit
def invert(strict: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return (I + strict)⁻¹ - I, for a strictly lower or upper triangular tile.

    Block substitution: the inverses X of diagonal blocks become those of blocks twice as large
    by X - X·link·X, where `link` joins each pair. Every intermediate is part of the result,
    whereas the terms of a power series can dwarf it when |β| > 1.
    """
    rows = tl.arange(0, strict.shape[0])
    diagonal = rows[:, None] == rows[None, :]
    inverse = tl.where(diagonal, 1.0, tl.where(_paired(rows), -strict, 0.0)).to(dtype)
    link = (-strict).to(dtype)
    for level in range(1, _log2(strict.shape[0])):
        half = tl.where(_paired(rows >> level), tl.dot(link, inverse), 0.0)
        inverse += tl.dot(inverse, half.to(dtype)).to(dtype)
    return tl.where(diagonal, 0.0, inverse)


@triton.jit
def solve(correction: tl.tensor, rhs: tl.tensor) -> tl.tensor:
    """Apply a result of `invert`. The identity's share stays in fp32, which saves a rounding."""
    return tl.dot(correction, rhs.to(correction.dtype), rhs)
