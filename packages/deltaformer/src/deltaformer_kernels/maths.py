"""The maths of this package. Edit it here, and every path follows.

The scores serve both the correction of the values and the attention to them. Positions count a
sequence's own tokens from 0, and skip padding.

Each function is written once. PyTorch runs it for the reference, and the kernels compile the same
source. So use only arithmetic, comparisons, `&` and `|`, `if` on a parameter being None, and these
functions of `ops`: abs, exp, exp2, floor, log, log2, sqrt, tanh and where.
"""

from typing import Any, NamedTuple

from ._shared.scoring import Pair


class Parameters(NamedTuple):
    """Each field is a number or None, and is also a keyword of the ops."""

    def check(self) -> None:
        """Raise ValueError for a value that makes no sense."""


def score(s: "Any", at: Pair, p: Parameters, ops: "Any") -> Any:
    """What the softmax takes, given s = scale·q·k. `at` has `head`, `heads`, `query` and `key`."""
    return s


def slope(s: "Any", at: Pair, p: Parameters, ops: "Any") -> Any:
    """The derivative of `score` for s."""
    return 1.0


def mask(at: Pair, p: Parameters, ops: "Any") -> Any:
    """Which pairs count, among those that the method allows. `True` keeps them all."""
    return True
