"""The operations on rows that the packages' decoding caches have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import INDEX_DTYPES, check_dtype, check_shape, check_values

_LONGEST = 2**31 - 1  # lengths are int32


def reorder_rows(layer: Any, names: Sequence[str], rows: Tensor) -> None:
    """Make row i of these attributes what row `rows[i]` was: in place, if their number stays."""
    check_shape("rows", rows, "N")
    check_dtype("rows", rows, INDEX_DTYPES)
    batch, rows = len(layer.lengths), rows.to(layer.lengths.device)
    check_values((rows >= 0) & (rows < batch), f"rows must be from 0 to {batch - 1}", rows)
    for name in names:
        old = getattr(layer, name)
        new = old[rows]
        setattr(layer, name, old.copy_(new) if len(rows) == batch else new)


def crop_lengths(current: Tensor, lengths: int | Tensor) -> None:
    """Lower `current` `[B]` in place to at most `lengths`, which is one number or `[B]`."""
    if isinstance(lengths, int):
        lengths = torch.tensor(max(-1, min(lengths, _LONGEST)), device="cpu")
    wanted = torch.as_tensor(lengths)
    check_dtype("lengths", wanted, INDEX_DTYPES)
    check_values(wanted >= 0, "lengths must not be negative", wanted)
    if wanted.ndim:
        check_shape("lengths", wanted, "B", B=len(current))
        wanted = wanted.to(current.device)
    current.copy_(current.minimum(wanted.clamp(max=_LONGEST)))


def refuse_capture(x: Tensor) -> None:
    """A cache that grows cannot be used while a CUDA graph is captured."""
    if x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise ValueError("cache must have a fixed capacity in a CUDA graph, got None")
