"""Turn a padding mask into a length per row, by moving each row's kept tokens to its front."""

from typing import Any

import torch
from torch import Tensor


class _Permute(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, rather than a scatter with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class Compaction:
    """The stable reordering of `[B,T,...]` tensors that puts the tokens a mask keeps first.

    Shapes do not change, so nothing syncs. A nonzero mask value keeps.

    Attributes:
        lengths: int32 `[B]`, how many tokens each row keeps.
    """

    def __init__(self, mask: Tensor) -> None:
        keep = mask != 0
        self.lengths = keep.sum(1, dtype=torch.int32)
        source = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
        kept = keep.cumsum(1)
        # A dropped token moves back by the number of kept tokens after it.
        target = torch.where(keep, source[:, :1] + kept - 1, source + self.lengths[:, None] - kept)
        self._target = target.flatten()
        self._source = torch.empty_like(self._target).scatter_(0, self._target, source.flatten())

    def apply(self, x: Tensor) -> Tensor:
        """Move the kept tokens of `x` to the front."""
        moved: Tensor = _Permute.apply(x.flatten(0, 1), self._source, self._target)
        return moved.view(x.shape)

    def undo(self, x: Tensor) -> Tensor:
        """Put the tokens of `x` back where they came from."""
        moved: Tensor = _Permute.apply(x.flatten(0, 1), self._target, self._source)
        return moved.view(x.shape)
