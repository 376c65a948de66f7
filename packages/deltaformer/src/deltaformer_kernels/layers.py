"""The attention layer, with the arguments and weights of flash-linear-attention's."""

from typing import Any

import torch
from torch import Tensor, nn

from . import fla_cache, keywords
from ._shared import checks
from ._shared.layers import RMSNorm, is_plain_linear, rope_tables, rotate, without_padding
from ._shared.offsets import prepare_token_indices
from .cache import DeltaFormerCache
from .ops import check_packing, deltaformer_attn, deltaformer_decode


def _rounded_once(x: Tensor, *projections: nn.Module) -> Tensor:
    """Under autocast, each projection would round x itself, and keep a copy for its backward."""
    if x.dtype != torch.float32 or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    plain = all(is_plain_linear(module, with_bias=True) for module in projections)
    return x.to(torch.get_autocast_dtype(x.device.type)) if plain else x


class DeltaFormerAttention(nn.Module):
    """Projections, RoPE and `deltaformer_attn`. It loads flash-linear-attention's state dict.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: Query heads, each of size `hidden_size // num_heads`.
        num_kv_heads: Defaults to `num_heads`.
        qkv_bias: Whether q, k and v have a bias. β always has one.
        qk_norm: Whether each head of q and k goes through RMSNorm.
        rope_theta: The base of the rotary frequencies.
        max_position_embeddings: Kept as an attribute. It limits nothing.
        layer_idx: The layer's place in a cache. Without one, the layer's identity serves.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        num_heads: int = 32,
        num_kv_heads: int | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        checks.check_head_groups(num_heads, num_kv_heads)
        if hidden_size < 1 or hidden_size % (2 * num_heads):
            raise ValueError(
                "hidden_size must be num_heads times an even head size, "
                f"got {hidden_size} and {num_heads}"
            )
        self.hidden_size = hidden_size
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_dim = hidden_size // num_heads
        self.qk_norm = qk_norm
        self.rope_theta = rope_theta
        self.max_position_embeddings = max_position_embeddings
        self.layer_idx = layer_idx

        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=qkv_bias)
        self.k_proj = nn.Linear(hidden_size, num_kv_heads * self.head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(hidden_size, num_kv_heads * self.head_dim, bias=qkv_bias)
        self.b_proj = nn.Linear(hidden_size, num_heads)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        if qk_norm:
            self.q_norm = RMSNorm(self.head_dim, eps=1e-5)
            self.k_norm = RMSNorm(self.head_dim, eps=1e-5)

    def project(
        self, x: Tensor, positions: Tensor, rope: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return q, k, v and β for `x` `[B,T,hidden_size]` at `positions` `[B or 1,T]`.

        `rope` is a cos and a sin `[B or 1,T,1,D/2]` to use in the place of those positions' own.
        """
        x = _rounded_once(x, self.q_proj, self.k_proj, self.v_proj, self.b_proj)
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = rope or rope_tables(
            positions[:, :, None], self.head_dim, self.rope_theta, q.dtype
        )
        q, k = (rotate(y, cos, sin, interleaved=False) for y in (q, k))
        return q, k, v, self.b_proj(x)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """Attend, and return `(output, None, cache)`.

        Args:
            hidden_states: `[B,T,hidden_size]`.
            attention_mask: `[B,T]`; a nonzero value keeps. Padding gives zeros and takes up no
                RoPE position. With a cache it may also cover earlier tokens, as in transformers:
                its last T columns are used.
            past_key_values: A `DeltaFormerCache`, or flash-linear-attention's `Cache`, to continue
                and update in place. One serves all layers.
            output_attentions: Ignored: no attention matrix is ever formed.
            use_cache: Start a cache if none is given.
            **kwargs: `cu_seqlens`, or transformers' `cu_seq_lens_q`, packs sequences as in
                `deltaformer_attn`. `cache` is another name for `past_key_values`. `position_ids`
                must rise as the layer's own do, and `position_embeddings` replace its RoPE tables.
                A keyword that asks for another result, such as `sliding_window`, raises, and one
                that is not known warns.
        """
        x, mask = hidden_states, attention_mask
        checks.check_shape("hidden_states", x, "B T hidden_size", hidden_size=self.hidden_size)
        batch, tokens, _ = x.shape
        keywords.check_others(kwargs, self.head_dim**-0.5)
        rope = keywords.rope_of(kwargs, tokens, self.head_dim)
        cache = keywords.cache_of({**kwargs, "past_key_values": past_key_values})
        if cache is None and use_cache:
            cache = DeltaFormerCache()
        offsets = check_packing(x, mask, keywords.offsets_of(kwargs, x, mask, cache is not None))
        if offsets is not None and cache is not None:
            raise ValueError("cu_seqlens cannot be used with a cache: pad and give attention_mask")

        positions, keep = torch.arange(tokens, device=x.device)[None], None
        if offsets is not None:
            keep = positions < offsets[-1:]
            positions = prepare_token_indices(offsets, tokens)[None, :, 1]
        elif mask is not None:
            checks.check_shape("attention_mask", mask, "B T", B=batch)
            if cache is not None and mask.shape[1] > tokens:
                mask = mask[:, mask.shape[1] - tokens :]
            checks.check_shape("attention_mask", mask, "B T", T=tokens)
            checks.check_same_device(hidden_states=x, attention_mask=mask)
            keep = mask != 0
            positions = keep.cumsum(1) - 1
        if kwargs.get("position_ids") is not None:
            keywords.check_positions(kwargs["position_ids"], positions, keep)
        x = without_padding(x, keep)

        if cache is None:
            out = deltaformer_attn(*self.project(x, positions, rope), mask, offsets)
        else:
            index = id(self) if self.layer_idx is None else self.layer_idx
            is_own = isinstance(cache, DeltaFormerCache)
            own = cache if is_own else fla_cache.load(cache, self.layer_idx)
            if index in own.layers:
                lengths = own.layers[index].lengths
                checks.check_shape("hidden_states, to suit the cache,", x, "B T E", B=len(lengths))
                positions = positions + lengths[:, None]
            inputs = self.project(x, positions, rope)
            out = deltaformer_decode(*inputs, mask, cache=own, layer_idx=index)
            if not is_own:
                fla_cache.store(cache, own, index, tokens)
        return without_padding(self.o_proj(out.flatten(2)), keep), None, cache
