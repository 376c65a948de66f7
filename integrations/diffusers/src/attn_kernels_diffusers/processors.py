"""The attention processors. They call the attention module's own layers, so adapters apply.

The model's rotary tables reach them with a `Layout` as a third element. Being an argument, it is
still the right one when activation checkpointing runs a block again after another call.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._shared.rope import RopeLayout, rotate
from .attention import sparse_attention


@dataclass
class Layout:
    """How one call of the model lays out its tokens."""

    order: Tensor  # the grid's tokens, tile by tile, and then the text's
    text: int = 0  # how many of those there are
    dense: bool | Tensor = False  # whether this step attends to everything


Rotary = tuple[Tensor, Tensor, Layout]


@dataclass(eq=False)
class SparseProcessor:
    """Stands in for a stock processor, which still serves the dense layers and steps."""

    stock: Any = None  # diffusers makes processors without arguments when it loads an IP-Adapter
    keep: float | None = None  # None for a dense layer
    block_size: int = 64
    summarize: bool = True
    fp8: bool = False

    @property
    def _attention_backend(self) -> Any:
        """Let `set_attention_backend` reach the stock processor."""
        return self.stock._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.stock._attention_backend = backend

    def _is_dense(self, rotary: Rotary) -> bool:
        return self.keep is None or rotary[2].dense is True

    def _attend(self, qkv: list[Tensor], rotary: Rotary, attention_mask: Tensor | None) -> Tensor:
        if attention_mask is not None:
            raise ValueError("a patched model takes no attention_mask: leave it out, or unpatch")
        (q, k, v), (cos, sin, layout) = qkv, rotary
        tables = [x.to(q.device).reshape(1, -1, q.shape[3]) for x in (cos, sin)]
        pairs = RopeLayout(
            0, q.shape[3], reads_neighbours=True, writes_neighbours=True, in_fp32=True
        )
        q, k = rotate(tables, pairs, q, k)
        out, _ = sparse_attention(
            q,
            k,
            v,
            layout.order,
            self.keep or 1,
            block_size=self.block_size,
            text=layout.text,
            summarize=self.summarize,
            fp8=self.fp8,
            dense=layout.dense if isinstance(layout.dense, Tensor) else None,
        )
        return out.flatten(2).to(q.dtype)


def _project(attn: Any, x: Tensor, fused: str, *apart: str) -> list[Tensor]:
    if attn.fused_projections:
        return list(getattr(attn, fused)(x).chunk(3, -1))
    return [getattr(attn, name)(x) for name in apart]


class SparseWanProcessor(SparseProcessor):
    """Self-attention among a video's tokens. Wan normalises q and k across all heads."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: None,
        attention_mask: Tensor | None,
        rotary_emb: Rotary,
    ) -> Tensor:
        if self._is_dense(rotary_emb):
            return self.stock(attn, hidden_states, None, attention_mask, rotary_emb[:2])
        q, k, v = _project(attn, hidden_states, "to_qkv", "to_q", "to_k", "to_v")
        qkv = [x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v)]
        projection, dropout = attn.to_out
        return dropout(projection(self._attend(qkv, rotary_emb, attention_mask)))


class SparseFluxProcessor(SparseProcessor):
    """Joint attention among text and image tokens, which come apart in the double-stream blocks."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        image_rotary_emb: Rotary,
    ) -> Tensor | tuple[Tensor, Tensor]:
        text, rotary = encoder_hidden_states, image_rotary_emb
        if self._is_dense(rotary):
            return self.stock(attn, hidden_states, text, attention_mask, rotary[:2])

        def by_head(x: Tensor, norm_q: Any, norm_k: Any, *names: str) -> list[Tensor]:
            q, k, v = (y.unflatten(2, (-1, attn.head_dim)) for y in _project(attn, x, *names))
            return [norm_q(q), norm_k(k), v]

        qkv = by_head(hidden_states, attn.norm_q, attn.norm_k, "to_qkv", "to_q", "to_k", "to_v")
        if text is None:
            return self._attend(qkv, rotary, attention_mask)
        names = "to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj"
        of_text = by_head(text, attn.norm_added_q, attn.norm_added_k, *names)
        qkv = [torch.cat(both, 1) for both in zip(of_text, qkv, strict=True)]
        out, (projection, dropout) = self._attend(qkv, rotary, attention_mask), attn.to_out
        text, image = (x.contiguous() for x in out.tensor_split([text.shape[1]], 1))
        return dropout(projection(image)), attn.to_add_out(text)
