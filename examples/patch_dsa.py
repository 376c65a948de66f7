"""Swap the DSA kernels into a transformers `deepseek_v32` or `glm_moe_dsa` model, to train it.

Copy this file into your project. The patched model keeps its parameters and their names, so an
optimiser made earlier still works, and `save_pretrained` writes what the stock class loads.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsa_indexer_kernels import LightningIndexer, indexer_kl_loss, indexer_topk
from mla_topk_kernels import SparseMLA, attention_target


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
            target = attention_target(
                q, kv, indices, lse, sm_scale=self.sm_scale, key_ranges=key_ranges
            )
            loss = indexer_kl_loss(*index, indices, target, key_ranges=key_ranges, probs=probs)
            indexer_losses.values[self.layer_idx] = loss.detach()
            out = _Hang.apply(out, loss, indexer_losses)
        out = out.view_as(hidden_states)
        return (out, None, indices) if self.hands_on_indices else (out, None)


def _key_ranges(x: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Causal ranges for the rows of `x` `[B,T,...]`, laid end to end. Padding sees nothing."""
    batch, tokens = x.shape[:2]
    starts = torch.zeros(batch, tokens, dtype=torch.bool, device=x.device)
    kept = ~starts
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (batch, tokens):
            raise ValueError(f"attention_mask must be a tensor [B={batch}, T={tokens}]")
        kept = mask.to(x.device) != 0
    starts |= kept & ~F.pad(kept, (1, -1))
    if (starts.sum(1) > 1).any():
        raise ValueError("attention_mask may pad only the ends of a row, but one has a gap")
    if position_ids is not None:  # a packed sequence starts where the positions fall back
        starts[:, 1:] |= position_ids.diff().to(x.device) <= 0
    row = torch.arange(batch * tokens, device=x.device)
    start = torch.where(starts.flatten(), row, 0).cummax(0).values
    return torch.stack([start, torch.where(kept.flatten(), row + 1, 0)], dim=1)


def _before_layers(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Replace the mask, which would be `[T,T]`, by key ranges."""
    kwargs = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False)) | kwargs
    if len(args) > 3 or any(kwargs.get(name) is not None for name in ("cache", "past_key_values")):
        raise ValueError("the patched model keeps no cache: generate with use_cache=False")
    x = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
    ranges = _key_ranges(x, kwargs.get("attention_mask"), kwargs.get("position_ids"))
    if (losses := kwargs.get("indexer_losses")) is not None:
        tokens = kwargs.get("num_items_in_batch") or (ranges[:, 1] > 0).sum().clamp(min=1)
        losses.weight = losses.weight / tokens
    no_masks = defaultdict(lambda: None)
    return (), kwargs | {"attention_mask": no_masks, "use_cache": False, "key_ranges": ranges}


def _add_losses(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    if (losses := kwargs.get("indexer_losses")) is None:
        return output
    is_tuple = isinstance(output, tuple)
    own = output[0] if is_tuple else output.loss
    added = losses.weight * sum(value.to(own.device) for value in losses.values.values())
    total = own + added
    if total.requires_grad:
        total.register_hook(lambda grad: setattr(losses, "gradient", losses.weight * grad))
    if is_tuple:
        return total, *output[1:]
    output["loss"], output["indexer_loss"] = total, added
    return output


def patch_dsa(model: nn.Module, indexer_loss_weight: float = 1.0) -> nn.Module:
    """Patch a `...ForCausalLM` in place, and return it.

    In training mode, a call with `labels=` adds each indexer's loss, as a mean over tokens, to
    `loss`, and gives their sum as `indexer_loss`. Rows may be padded at either end, or packed
    with `position_ids`. There is no cache.
    """
    if model.config.model_type not in ("deepseek_v32", "glm_moe_dsa"):
        raise ValueError(
            f"model must be deepseek_v32 or glm_moe_dsa, got {model.config.model_type}"
        )
    layers = model.base_model.layers
    if isinstance(layers[0].self_attn, PatchedAttention):
        raise ValueError("model is already patched")
    patched = [PatchedAttention(layer.self_attn) for layer in layers]
    for layer, attention in zip(layers, patched, strict=True):
        layer.self_attn = attention

    def open_losses(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if model.training and kwargs.get("labels") is not None:
            kwargs = kwargs | {"indexer_losses": IndexerLosses(indexer_loss_weight)}
        return args, kwargs

    model.register_forward_pre_hook(open_losses, with_kwargs=True)
    model.base_model.register_forward_pre_hook(_before_layers, with_kwargs=True)
    model.register_forward_hook(_add_losses, with_kwargs=True)
    return model
