"""The `torch.library` operators behind `ops`. They take checked, normalised arguments.

Each runs the function of its name in `kernels` or in `reference`. The kernels are imported on first
use, so that the CPU path needs no Triton or TileLang.
"""

from typing import Any

from torch import Tensor
from torch.library import custom_op

from .._shared.checks import precise_dtype
from .._shared.runtime.dispatch import namespace_of, running_on, runs_triton
from . import reference

_NAMESPACE = namespace_of(__name__)


@custom_op(f"{_NAMESPACE}::write", mutates_args=("cache",))
def write(cache: Tensor, kv: Tensor, slots: Tensor) -> None:
    """See `reference.write`."""
    with running_on(kv):
        if not (runs_triton(kv) and cache.numel()):
            return reference.write(cache, kv, slots)
        from . import kernels

        return kernels.write(cache, kv, slots)


@custom_op(f"{_NAMESPACE}::decode", mutates_args=())
def decode(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    sink: Tensor | None,
    dim_v: int,
    scale: float,
    num_splits: int | None,
) -> tuple[Tensor, Tensor]:
    """See `reference.decode`."""
    arguments = q, cache, slots, sink, dim_v, scale, num_splits
    with running_on(q):
        if not (runs_triton(q) and cache.numel() and slots.numel()):
            return reference.decode(*arguments)
        from . import kernels

        return kernels.decode(*arguments)


@decode.register_fake
def _decode_shapes(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    _cache, _slots, _sink, dim_v, _scale, _num_splits = others
    return q.new_empty(*q.shape[:2], dim_v), q.new_empty(q.shape[:2], dtype=precise_dtype(q.dtype))
