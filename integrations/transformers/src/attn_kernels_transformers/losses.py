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

_UNKNOWN_FACTOR = (
    "this backward does not include the indexers' loss, so the factor that it should have (from "
    "gradient accumulation or an fp16 scaler) is unknown. Add output.indexer_loss to your loss. "
    "Or, for a Trainer whose loss comes from the logits or the last hidden state, call "
    "attn_kernels_transformers.scale_indexer_loss(trainer). Or leave the indexers untrained, with "
    "patch(model, indexer_loss_weight=None)"
)


class IndexerLosses:
    """One call's losses. It travels to the layers as a keyword, so a recomputation has it too.

    It is not a dataclass, because FSDP hands a module a copy of one. It stays out of compiled
    graphs, whose backward would keep the `gradient` that there was when they were traced.
    """

    def __init__(self, plan: Any, weight: Tensor, share: Tensor | float) -> None:
        self.plan = plan
        self.weight = weight  # of each layer's sum over tokens, in a batch that stands alone
        self.share = share  # the batch's, of those whose gradients are accumulated
        self.values: dict[int, Tensor] = {}
        self.gradient: Tensor | None = None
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
        if not values:  # every indexer is frozen
            return hidden, torch.zeros_like(self.weight)
        return _Total.apply(hidden, sum(x.to(hidden.device) for x in values.values()), self)

    def implied_gradient(self) -> Tensor:
        """The gradient of the layers' sum, in a backward that does not come through the total."""
        if self.plan.loss_factor is None:
            raise RuntimeError(_UNKNOWN_FACTOR)
        return self.weight * self.plan.loss_factor


class _Hang(torch.autograd.Function):
    """Pass a layer's output through, and send its loss the gradient of the total."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor, losses: IndexerLosses) -> Tensor:
        ctx.losses, ctx.like = losses, loss.detach()
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.losses.gradient is None:  # the loss reads an earlier hidden state alone
            raise RuntimeError(_UNKNOWN_FACTOR)
        return grad_out, ctx.losses.gradient.to(ctx.like), None


class _Total(torch.autograd.Function):
    """Pass the last hidden state through, and weigh the losses' sum.

    A backward that does not come through the total needs the plan's `loss_factor`.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, summed: Tensor, losses: IndexerLosses) -> Any:
        ctx.losses, ctx.weight = losses, (losses.weight * losses.share).to(summed)
        ctx.set_materialize_grads(False)
        return hidden.clone(), summed * ctx.weight

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad: Tensor | None) -> Any:
        losses, weight = ctx.losses, ctx.weight
        losses.gradient = losses.implied_gradient().to(weight) if grad is None else grad * weight
        return grad_hidden, losses.gradient, None
