"""A DSA layer made of `SparseMLA` and `LightningIndexer`, on a transformers layer's weights.

It trains without a cache, and its caller gives it `key_ranges`. `patch_dsa` does that for a whole
model, and more.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dsa_indexer_kernels import LightningIndexer, indexer_kl_loss, indexer_topk
from mla_topk_kernels import SparseMLA


@dataclass
class IndexerLosses:
    """One call's losses. It travels to the layers as a keyword, so a recomputation has it too.

    Reentrant checkpointing runs a layer without a graph, so its loss cannot simply be added to the
    model's. Each loss hangs on its layer's output instead, and is sent the gradient that the
    model's loss got, which is known by the time the backward reaches that layer.
    """

    weight: Tensor | float
    values: dict[int, Tensor] = field(default_factory=dict)
    gradient: Tensor | float = 0.0


class _Hang(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor, losses: IndexerLosses) -> Tensor:
        ctx.losses, ctx.one = losses, torch.ones_like(loss)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad_out, ctx.one * torch.as_tensor(ctx.losses.gradient).to(ctx.one), None


def _adopt(new: nn.Module, old: nn.Module) -> None:
    for name, child in old.named_children():
        setattr(new, name, child)
    new.train(old.training)


class PatchedAttention(SparseMLA):
    """`SparseMLA` and `LightningIndexer` on a stock layer's submodules, behind its interface."""

    def __init__(self, stock: nn.Module) -> None:
        with torch.device("meta"):
            super().__init__(stock.config)
            indexer = None if stock.indexer is None else LightningIndexer(stock.config)
        _adopt(self, stock)
        if indexer is not None:  # a "shared" layer has none
            _adopt(indexer, stock.indexer)
        self.indexer, self.layer_idx = indexer, stock.layer_idx
        self.hands_on_indices = stock.config.model_type == "glm_moe_dsa"

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        key_ranges: Tensor,
        indexer_losses: IndexerLosses | None = None,
        prev_topk_indices: Tensor | None = None,
        **ignored: Any,
    ) -> tuple[Tensor | None, ...]:
        if any(ignored.get(name) is not None for name in ("cache", "past_key_values")):
            raise ValueError("this layer keeps no cache: use patch_dsa, or use_cache=False")
        x, indices = hidden_states.flatten(0, 1), prev_topk_indices
        rope = [y.expand(len(hidden_states), -1, -1).flatten(0, 1) for y in position_embeddings]
        q, kv, latent = self.project(x, rope)
        if self.indexer is not None:
            index = self.indexer.project(x, latent, rope)
            topk = min(self.indexer.index_topk, hidden_states.shape[1])
            indices, probs = indexer_topk(*index, topk, key_ranges=key_ranges)
        elif indices is None:
            raise ValueError(
                f"layer {self.layer_idx} is shared, but no earlier layer has an indexer"
            )
        out, lse = self.attend(q, kv, indices, key_ranges=key_ranges)
        if self.indexer is not None and indexer_losses is not None:
            target = self.target(q, kv, indices, lse, key_ranges=key_ranges)
            loss = indexer_kl_loss(*index, indices, target, key_ranges=key_ranges, probs=probs)
            indexer_losses.values[self.layer_idx] = loss.detach()
            out = _Hang.apply(out, loss, indexer_losses)
        out = out.view_as(hidden_states)
        return (out, None, indices) if self.hands_on_indices else (out, None)
