"""Carrying the indexers' losses from the layers to the model's output, and their gradient back.

Reentrant checkpointing runs a layer without a graph, and FSDP gathers a layer's weights only for a
backward that comes through its output. So a loss cannot simply be added to the model's. It hangs on
its layer's output instead, and is sent the gradient that the total got, which is known by the time
the backward reaches that layer.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class IndexerLosses:
    """One call's losses. It travels to the layers as a keyword, so a recomputation has it too.

    It is not a dataclass, because FSDP hands a module a copy of one. It stays out of compiled
    graphs, whose backward would keep the `gradient` that there was when they were traced.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight  # of each layer's sum over tokens
        self.values: dict[int, Tensor] = {}
        self.gradient: Tensor | float = 0.0
        self.is_totalled = False

    @torch.compiler.disable
    def add(self, layer_idx: int, loss: Tensor, out: Tensor) -> Tensor:
        """Record a layer's loss. The layer must return the result in place of its `out`."""
        # Hanging it on a frozen model would start a backward through all the later layers.
        frozen = torch.is_grad_enabled() and not out.requires_grad
        is_direct = frozen and not (dist.is_available() and dist.is_initialized())
        if not self.is_totalled:
            self.values[layer_idx] = loss if is_direct else loss.detach()
        return out if is_direct else _Hang.apply(out, loss, self)

    @torch.compiler.disable
    def total(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's last hidden state, to be used in its place, and the total."""
        values, self.values, self.is_totalled = self.values, {}, True
        return _Total.apply(hidden, sum(x.to(hidden.device) for x in values.values()), self)


class _Hang(torch.autograd.Function):
    """Pass a layer's output through, and send its loss the gradient of the total."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor, losses: IndexerLosses) -> Tensor:
        ctx.losses, ctx.one = losses, torch.ones_like(loss)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad_out, ctx.one * torch.as_tensor(ctx.losses.gradient).to(ctx.one), None


class _Total(torch.autograd.Function):
    """Pass the last hidden state through, and weigh the losses' sum.

    A backward that does not come through the total trains the indexers as if it had been added.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, summed: Tensor, losses: IndexerLosses) -> Any:
        ctx.losses, ctx.weight = losses, losses.weight.to(summed)
        ctx.set_materialize_grads(False)
        return hidden.clone(), summed * ctx.weight

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad: Tensor | None) -> Any:
        ctx.losses.gradient = ctx.weight if grad is None else grad * ctx.weight
        return grad_hidden, ctx.losses.gradient, None
