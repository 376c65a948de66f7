"""`softmax` as in version 0.5, where `row_max` was scaled."""

import triton
import triton.language as tl

from ..triton_tools import softmax as _current
from ..triton_tools.softmax import LN_2, LOG2_E, NO_SCORE  # noqa: F401


@triton.jit
def exponentiate(products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor) -> tl.tuple:
    return _current.exponentiate(products * log2_scale, 1.0, row_max)


@triton.jit
def softmax_step(
    products: tl.tensor, log2_scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tuple:
    return _current.softmax_step(products * log2_scale, 1.0, row_max, row_sum)


@triton.jit
def normalise(total: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    return _current.normalise(total, 1.0, row_max, row_sum)
