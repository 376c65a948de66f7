"""Multi-head latent attention in either of its forms, with the weights of transformers' models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import einsum
from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import RMSNorm, rotate, split_rope
from ._shared.offsets import prepare_key_ranges
from ._shared.runtime.sharding import is_dtensor, local_heads, summed, with_summed_gradient
from .absorbing import affine_map
from .forms import faster_form, slab_size
from .ops import attention_target, dense_attention_target, every_key, sparse_mla
from .per_head.ops import topk_attn, topk_attn_target
from .reference import normalized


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
    rope_interleave: bool = True
    latent_norm_eps: float = 1e-6


_Attended = tuple[Tensor, Tensor, Callable[..., Tensor]]  # [T,H,v_head_dim], lse and the target


class _Parts(NamedTuple):
    """What both forms start from."""

    q_plain: Tensor  # [T,H,qk_nope_head_dim]
    q_rotary: Tensor  # [T,H,qk_rope_head_dim]
    latent: Tensor  # [T,kv_lora_rank]
    k_rotary: Tensor  # [T,qk_rope_head_dim]


def _absorb(q_plain: Tensor, q_rotary: Tensor, to_keys: Tensor) -> Tensor:
    return torch.cat([einsum(q_plain, to_keys, "t h d, h d c -> t h c"), q_rotary], -1)


def _expand(out: Tensor, to_values: Tensor, bias: Tensor | None) -> Tensor:
    values = einsum(out, to_values, "t h c, h d c -> t h d")
    return values if bias is None else values + bias


def _softmax_scale(config: Any) -> float:
    """That of the unabsorbed heads, sharpened as YaRN does for a stretched context."""
    scale = float((config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5)
    # A released config.json has the older names, `rope_scaling` and `type`.
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get(
        "mscale_all_dim"
    ):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return scale


class SparseMLA(nn.Module):
    """The attention of `deepseek_v32` and `glm_moe_dsa`, on packed tokens.

    Its weights have their names, without the `indexer.*` ones. Calling it runs the faster of MLA's
    two forms. `project` and `attend` are the halves of the absorbed one.

    Args:
        config: A transformers config, an `MLAConfig`, or anything else with its fields.
        latent_norm_eps: The epsilon of the two latent norms. Defaults to the config's field of
            that name, or else to 1e-6, which transformers uses whatever `rms_norm_eps` says.

    Attributes:
        sm_scale: The softmax scale, which `attention_target` needs too.
        head_mesh: Under tensor parallelism, the one-dimensional device mesh that shares out the
            heads. Set it only if `kv_b_proj` does not hold DTensors.
        sums_rotary_gradient: Whether the layer then sums the rotary key's gradient over the ranks.
            Turn it off if `kv_a_proj_with_mqa` does that itself, as in transformers.
    """

    def __init__(self, config: Any, *, latent_norm_eps: float | None = None) -> None:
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
        self.v_head_dim: int = config.v_head_dim
        self.rope_interleave: bool = getattr(config, "rope_interleave", True)
        self.sm_scale = _softmax_scale(config)
        self.head_mesh: Any = None
        self.sums_rotary_gradient = True
        if latent_norm_eps is None:
            latent_norm_eps = getattr(config, "latent_norm_eps", 1e-6)

        hidden, heads, bias = self.hidden_size, self.num_heads, config.attention_bias
        latent, plain, rotary = self.kv_lora_rank, self.qk_nope_head_dim, self.qk_rope_head_dim
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=bias)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, eps=latent_norm_eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * (plain + rotary), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(hidden, latent + rotary, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent, eps=latent_norm_eps)
        self.kv_b_proj = nn.Linear(latent, heads * (plain + config.v_head_dim), bias=False)
        self.o_proj = nn.Linear(heads * config.v_head_dim, hidden, bias=bias)

    def _up_projections(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The maps to each head's key and value, `[H,size,kv_lora_rank]`, and the value's bias.

        The key's bias adds the same to all of a query's scores, so the softmax does not see it.
        """
        weight, bias = affine_map("kv_b_proj", self.kv_b_proj, latents)
        plain = self.qk_nope_head_dim
        by_head = -1, plain + self.v_head_dim
        weight = weight.unflatten(0, by_head)
        value_bias = None if bias is None else bias.unflatten(0, by_head)[:, plain:]
        return weight[:, :plain], weight[:, plain:], value_bias

    def _mesh_for(self, q: Tensor) -> Any:
        """The ranks among which the heads are shared out, or None if q `[T,H,...]` has them all."""
        if q.shape[1] == self.num_heads:
            return None
        weights: list[Any] = [x for x in self.kv_b_proj.parameters() if is_dtensor(x)]
        meshes = [x.device_mesh for x in weights] if self.head_mesh is None else [self.head_mesh]
        for mesh in meshes:
            if mesh.ndim == 1 and mesh.size() * q.shape[1] == self.num_heads:
                return mesh
        raise ValueError(
            f"q_b_proj gave {q.shape[1]} of {self.num_heads} heads: set head_mesh to the "
            "one-dimensional device mesh whose ranks each have as many"
        )

    def query_latent(self, hidden_states: Tensor) -> Tensor:
        """The normalised query latent `[T,q_lora_rank]`, which an indexer reads."""
        checks.check_shape(
            "hidden_states", hidden_states, "T hidden_size", hidden_size=self.hidden_size
        )
        return self.q_a_layernorm(self.q_a_proj(hidden_states))

    def _parts(self, x: Tensor, rope: tuple[Tensor, Tensor], q_latent: Tensor) -> _Parts:
        sizes = [self.qk_nope_head_dim, rotary := self.qk_rope_head_dim]
        cos, sin = split_rope(rope, x.shape[0], rotary)
        heads = local_heads(self.q_b_proj(q_latent)).unflatten(1, (-1, sum(sizes)))
        q_plain, q_rotary = heads.split(sizes, dim=-1)
        q_rotary = rotate(q_rotary, cos[:, None], sin[:, None], interleaved=self.rope_interleave)

        latent, k_rotary = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, rotary], dim=-1)
        latent = self.kv_a_layernorm(latent)
        k_rotary = rotate(k_rotary, cos, sin, interleaved=self.rope_interleave)
        if (mesh := self._mesh_for(heads)) is not None:
            latent = with_summed_gradient(latent, mesh)
            if self.sums_rotary_gradient:
                k_rotary = with_summed_gradient(k_rotary, mesh)
        return _Parts(q_plain, q_rotary, latent, k_rotary)

    def _absorbed(self, x: _Parts) -> tuple[Tensor, Tensor]:
        """q `[T,H,D]` and kv `[T,D]`, for `sparse_mla`."""
        q = _absorb(x.q_plain, x.q_rotary, self._up_projections(x.latent)[0])
        return q, torch.cat([x.latent, x.k_rotary], -1)

    def _in_per_head_form(self, x: _Parts, indices: Tensor | None, ranges: Tensor) -> _Attended:
        to_keys, to_values, bias = self._up_projections(x.latent)
        k, v = (
            (x.latent @ w.flatten(0, 1).T).unflatten(1, w.shape[:2]) for w in (to_keys, to_values)
        )
        k = torch.cat([k, x.k_rotary[:, None].expand_as(x.q_rotary).to(k.dtype)], -1)
        q, v = torch.cat([x.q_plain, x.q_rotary], -1), v if bias is None else v + bias
        values, lse = topk_attn(q, k, v, indices, sm_scale=self.sm_scale, key_ranges=ranges)
        return values, lse, partial(topk_attn_target, q, k, indices, lse, key_ranges=ranges)

    def _in_absorbed_form(self, x: _Parts, indices: Tensor | None, ranges: Tensor) -> _Attended:
        to_keys, to_values, bias = self._up_projections(x.latent)
        kv = torch.cat([x.latent, x.k_rotary], -1)

        def slab(q_plain: Tensor, q_rotary: Tensor, chosen: Any, seen: Tensor) -> _Attended:
            q = _absorb(q_plain, q_rotary, to_keys)
            if chosen is None:
                chosen, target = every_key(q, kv), partial(dense_attention_target, q, kv)
            else:
                target = partial(attention_target, q, kv, chosen)
            out, lse = sparse_mla(
                q, kv, chosen, dim_v=self.kv_lora_rank, sm_scale=self.sm_scale, key_ranges=seen
            )
            return _expand(out, to_values, bias), lse, partial(target, lse=lse, key_ranges=seen)

        size = slab_size(x.q_plain.shape[1])
        if indices is None or kv.shape[0] <= size:
            return slab(x.q_plain, x.q_rotary, indices, ranges)
        pieces = (y.split(size) for y in (x.q_plain, x.q_rotary, indices, ranges))
        values, lse, targets = zip(*map(slab, *pieces), strict=True)
        return (
            torch.cat(values),
            torch.cat(lse),
            lambda **how: torch.cat([f(**how) for f in targets]),
        )

    def project(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Make the inputs of the absorbed attention and of the indexer, from those of `forward`.

        Returns:
            q `[T,H,D]` and kv `[T,D]`, with D = kv_lora_rank + qk_rope_head_dim, and the
            `query_latent`.
        """
        q_latent = self.query_latent(hidden_states)
        return *self._absorbed(self._parts(hidden_states, position_embeddings, q_latent)), q_latent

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

    def target(
        self,
        q: Tensor,
        kv: Tensor,
        indices: Tensor,
        lse: Tensor,
        offsets: Tensor | None = None,
        *,
        key_ranges: Tensor | None = None,
    ) -> Tensor:
        """`attention_target` at this layer's scale, over the heads of all ranks."""
        inputs = q, kv, indices, lse, offsets
        return self._over_all_heads(partial(attention_target, *inputs, key_ranges=key_ranges), q)

    def _over_all_heads(self, target: Callable[..., Tensor], q: Tensor, **options: Any) -> Tensor:
        mesh = self._mesh_for(q)
        mass = target(sm_scale=self.sm_scale, normalize=mesh is None, **options)
        return mass if mesh is None else normalized(summed(mass, mesh))

    def merge_heads(self, out: Tensor) -> Tensor:
        """Turn the attention's result `[T,H,kv_lora_rank]` into the output `[T,hidden_size]`."""
        return self.o_proj(_expand(out, *self._up_projections(out[:, 0])[1:]).flatten(1))

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        indices: Tensor | None = None,
        offsets: Tensor | None = None,
        *,
        key_ranges: Tensor | None = None,
        q_latent: Tensor | None = None,
        return_target: bool = False,
        form: str | None = None,
        max_seqlen: int | None = None,
    ) -> tuple[Any, ...]:
        """Go from hidden states and indices to the output, in the faster form.

        Args:
            hidden_states: `[T,hidden_size]`.
            position_embeddings: `(cos, sin)`, each `[T,qk_rope_head_dim]` with its angles twice
                over, as the model's rotary embedding gives them.
            indices, offsets, key_ranges: As for `sparse_mla`. Without indices it is dense.
            q_latent: The `query_latent`, if it was already computed for the indexer.
            return_target: Also give what the indexer learns from, over the heads of all ranks.
            form: "absorbed" or "per_head", to force one.
            max_seqlen: The longest of the packed sequences, by default T. It only guides the
                choice of form, so a wrong one costs time and nothing else.

        Returns:
            The output `[T,hidden_size]`, lse `[T,H]`, and on request the target. That is `[T,K]`,
            or without indices a function from a slice of n queries to their `[n,T]`, which
            `dense_indexer_kl_loss` takes.
        """
        x = hidden_states
        checks.check_shape("hidden_states", x, "T hidden_size", hidden_size=self.hidden_size)
        if form not in (None, "absorbed", "per_head"):
            raise ValueError(f"form must be 'absorbed', 'per_head' or None, got {form!r}")
        longest = x.shape[0]
        if max_seqlen is not None:
            longest = min(longest, checks.check_integer("max_seqlen", max_seqlen, least=0))
        if indices is not None:
            checks.check_shape("indices", indices, "T K", T=x.shape[0])
        if q_latent is None:
            q_latent = self.query_latent(x)
        checks.check_shape("q_latent", q_latent, "T rank", T=x.shape[0])
        parts = self._parts(x, position_embeddings, q_latent)
        if form is None:
            dim = self.qk_nope_head_dim + self.qk_rope_head_dim
            sizes = dim, self.v_head_dim, self.kv_lora_rank + self.qk_rope_head_dim
            topk = None if indices is None else indices.shape[1]
            form = faster_form(longest, topk, parts.q_plain.shape[1], *sizes)

        ranges = prepare_key_ranges(x.shape[0], x.shape[0], x.device, offsets, key_ranges)
        in_form = self._in_per_head_form if form == "per_head" else self._in_absorbed_form
        values, lse, target = in_form(parts, indices, ranges)
        out = self.o_proj(values.flatten(1))
        if not return_target:
            return out, lse
        finished = partial(self._over_all_heads, target, lse)
        return out, lse, (lambda part: finished(queries=part)) if indices is None else finished()
