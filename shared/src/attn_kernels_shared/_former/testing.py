"""`testing` as in version 0.5."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..dev.testing import *  # noqa: F403
from ..dev.testing import assert_same_but_for_rounding


def assert_recorded(
    op: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    compare: Callable[[Sequence[Tensor], Sequence[Tensor]], None] = assert_same_but_for_rounding,
) -> None:
    """Require that a repeated call gives what the first did."""
    compare(op(*inputs), op(*inputs))
