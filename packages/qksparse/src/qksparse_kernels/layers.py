"""The attention layers of the paper's language models. Their keys are their queries, normalised."""

from typing import Any

from torch import Tensor, nn

from ._shared import checks
from ._shared.layers import without_padding
from ._shared.offsets import prepare_cu_seqlens, real_tokens
from .cache import QKSparseCache
from .ops import (
    check_bucket_count,
    check_rate,
    hash_sparse_attn,
    lsh_buckets,
    qk_sparse_attn,
    random_keep,
    random_rotations,
    unit_keys,
)


class _SharedKeyAttention(nn.Module):
    def __init__(self, embed_dim: int, num_heads: int, bias: bool, layer_idx: int | None) -> None:
        super().__init__()
        checks.check_integer("num_heads", num_heads, least=1)
        if embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, {embed_dim}, got {num_heads}")
        self.embed_dim, self.num_heads, self.layer_idx = embed_dim, num_heads, layer_idx
        self.c_attn = nn.Linear(embed_dim, 2 * embed_dim, bias=bias)
        self.c_proj = nn.Linear(embed_dim, embed_dim, bias=bias)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Turn `[B,T,E]` into q, k and v, each `[B,T,H,D]`."""
        checks.check_shape("x", x, "B T E", E=self.embed_dim)
        fused = self.c_attn(x)  # cut by columns, it would give one rank q and another v
        checks.check_shape("c_attn's result", fused, "B T 2E", **{"2E": 2 * self.embed_dim})
        q, v = fused.unflatten(-1, (2, self.num_heads, -1)).unbind(2)
        return q, unit_keys(q), v

    def _caching(self, cache: QKSparseCache | None) -> dict[str, Any]:
        """The ops' keywords for a cache."""
        if cache is not None and self.layer_idx is None:
            raise ValueError("layer_idx must be given to a layer that uses a cache, got None")
        return {"cache": cache, "layer_idx": self.layer_idx or 0}


def _kept(x: Tensor, attention_mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """bool `[B,T]`, false for both kinds of padding, or None if neither is given."""
    checks.check_shape("x", x, "B T E")
    keep = real_tokens(prepare_cu_seqlens(cu_seqlens, x), x.shape[1], x.device)
    if attention_mask is None:
        return None if keep is None else keep[None]
    checks.check_mask("attention_mask", attention_mask, "B T", B=len(x), T=x.shape[1])
    return attention_mask != 0 if keep is None else (attention_mask != 0) & keep


class QKSparseAttention(_SharedKeyAttention):
    """Causal attention from `[B,T,E]` to the same, in which each head drops queries and keys.

    Args:
        embed_dim: E.
        num_heads: It must divide E.
        drop_rate: The probability of dropping each query and each key. Unlike dropout it applies
            in evaluation too, since a model is trained to this sparsity. It may be set later.
        bias: Whether `c_attn` and `c_proj` have one.
        layer_idx: The layer's own place in a `QKSparseCache`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        drop_rate: float = 0.5,
        *,
        bias: bool = False,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, bias, layer_idx)
        check_rate("drop_rate", drop_rate)
        self.drop_rate = drop_rate

    def forward(
        self,
        x: Tensor,
        q_keep: Tensor | None = None,
        k_keep: Tensor | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: QKSparseCache | None = None,
    ) -> Tensor:
        """A mask `[B,T,H]` that is given takes the place of the random one.

        `attention_mask` `[B,T]` is zero for padding. With a `cache`, both cover only x's tokens.
        """
        check_rate("drop_rate", self.drop_rate)
        keep = _kept(x, attention_mask, cu_seqlens)
        q, k, v = self.project(without_padding(x, keep))
        q_keep = random_keep(q, self.drop_rate) if q_keep is None else q_keep
        k_keep = random_keep(k, self.drop_rate) if k_keep is None else k_keep
        q_keep, k_keep = (without_padding(mask, keep, False) for mask in (q_keep, k_keep))
        out = qk_sparse_attn(q, k, v, q_keep, k_keep, cu_seqlens=cu_seqlens, **self._caching(cache))
        return without_padding(self.c_proj(out.flatten(2)), keep)


class HashAttention(_SharedKeyAttention):
    """Causal attention from `[B,T,E]` to the same, within buckets of similar queries.

    A token may not attend to itself, because its own key would always score best.

    Args:
        embed_dim, num_heads, bias, layer_idx: As for `QKSparseAttention`.
        n_buckets: An even number.
        fixed_rotations: Draw one hash, and keep it in the state dict as `rotations`. Otherwise
            each call draws its own, in evaluation too, as the paper's models do. A cache keeps
            its first.
    """

    rotations: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        n_buckets: int = 16,
        *,
        bias: bool = False,
        fixed_rotations: bool = False,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, bias, layer_idx)
        check_bucket_count(n_buckets)
        self.n_buckets = n_buckets
        sizes = num_heads, embed_dim // num_heads, n_buckets
        self.register_buffer("rotations", random_rotations(*sizes) if fixed_rotations else None)

    def reset_parameters(self) -> None:
        """Draw fixed rotations anew, as a layer made on the meta device needs."""
        if self.rotations is not None:
            heads, dim, _ = self.rotations.shape
            self.rotations.copy_(random_rotations(heads, dim, self.n_buckets))

    def forward(
        self,
        x: Tensor,
        *,
        rotations: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: QKSparseCache | None = None,
    ) -> Tensor:
        """`rotations` `[H,D,n_buckets/2]` take the place of the layer's own or of random ones.

        `attention_mask` `[B,T]` is zero for padding. With a `cache`, it covers only x's tokens.
        """
        rotations, caching = (
            self.rotations if rotations is None else rotations,
            self._caching(cache),
        )
        keep = _kept(x, attention_mask, cu_seqlens)
        q, k, v = self.project(without_padding(x, keep))
        if rotations is None and isinstance(cache, QKSparseCache):
            if (place := caching["layer_idx"]) not in cache.rotations:
                sizes = q.shape[2], q.shape[3], self.n_buckets
                cache.rotations[place] = random_rotations(*sizes, q.device)
            rotations = cache.rotations[place]
        bucket = without_padding(lsh_buckets(q, self.n_buckets, rotations=rotations), keep, -1)
        out = hash_sparse_attn(
            q, k, v, bucket, bucket, allow_self=False, cu_seqlens=cu_seqlens, **caching
        )
        return without_padding(self.c_proj(out.flatten(2)), keep)
