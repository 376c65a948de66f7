"""Multi-head latent attention in the absorbed form, with the weights of transformers' models."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum
from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import RMSNorm, rotate, split_rope
from .ops import every_key, sparse_mla


@dataclass
class MLAConfig:
    """The fields of a transformers config that `SparseMLA` reads, at DeepSeek-V3.2's sizes."""

    hidden_size: int = 7168
    num_attention_heads: int = 128
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    attention_bias: bool = False
    attention_dropout: float = 0.0
    rope_parameters: dict[str, Any] | None = None


def _softmax_scale(config: Any) -> float:
    """That of the unabsorbed heads, sharpened as YaRN does for a stretched context."""
    scale = float((config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5)
    rope = config.rope_parameters or {}
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return scale


class SparseMLA(nn.Module):
    """The attention of `deepseek_v32` and `glm_moe_dsa`, on packed tokens.

    Its weights have their names, without the `indexer.*` ones. An indexer runs between the two
    halves, `project` and `attend`.

    Args:
        config: A transformers config, an `MLAConfig`, or anything else with its fields.

    Attributes:
        sm_scale: The softmax scale, which `attention_target` needs too.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        if config.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {config.attention_dropout}")
        if not config.q_lora_rank:
            raise ValueError(f"q_lora_rank must be a positive int, got {config.q_lora_rank}")
        self.hidden_size: int = config.hidden_size
        self.num_heads: int = config.num_attention_heads
        self.kv_lora_rank: int = config.kv_lora_rank
        self.qk_nope_head_dim: int = config.qk_nope_head_dim
        self.qk_rope_head_dim: int = config.qk_rope_head_dim
        self.sm_scale = _softmax_scale(config)

        hidden, heads, bias = self.hidden_size, self.num_heads, config.attention_bias
        latent, plain, rotary = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=bias)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, eps=1e-6)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (plain + rotary), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, latent + rotary, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent, eps=1e-6)
        self.kv_b_proj = nn.Linear(latent, heads * (plain + config.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * config.v_head_dim, hidden, bias=bias)

    def _up_projections(self) -> tuple[Tensor, ...]:
        """The maps from the latent to each head's key and value, `[H,size,kv_lora_rank]`."""
        weight = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))
        return weight.tensor_split([self.qk_nope_head_dim], dim=1)

    def project(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Make the inputs of the attention and of the indexer.

        Args:
            hidden_states: `[T,hidden_size]`.
            position_embeddings: `(cos, sin)`, each `[T,qk_rope_head_dim]` with its angles twice
                over, as the model's rotary embedding gives them.

        Returns:
            q `[T,H,D]` and kv `[T,D]`, with D = kv_lora_rank + qk_rope_head_dim, and the
            normalised query latent `[T,q_lora_rank]`.
        """
        x, rotary = hidden_states, self.qk_rope_head_dim
        checks.check_shape("hidden_states", x, "T hidden_size", hidden_size=self.hidden_size)
        cos, sin = split_rope(position_embeddings, x.shape[0], rotary)

        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        heads = self.q_b_proj(q_latent).unflatten(1, (self.num_heads, -1))
        q_plain, q_rotary = heads.split([self.qk_nope_head_dim, rotary], dim=-1)
        absorbed = einsum(q_plain, self._up_projections()[0], "t h d, h d c -> t h c")
        q_rotary = rotate(q_rotary, cos[:, None], sin[:, None], interleaved=True)
        q = torch.cat([absorbed, q_rotary], dim=-1)

        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, rotary], dim=-1)
        k_rotary = rotate(k_rotary, cos, sin, interleaved=True)
        kv = torch.cat([self.kv_a_layernorm(latent), k_rotary], dim=-1)
        return q, kv, q_latent

    def attend(
        self,
        q: Tensor,
        kv: Tensor,
        indices: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        key_ranges: Tensor | None = None,
        target_probe: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output `[T,hidden_size]` and lse `[T,H]`. Without `indices` it is dense.

        The arguments are those of `sparse_mla`.
        """
        out, lse = sparse_mla(
            q,
            kv,
            every_key(q, kv) if indices is None else indices,
            offsets,
            dim_v=self.kv_lora_rank,
            sm_scale=self.sm_scale,
            key_ranges=key_ranges,
            target_probe=target_probe,
        )
        return self.merge_heads(out), lse

    def merge_heads(self, out: Tensor) -> Tensor:
        """Turn the attention's result `[T,H,kv_lora_rank]` into the output `[T,hidden_size]`."""
        values = einsum(out, self._up_projections()[1], "t h c, h d c -> t h d")
        return self.o_proj(values.flatten(1))

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        indices: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`project`, then `attend`, for indices that are already known."""
        q, kv, _ = self.project(hidden_states, position_embeddings)
        return self.attend(q, kv, indices, offsets)
