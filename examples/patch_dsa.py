"""Swap the DSA kernels into a transformers `deepseek_v32` or `glm_moe_dsa` model, to train it.

Copy this file into your project. The patched model keeps its parameters and their names, so an
optimiser made earlier still works, and `save_pretrained` writes what the stock class loads.
"""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import make_dataclass
from functools import cache
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from dsa_indexer_kernels import LightningIndexer, indexer_kl_loss, indexer_topk
from mla_topk_kernels import SparseMLA

_CACHE_NAMES = ("cache", "past_key_values")  # transformers renamed it between 5.17 and 5.27
_NO_CACHE = "the patched model keeps no cache: call it with use_cache=False, on the whole text"


class IndexerLosses:
    """One call's losses. It travels to the layers as a keyword, so a recomputation has it too.

    Reentrant checkpointing runs a layer without a graph, so its loss cannot simply be added to the
    model's. Each loss hangs on its layer's output instead, and is sent the gradient that their
    total got, which is known by the time the backward reaches that layer.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight  # of each layer's sum over tokens
        self.values: dict[int, Tensor] = {}
        self.gradient: Tensor | float = 0.0


class _Report:
    """What the model tells its decoder about the indexers' loss, and hears back.

    Neither it nor `IndexerLosses` is a dataclass, because FSDP hands a module a copy of one.
    """

    share: Tensor | float = 1.0  # of the labels in all the batches whose gradients are accumulated
    total: Tensor | None = None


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
    """Pass the last hidden state through, and give the losses' total, with a gradient.

    A backward that does not come through the total trains the indexers as if it had been added.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, losses: IndexerLosses) -> tuple[Tensor, Tensor]:
        ctx.losses = losses
        ctx.set_materialize_grads(False)
        total = sum(value.to(hidden.device) for value in losses.values.values())
        return hidden.clone(), total * losses.weight.to(total)

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor | None, grad: Tensor | None) -> tuple[Any, None]:
        weight = ctx.losses.weight
        ctx.losses.gradient = weight if grad is None else grad * weight.to(grad)
        return grad_hidden, None


def _adopt(new: nn.Module, old: nn.Module) -> None:
    for name, child in old.named_children():
        setattr(new, name, child)
    new.training = old.training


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
        self.sums_rotary_gradient = False  # transformers' own plan for tensor parallelism does

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        key_ranges: Tensor,
        indexer_losses: IndexerLosses | None = None,
        prev_topk_indices: Tensor | None = None,
        **checked_by_the_model: Any,
    ) -> tuple[Tensor | None, ...]:
        x, tokens, indices = hidden_states.flatten(0, 1), hidden_states.shape[1], prev_topk_indices
        rope = [y.expand(len(hidden_states), -1, -1).flatten(0, 1) for y in position_embeddings]
        latent = self.query_latent(x)
        if self.indexer is not None:
            index = self.indexer.project(x, latent, rope)
            topk = min(self.indexer.index_topk, tokens)
            indices, probs = indexer_topk(*index, topk, key_ranges=key_ranges)
        elif indices is None:
            raise ValueError(
                f"layer {self.layer_idx} is shared, but no earlier layer has an indexer"
            )
        learns = self.indexer is not None and indexer_losses is not None
        options = {"key_ranges": key_ranges, "q_latent": latent, "return_target": learns}
        out, _, *target = super().forward(x, rope, indices, max_seqlen=tokens, **options)
        if learns:
            loss = indexer_kl_loss(*index, indices, *target, key_ranges=key_ranges, probs=probs)
            indexer_losses.values[self.layer_idx] = loss.detach()
            out = _Hang.apply(out, loss, indexer_losses)
        out = out.view_as(hidden_states)
        return (out, None, indices) if self.hands_on_indices else (out, None)


def _key_ranges(call: dict[str, Any]) -> Tensor:
    """Causal ranges for the rows of a call's batch, laid end to end. Padding sees nothing."""
    x = call["inputs_embeds"] if call.get("input_ids") is None else call["input_ids"]
    (batch, tokens), mask = x.shape[:2], call.get("attention_mask")
    row = torch.arange(batch * tokens, device=x.device).view(batch, tokens)
    kept = torch.ones_like(row, dtype=torch.bool)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (batch, tokens):
            raise ValueError(f"attention_mask must be a tensor [B={batch}, T={tokens}]")
        kept = mask.to(x.device) != 0
    starts = kept & ~F.pad(kept, (1, -1))
    if (starts.sum(1) > 1).any():
        raise ValueError("attention_mask may pad only the ends of a row, but one has a gap")
    if (positions := call.get("position_ids")) is not None:  # they fall where a sequence starts
        starts[:, 1:] |= positions.diff().to(x.device) <= 0
    if (sequences := call.get("seq_idx")) is not None:
        starts[:, 1:] |= sequences.diff().to(x.device) != 0
    if (offsets := call.get("cu_seq_lens_q")) is not None:
        offsets, of_keys = offsets.to(row), call.get("cu_seq_lens_k")
        if of_keys is not None and not torch.equal(of_keys.to(row), offsets):
            raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q")
        if offsets[0] != 0 or (offsets.diff() < 0).any() or offsets[-1] > row.numel():
            raise ValueError(f"cu_seq_lens_q must rise from 0 to at most {row.numel()}: {offsets}")
        starts |= torch.isin(row, offsets)
    start = torch.where(starts, row, 0).flatten().cummax(0).values
    return torch.stack([start, torch.where(kept, row + 1, 0).flatten()], dim=1)


