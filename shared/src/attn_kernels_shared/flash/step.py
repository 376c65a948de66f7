"""One step of a loop, from a tile of q·k to its scores, probabilities and score gradients.

The portable loops and Hopper's both call these. A tile's rows are the program's own tokens: queries
in the forward, and keys in the backward. Its columns are the other side's, from token `first` on.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..scoring import Pair
from ..tile_ops.registers import along, finite, nan_if_nonfinite, numbers
from ..triton_tools.scoring import KernelScoring, pair, probabilities, score_gradients, scores
from ..triton_tools.softmax import exponentiate
from .fp8 import HEADROOM
from .masks import apply_mask, needs_mask, zero_masked


class Place(NamedTuple):
    """Where a program's rows stand, for the package's maths. Plain scores do not read it."""

    head: tl.tensor  # one for the program, or one for each row
    first_row: tl.tensor  # the index of the program's first token
    own: Any  # what the package's `position` function needs for the program's side
    other: Any  # and for the side that it streams


@triton.jit
def locate(
    products: tl.tensor,
    scoring: KernelScoring,
    place: Place,
    first: tl.tensor,
    OWNS_KEYS: tl.constexpr,
    TILING: tl.constexpr,
    SKIPPED_ROWS: tl.constexpr = 0,
) -> Pair:
    """The head and the positions of a tile's pairs."""
    own, other, head = first, first, first
    if scoring.is_edited:
        head = place.head
        if TILING.gathered:
            head = along(0, head, products, TILING)[:, None]
        own = place.first_row + SKIPPED_ROWS + numbers(0, products, TILING)
        other = first + numbers(1, products, TILING)
        if scoring.position is not None:
            own = scoring.position(place.own, own)
            other = scoring.position(place.other, other)
        own, other = own[:, None], other[None, :]
    if OWNS_KEYS:
        return pair(scoring, head, other, own)
    else:
        return pair(scoring, head, own, other)


@triton.jit
def masked_scores(
    products: tl.tensor,
    scoring: KernelScoring,
    place: Place,
    first: tl.tensor,
    mask: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The forward's `[queries,keys]`, with -inf for the pairs that do not count."""
    result = scores(products, scoring, locate(products, scoring, place, first, False, TILING))
    if needs_mask(mask, TILING):
        result = apply_mask(result, -float("inf"), mask, TILING)
    return result


@triton.jit
def weights(
    products: tl.tensor,
    row_max: tl.tensor,
    rounding: tl.tuple,
    scoring: KernelScoring,
    place: Place,
    first: tl.tensor,
    mask: tl.tuple,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`exponentiate` the `masked_scores`.

    In FP8, a row's q·k is its products times `rounding[0]`, plus `rounding[1]`.
    """
    if TILING.fp8:
        unit = along(0, rounding[0], products, TILING)
        if scoring.is_edited:
            products = products * unit[:, None] + along(0, rounding[1], products, TILING)[:, None]
            unit = 0 * unit + 1
        own = masked_scores(products, scoring, place, first, mask, TILING)
        return exponentiate(own, scoring.log2_scale, row_max, unit, HEADROOM)
    else:
        own = masked_scores(products, scoring, place, first, mask, TILING)
        return exponentiate(own, scoring.log2_scale, row_max)


@triton.jit
def move_nan_to_keys(k: tl.tensor, v: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Move NaN from values, which a masked pair multiplies by zero, to keys, which it drops."""
    return (k + nan_if_nonfinite(v)[:, None]).to(k.dtype), finite(v)


@triton.jit
def keys_probabilities(
    products: tl.tensor,
    lse: tl.tensor,
    scoring: KernelScoring,
    at: Pair,
    mask: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The backward's `[keys,queries]`. Only a bit mask is applied here, to free its registers."""
    p = probabilities(products, lse[None, :], scoring, at)
    if TILING.bit_mask:
        p = zero_masked(p, mask, TILING)
    return p


@triton.jit
def masked_gradients(
    p: tl.tensor,
    grad_scores: tl.tensor,
    mask: tl.tuple,
    dtype: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Zero what does not count in `keys_probabilities` and in the scores' gradients."""
    if TILING.bit_mask:  # a masked pair's grad_p may have overflowed
        grad_scores = tl.where(p == 0, 0.0, grad_scores)
    else:
        if TILING.gluon and TILING.split:  # halves the mask's cost, but slows a loop that adds
            p, grad_scores = p.to(dtype), grad_scores.to(dtype)
        if needs_mask(mask, TILING):
            p = apply_mask(p, 0.0, mask, TILING)
            grad_scores = apply_mask(grad_scores, 0.0, mask, TILING)
    return p, grad_scores


@triton.jit
def queries_gradients(
    p: tl.tensor,
    grad_p: tl.tensor,
    delta: tl.tensor,
    products: tl.tensor,
    scoring: KernelScoring,
    at: Pair,
) -> tl.tensor:
    """The scores' gradients `[queries,keys]`, for a p that is zero wherever it is masked."""
    grad_scores = score_gradients(p, grad_p, delta[:, None], products, scoring, at)
    return tl.where(p == 0, 0.0, grad_scores)  # a masked pair's grad_p may be anything
