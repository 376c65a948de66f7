"""A package's `maths.py` inside Triton and Gluon kernels: scores, probabilities and gradients.

Every kernel gets these three from here. Plain scale·q·k costs nothing extra: the scores are then
the products themselves, and the scale is folded into the exponent's `log2_scale`.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime.dispatch import interpreting
from ..scoring import Pair, Scoring
from .softmax import LN_2, LOG2_E


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """libdevice's does not run in the interpreter. The series serves where the quotient cancels."""
    root = tl.rsqrt(tl.exp2(x * (2 / LN_2)) + 1)  # a division takes more instructions
    quotient = 1 - 2 * root * root
    return tl.where(tl.abs(x) < 0.03, x - x * x * x * (1 / 3), quotient)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@dataclass(frozen=True)
class _Ops:
    """The `ops` of `maths.py`: Triton's elementwise functions, and two that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return {"tanh": _tanh, "relu": _relu}.get(name) or getattr(tl, name)


OPS = _Ops() if interpreting() else tl.constexpr(_Ops())


@cache
def in_kernel(function: Any) -> Any:
    """Compile a function of `maths.py` with Triton. The interpreter runs it as it is."""
    return function if interpreting() else triton.jit(function)


class KernelScoring(NamedTuple):
    """A `Scoring` as a kernel argument.

    Triton can pass it on, but not assign or return it, and would lose a nested tuple's constants.
    """

    scale: Any
    log2_scale: Any  # turns the result of `scores` into an exponent in base 2
    is_edited: Any = tl.constexpr(False)  # without which the rest is not read
    score: Any = None
    slope: Any = None
    mask: Any = None
    position: Any = None  # from a side of a `flash.Place` and indices to positions
    parameters: Any = None
    first_head: Any = None
    heads: Any = None
    spacing: Any = None


def for_kernel(scoring: Scoring, position: Any = None) -> KernelScoring:
    """Without `position`, the indices of a `flash` loop's tokens are their positions."""
    if scoring.is_plain:
        return KernelScoring(scoring.scale, scoring.scale * LOG2_E)
    maths = scoring.maths
    functions = in_kernel(maths.score), in_kernel(maths.slope), in_kernel(maths.mask)
    others = scoring.parameters, float(scoring.first_head), float(scoring.heads), scoring.spacing
    return KernelScoring(scoring.scale, LOG2_E, tl.constexpr(True), *functions, position, *others)


@triton.jit
def pair(scoring: KernelScoring, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> Pair:
    """The `at` of the functions below, from vectors that broadcast against the tile."""
    if not scoring.is_edited:
        return Pair(head, head, query, key)
    else:
        query, key = query * scoring.spacing, key * scoring.spacing
        return Pair(scoring.first_head + head, scoring.heads, query, key)


@triton.jit
def scores(products: tl.tensor, scoring: KernelScoring, at: Pair) -> tl.tensor:
    """What the softmax takes, for a tile of q·k. It is -inf where the maths masks a pair."""
    if scoring.is_edited:
        products = scoring.score(products * scoring.scale, at, scoring.parameters, OPS)
        visible = scoring.mask(at, scoring.parameters, OPS)
        products = tl.where(visible, products, -float("inf"))
    return products


@triton.jit
def probabilities(
    products: tl.tensor, lse: tl.tensor, scoring: KernelScoring, at: Pair
) -> tl.tensor:
    """A tile's probabilities again, from its rows' lse in base 2."""
    own = scores(products, scoring, at)
    p = tl.exp2(own * scoring.log2_scale - lse)
    if scoring.is_edited:  # where all of a row is masked, its lse is -inf too
        p = tl.where(own == -float("inf"), 0.0, p)
    return p


@triton.jit
def times_slope(
    grad: tl.tensor, products: tl.tensor, scoring: KernelScoring, at: Pair
) -> tl.tensor:
    """Take the scores' gradient back through the maths. The caller applies the scale last."""
    if scoring.is_edited:
        slope = scoring.slope(products * scoring.scale, at, scoring.parameters, OPS)
        grad = tl.where(grad == 0, 0.0, grad * slope)  # a masked pair's slope may be NaN
    return grad


@triton.jit
def score_gradients(
    p: tl.tensor,
    grad_p: tl.tensor,
    delta: tl.tensor,
    products: tl.tensor,
    scoring: KernelScoring,
    at: Pair,
) -> tl.tensor:
    """The gradient of a tile of q·k, without the scale."""
    return times_slope(p * (grad_p - delta), products, scoring, at)
