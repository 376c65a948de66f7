"""The online softmax of the Triton kernels.

It works on q·k before the scale, and so does `row_max`. Exponents are in base 2: `log2_scale` is
scale·log₂e, and must be positive.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
LN_2 = tl.constexpr(math.log(2))

# Stands for the maximum of no scores. It stays finite when scaled, so that it cancels itself.
NO_SCORE = tl.constexpr(-1e30)
_HUGE = tl.constexpr(2.0**24)


@triton.jit
def exponent(
    products: tl.tensor,
    row_max: tl.tensor,
    log2_scale: tl.tensor,
    unit: tl.tensor = 1.0,
    SHIFT: tl.constexpr = -0.0,
) -> tl.tensor:
    """(products·unit - row_max)·log2_scale + SHIFT, in one instruction for each product.

    That instruction subtracts the rounded row_max·log2_scale. Its rounding error is common to the
    row, so the softmax cancels it, until it is large enough to overflow. From 2^24 on, fp32 no
    longer resolves a score's units. A large power of two then serves as the scale: nothing
    rounds, and the keys that tie for the maximum share the weight.
    """
    factor = tl.where(tl.abs(row_max * log2_scale) > _HUGE, 2.0**16, log2_scale)
    return tl.fma(products, factor * unit, SHIFT - row_max * factor)


@triton.jit
def exponentiate(
    products: tl.tensor,
    log2_scale: tl.tensor,
    row_max: tl.tensor,
    unit: tl.tensor = None,
    SHIFT: tl.constexpr = -0.0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Turn a tile of q·k into unnormalised probabilities, times 2^SHIFT.

    Also returns the factor by which everything accumulated so far decays, and the new `row_max`.
    Each row's products may come in a positive `unit`.
    """
    if unit is None:
        new_max = tl.maximum(row_max, tl.max(products, 1))  # [rows]
        p = tl.exp2(exponent(products, new_max[:, None], log2_scale, 1.0, SHIFT))  # [rows, keys]
    else:
        new_max = tl.maximum(row_max, tl.max(products, 1) * unit)
        p = tl.exp2(exponent(products, new_max[:, None], log2_scale, unit[:, None], SHIFT))
    return p, tl.exp2((row_max - new_max) * log2_scale), new_max


@triton.jit
def softmax_step(
    products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Fold a tile into an online softmax: `exponentiate`'s results, then the new `row_sum`."""
    p, decay, row_max = exponentiate(products, log2_scale, row_max)
    return p, decay, row_max, row_sum * decay + tl.sum(p, 1)


@triton.jit
def normalise(
    total: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Close an online softmax: the output, and lse in natural log. An empty row gives 0, -inf."""
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    lse = tl.where(empty, -float("inf"), (row_max * log2_scale + tl.log2(row_sum)) * LN_2)
    return total * (1 / row_sum)[:, None], lse
