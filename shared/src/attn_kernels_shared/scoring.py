"""Applying a package's `maths.py` to a call: its parameters, and its scores in PyTorch.

`triton_tools/scoring.py` and mla-topk's `kernels/scoring.py` do the same inside kernels.
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

HEAD_SHARD = "head_shard"
"""The keyword by which a rank's call says `(rank, ranks)`, when the heads are sharded."""

_UNTOUCHABLE = object()


class Pair(NamedTuple):
    """Where a score stands. The fields broadcast against the scores."""

    head: Any  # the query head's number, as a float
    heads: Any  # how many query heads there are, as a float
    query: Any  # the query's position, an integer
    key: Any  # the key's position


def pack_parameters(maths: Any, keywords: Mapping[str, Any]) -> list[float]:
    """Check an op's extra keywords, and flatten them for an operator, whose lists hold no None."""
    given, known = dict(keywords), maths.Parameters._fields
    rank, ranks = given.pop(HEAD_SHARD, (0, 1))
    for name, value in given.items():
        if name not in known:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if not (value is None or isinstance(value, (float, int, Real))):
            raise TypeError(f"{name} must be a number or None, got {type(value).__name__}")
    values = maths.Parameters(**given)
    values.check()
    for name, value in zip(known, values, strict=True):
        if value is not None and not abs(value) < math.inf:
            raise ValueError(f"{name} must be finite, got {value}")
    return [float(rank), float(ranks), *(math.nan if x is None else float(x) for x in values)]


class Scoring(NamedTuple):
    """How one call turns q·k into scores."""

    maths: Any  # the package's module
    scale: float
    parameters: Any
    first_head: int  # of the heads that the call has, among the model's
    heads: int
    spacing: int = 1  # the tokens that each row of q and k stands for, if they are pooled

    @classmethod
    def of(
        cls, maths: Any, scale: float, heads: int, packed: Sequence[float] | None = None
    ) -> "Scoring":
        """For a call with `heads` query heads. `packed` comes from `pack_parameters`."""
        rank, ranks, *values = pack_parameters(maths, {}) if packed is None else packed
        parameters = maths.Parameters(*(None if x != x else x for x in values))
        return cls(maths, scale, parameters, int(rank) * heads, int(ranks) * heads)

    @property
    def is_plain(self) -> bool:
        """Whether the maths leaves scale·q·k alone, so that kernels can skip it altogether.

        It is given arguments on which every operation fails, and must hand the score back.
        """
        others = None, self.parameters, None
        try:
            return (
                self.maths.score(_UNTOUCHABLE, *others) is _UNTOUCHABLE
                and self.maths.slope(_UNTOUCHABLE, *others) == 1
                and self.maths.mask(*others) is True
            )
        except (AttributeError, TypeError):
            return False

    @property
    def log2_scale(self) -> float:
        """What turns a kernel's scores into exponents in base 2. Plain ones lack the scale."""
        return (self.scale if self.is_plain else 1) * math.log2(math.e)

    def pair(self, head: Tensor, query: Tensor, key: Tensor) -> Pair:
        return Pair(
            self.first_head + head.float(),
            float(self.heads),
            query * self.spacing,
            key * self.spacing,
        )

    def scores(self, products: Tensor, at: Pair) -> Tensor:
        """The scores for some q·k, which are -inf where the maths masks them."""
        scores = self.maths.score(self.scale * products, at, self.parameters, torch)
        visible = self.maths.mask(at, self.parameters, torch)
        return scores if visible is True else scores.where(visible, -math.inf)

    def slopes(self, products: Tensor, at: Pair) -> Tensor | float:
        """The derivative of `scores` for q·k."""
        return self.scale * self.maths.slope(self.scale * products, at, self.parameters, torch)
