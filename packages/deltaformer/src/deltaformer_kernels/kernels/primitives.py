"""The maths of one tile, shared by the forward, the backward and decoding.

Scores, `row_max`, `lse` and `gate_logit` are in base 2: `log2_scale` is scale·log₂e.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)

# Stands for the maximum of no scores. It is finite so that subtracting it from itself is no NaN.
NO_SCORE = tl.constexpr(-3e38)


@triton.jit
def softmax_step(
    products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Fold a tile of q·k into an online softmax. `log2_scale` must not be negative.

    Returns the tile's unnormalised probabilities, the factor by which everything accumulated so
    far decays, and the new `row_max` and `row_sum`.
    """
    new_max = tl.maximum(row_max, tl.max(products, 1) * log2_scale)
    p = tl.exp2(products * log2_scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    return p, decay, new_max, row_sum * decay + tl.sum(p, 1)


@triton.jit
def finish_softmax(
    scores: tl.tensor, valid: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Close the strictly causal softmax with a tile's scores against its own keys.

    Returns that tile of P, the factor that normalises what was accumulated before it, `lse` and
    `gate_logit`. A first token, and a row that is not valid, get P = 0 and a gate of 1.
    """
    rows = tl.arange(0, scores.shape[0])
    own_score = tl.sum(tl.where(rows[:, None] == rows[None, :], scores, 0.0), 1)
    scores = tl.where(rows[:, None] > rows[None, :], scores, -float("inf"))
    p, decay, row_max, row_sum = softmax_step(scores, 1.0, row_max, row_sum)
    has_past = valid & (row_sum != 0)
    row_sum = tl.where(has_past, row_sum, 1.0)
    lse = tl.where(has_past, row_max + tl.log2(row_sum), 0.0)
    gate_logit = tl.where(has_past, own_score - lse, float("inf"))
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
