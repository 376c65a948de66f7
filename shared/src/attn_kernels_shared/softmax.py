"""The online softmax of the Triton kernels. It works in base 2: `log2_scale` is scale·log₂e."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
LN_2 = tl.constexpr(math.log(2))

# Stands for the maximum of no scores. It is finite so that subtracting it from itself is no NaN.
NO_SCORE = tl.constexpr(-3e38)


@triton.jit
def exponentiate(
    products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Turn a tile of q·k into unnormalised probabilities. `log2_scale` must not be negative.

    Also returns the factor by which everything accumulated so far decays, and the new `row_max`.
    """
    new_max = tl.maximum(row_max, tl.max(products, 1) * log2_scale)
    return tl.exp2(products * log2_scale - new_max[:, None]), tl.exp2(row_max - new_max), new_max


@triton.jit
def softmax_step(
    products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Fold a tile into an online softmax: `exponentiate`'s results, then the new `row_sum`."""
    p, decay, row_max = exponentiate(products, log2_scale, row_max)
    return p, decay, row_max, row_sum * decay + tl.sum(p, 1)


@triton.jit
def normalise(
    total: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Close an online softmax: the output, and lse in natural log. An empty row gives 0, -inf."""
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    lse = tl.where(empty, -float("inf"), (row_max + tl.log2(row_sum)) * LN_2)
    return total * (1 / row_sum)[:, None], lse
