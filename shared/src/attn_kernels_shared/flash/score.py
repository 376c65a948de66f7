"""The one place to change the score: both loops, in both dialects, call these two functions.

They mirror `references/score.py`. The softmax takes scale · score(q·k): the scale stays outside
because the loops fold it into the exponent for free. Use elementwise `tl` functions alone.
"""

import triton
import triton.language as tl

from ..references.score import Scoring
from ..triton_tools.softmax import LN_2


@triton.jit
def score(products: tl.tensor, scoring: Scoring) -> tl.tensor:
    """The scores of a tile of q·k, before the scale and the mask."""
    scores = products
    if scoring.softcap is not None:
        limit = scoring.softcap / scoring.scale
        scores = limit * tanh(products * (1 / limit))
    return scores


@triton.jit
def score_slope(products: tl.tensor, scoring: Scoring) -> tl.tensor:
    """The derivative of `score`. The compiler shares what both compute."""
    slope = 1.0
    if scoring.softcap is not None:
        limit = scoring.softcap / scoring.scale
        squashed = tanh(products * (1 / limit))
        slope = 1 - squashed * squashed
    return slope


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """libdevice's does not run in the interpreter. The series serves where the quotient cancels."""
    quotient = 1 - 2 / (tl.exp2(x * (2 / LN_2)) + 1)
    return tl.where(tl.abs(x) < 0.03, x - x * x * x * (1 / 3), quotient)
