"""The score of a query and a key: the softmax takes scale · score(q·k).

This is the definition. `flash/score.py` has the same two functions for the kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor


class Scoring(NamedTuple):
    """What a score depends on besides q·k. In a kernel, a field that is None is compiled away."""

    scale: Any
    softcap: Any = None  # c: the scaled score s becomes c·tanh(s/c)


def score(products: Tensor, scoring: Scoring) -> Tensor:
    """The scores, before the scale and the mask."""
    if scoring.softcap is None or scoring.scale == 0:
        return products
    return (products * (scoring.scale / scoring.softcap)).tanh() * (scoring.softcap / scoring.scale)


def score_slope(products: Tensor, scoring: Scoring) -> Tensor | float:
    """The derivative of `score`."""
    if scoring.softcap is None:
        return 1.0
    return 1 - (products * (scoring.scale / scoring.softcap)).tanh().square()