@cache
def _with_indexer_loss(kind: type) -> type:
    """An output class with one more field. DDP and FSDP rebuild an output from its fields."""
    return make_dataclass(kind.__name__, [("indexer_loss", Tensor | None, None)], bases=(kind,))


def _finished(model: nn.Module, output: Any, total: Tensor | None, as_dict: bool | None) -> Any:
    if not (model.config.return_dict if as_dict is None else as_dict):
        return output.to_tuple()
    if total is None:
        return output
    return _with_indexer_loss(type(output))(**output, indexer_loss=total)


def _decoder_forward(decoder: nn.Module, call: dict[str, Any]) -> Any:
    """Replace the mask, which would be `[T,T]`, by key ranges, and total the indexers' losses."""
    if any(call.get(name) is not None for name in _CACHE_NAMES):
        raise ValueError(_NO_CACHE)
    if call.get("is_causal") is False or getattr(decoder.config, "is_causal", True) is False:
        raise ValueError("is_causal must be True in the patched model, got False")
    if call.get("use_cache"):
        warnings.warn(f"use_cache=True has no effect: {_NO_CACHE}", stacklevel=2)
    if call.get("output_attentions"):
        warnings.warn("output_attentions=True has no effect in the patched model", stacklevel=2)
    ranges, losses, report = _key_ranges(call), None, call.pop("indexer_report", _Report())
    if decoder.training:
        tokens = (ranges[:, 1] > 0).sum().clamp(min=1)
        losses = IndexerLosses(decoder.indexer_loss_weight * report.share / tokens)
    ours = {"attention_mask": defaultdict(lambda: None), "use_cache": False, "return_dict": True}
    ours |= {"key_ranges": ranges, "indexer_losses": losses}
    output = decoder.stock_forward(**call | ours)

    if losses is not None:
        output["last_hidden_state"], report.total = _Total.apply(output.last_hidden_state, losses)
    elif call.get("use_cache") or (call.get("use_cache") is None and decoder.config.use_cache):
        output["past_key_values"] = DynamicCache()  # so that a loop which hands it back is refused
    return _finished(decoder, output, report.total, call.get("return_dict"))


def _model_forward(model: nn.Module, call: dict[str, Any]) -> Any:
    """Add the indexers' total to the loss, if there is one, and to the output."""
    report, labels, items = _Report(), call.get("labels"), call.get("num_items_in_batch")
    if labels is not None and items is not None:
        predicted = labels[..., 1:] if call.get("shift_labels") is None else call["shift_labels"]
        report.share = (predicted != call.get("ignore_index", -100)).sum() / items
    output = model.stock_forward(**call | {"indexer_report": report, "return_dict": True})
    if report.total is not None and output.loss is not None:
        output["loss"] = output.loss + report.total.to(output.loss.device)
    return _finished(model, output, report.total, call.get("return_dict"))


def _replace_forward(module: nn.Module, new: Callable[[nn.Module, dict[str, Any]], Any]) -> None:
    """Hand `new` every argument by name. Hooks would not do: callers of `forward` skip them."""
    signature = inspect.signature(type(module).forward)
    names = list(signature.parameters)[1:]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return new(self, dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs))

    forward.__signature__ = signature  # `Trainer` and `generate` read it
    module.stock_forward, module.forward = module.forward, MethodType(forward, module)


def patch_dsa(model: nn.Module, indexer_loss_weight: float = 1.0) -> nn.Module:
    """Patch a `...ForCausalLM`, or a peft model around one, in place, and return it.

    In training mode the output has `indexer_loss`: the weight times the sum of the indexers'
    losses, each a mean over the tokens that are not padding. It is part of `loss`, if there is one.
    A backward from any other loss trains the indexers as if it had been added once. Add it yourself
    where the loss is scaled, as by a gradient scaler.

    Rows may be padded at either end, or packed with `position_ids` or `cu_seq_lens_q`. There is no
    cache.
    """
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if inner.config.model_type not in ("deepseek_v32", "glm_moe_dsa"):
        raise ValueError(
            f"model must be deepseek_v32 or glm_moe_dsa, got {inner.config.model_type}"
        )
    decoder = inner.base_model
    if isinstance(decoder.layers[0].self_attn, PatchedAttention):
        raise ValueError("model is already patched")
    patched = [PatchedAttention(layer.self_attn) for layer in decoder.layers]
    for layer, attention in zip(decoder.layers, patched, strict=True):
        layer.self_attn = attention
    decoder.indexer_loss_weight = indexer_loss_weight
    _replace_forward(decoder, _decoder_forward)
    if inner is not decoder:
        _replace_forward(inner, _model_forward)
    return model
