"""The package's `maths.py` inside TileLang kernels, which trace it for each element of a tile."""

from dataclasses import dataclass
from types import SimpleNamespace

import tilelang.language as T

from ..._shared.gathering.loads import Expr
from ..._shared.scoring import Pair, Scoring
from .primitives import LOG2_E

_FUNCTIONS = "abs", "exp", "exp2", "floor", "log", "log2", "sqrt", "tanh"
_OPS = SimpleNamespace(where=T.Select, **{name: getattr(T, name) for name in _FUNCTIONS})


@dataclass(frozen=True)
class Maths:
    """A `Scoring` that is compiled into a kernel. A kernel for plain scores has None instead."""

    scoring: Scoring

    @classmethod
    def of(cls, scoring: Scoring) -> "Maths | None":
        return None if scoring.is_plain else cls(scoring)

    def _arguments(self, head: Expr, query: Expr, key: Expr) -> tuple[Pair, object, object]:
        head = T.float32(self.scoring.first_head + head)
        return Pair(head, float(self.scoring.heads), query, key), self.scoring.parameters, _OPS

    def score(self, product: Expr, *at: Expr) -> Expr:
        """The score of q·k at a head, a query and a key, or -inf if it is masked."""
        maths, others = self.scoring.maths, self._arguments(*at)
        score, visible = maths.score(product * self.scoring.scale, *others), maths.mask(*others)
        return score if visible is True else T.Select(visible, score, -T.infinity("float32"))

    def slope(self, product: Expr, *at: Expr) -> Expr:
        return self.scoring.maths.slope(product * self.scoring.scale, *self._arguments(*at))


def exponent(maths: Maths | None, product: Expr, scale: Expr, *at: Expr) -> Expr:
    """A score in base 2."""
    return product * (scale * LOG2_E) if maths is None else maths.score(product, *at) * LOG2_E
