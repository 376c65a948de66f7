"""The public functions: they check their arguments, then call the operators of `library`."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import library, maths
from ._shared import checks
from ._shared.offsets import prepare_cu_seqlens
from ._shared.runtime.sharding import over_heads
from ._shared.scoring import pack_parameters
from ._shared.tangents import refuse_tangents
from .cache import DeltaFormerCache
from .masks import Compaction


class _Prepared(NamedTuple):
    """Checked inputs, with each row's kept tokens first."""

    tensors: list[Tensor]  # q, k, v and β
    order: Compaction | None
    lengths: Tensor | None
    scale: float
    training: bool
    parameters: list[float]

    def restore(self, out: Tensor) -> Tensor:
        """Put a result in the caller's order."""
        return out if self.order is None else self.order.undo(out)


def _prepare(
    query_name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None,
    attention_mask: Tensor | None,
    scale: float | None,
    parameters: dict[str, float | None],
) -> _Prepared:
    q, k, v = checks.prepare_qkv(q, k, v, query_name)
    batch, tokens, heads, dim = q.shape
    if beta is None:
        beta = q.new_ones(batch, tokens, heads)
    checks.check_shape("beta", beta, "B T H", B=batch, T=tokens, H=heads)
    checks.check_dtype("beta", beta, checks.FLOAT_DTYPES)
    if attention_mask is not None:
        checks.check_mask("attention_mask", attention_mask, "B T", B=batch, T=tokens)
    checks.check_same_device(k=k, beta=beta, attention_mask=attention_mask)
    refuse_tangents(beta=beta)
    q, scale = checks.with_positive_scale(q, checks.resolve_scale("scale", scale, dim))
    tensors = [q, k, v, beta]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    options = scale, training, pack_parameters(maths, parameters)
    if attention_mask is None:
        return _Prepared(tensors, None, None, *options)
    order = Compaction(attention_mask)
    return _Prepared([order.apply(x) for x in tensors], order, order.lengths, *options)


def check_packing(
    x: Tensor, attention_mask: Tensor | None, cu_seqlens: Tensor | None
) -> Tensor | None:
    """Check `cu_seqlens` against `x` `[B,T,...]`, and return it as int32 on x's device."""
    if cu_seqlens is not None and attention_mask is not None:
        raise ValueError("give attention_mask or cu_seqlens, not both")
    return prepare_cu_seqlens(cu_seqlens, x)


@over_heads(2, q=2, k=2, v=2, beta=2)
def deltaformer_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    attention_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    C: int = 512,
    *,
    scale: float | None = None,
    **parameters: float | None,
) -> Tensor:
    """DeltaFormer attention, with gradients for q, k, v and β.

    Per head, with P the row softmax of scale·QKᵀ over strictly earlier tokens:

        u_t = v_t - β_t·(P·u)_t        out = causal attention(q, k, u)

    Args:
        q: `[B,T,H,D]`. On CUDA, bf16 or fp16 (or fp32 under autocast), with D a multiple of 8
            up to 256.
        k: `[B,T,Hkv,D]`. Query head h uses KV head `h // (H // Hkv)`.
        v: `[B,T,Hkv,D]`.
        beta: `[B,T,H]` in any float dtype, used raw. Defaults to 1.
        attention_mask: `[B,T]`; a nonzero value keeps its token (it is not additive). Padding,
            wherever it stands, takes no part and gets zeros and zero gradients.
        cu_seqlens: `[N+1]` offsets of sequences packed in one row (B=1), on q's device or the
            CPU. Tokens past the last offset are padding.
        C: Ignored. It is flash-linear-attention's chunk size.
        scale: Defaults to D^-½.
        **parameters: The fields that a fork has added to `maths.Parameters`.

    Returns:
        `[B,T,H,D]`.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype or device, or for both a mask and offsets.
            Offsets that fall or overshoot raise on the CPU and trip an assertion on CUDA.
    """
    x = _prepare("q", q, k, v, beta, attention_mask, scale, parameters)
    offsets = check_packing(q, attention_mask, cu_seqlens)
    out, *_ = library.forward(
        *x.tensors,
        offsets,
        x.lengths,
        x.scale,
        gated=True,
        keep_a=x.training,
        parameters=x.parameters,
    )
    return x.restore(out)


@over_heads(2, w=2, k=2, v=2, beta=2)
def deltaformer_values(
    w: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    attention_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    scale: float | None = None,
    **parameters: float | None,
) -> Tensor:
    """The corrected values u `[B,T,H,D]` themselves, with gradients for w, k, v and β.

        u_t = v_t - β_t·(P·u)_t        P = strictly causal softmax(scale·WKᵀ)

    Read them with any query and any attention. `w = k` is the key-key variant. `w` has the shape
    of q; the other arguments, padding and errors are those of `deltaformer_attn`.
    """
    x = _prepare("w", w, k, v, beta, attention_mask, scale, parameters)
    offsets = check_packing(w, attention_mask, cu_seqlens)
    out, *_ = library.forward(
        *x.tensors,
        offsets,
        x.lengths,
        x.scale,
        gated=False,
        keep_a=x.training,
        parameters=x.parameters,
    )
    return x.restore(out)


@over_heads(2, q=2, k=2, v=2, beta=2)
def deltaformer_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    cache: DeltaFormerCache,
    layer_idx: int = 0,
    scale: float | None = None,
    **parameters: float | None,
) -> Tensor:
    """Append tokens to a cache, and return what `deltaformer_attn` would give for them.

    A layer's first call is the prefill, which runs the full forward and is differentiable.
    Later calls make one split-KV pass over the cache for every 64 new tokens (32 when D > 128),
    and a backward through them raises.

    Args:
        q, k, v, beta, scale, **parameters: As for `deltaformer_attn`, for the T new tokens only.
        attention_mask: `[B,T]`, for the new tokens only. A row appends just those it keeps, so
            sequences may differ in length and advance at their own pace.
        cache: Updated in place.
        layer_idx: Which of the cache's layers to use.

    Returns:
        `[B,T,H,D]`, zero in padding.

    Raises:
        TypeError, ValueError: As `deltaformer_attn` does, and for inputs that do not suit the
            cache. Overrunning a fixed capacity raises on the CPU and trips an assertion on CUDA.
    """
    if not isinstance(cache, DeltaFormerCache):
        raise TypeError(f"cache must be a DeltaFormerCache, got {type(cache).__name__}")
    x = _prepare("q", q, k, v, beta, attention_mask, scale, parameters)
    q, k, *_ = x.tensors
    if layer_idx not in cache.layers:
        if cache.capacity is not None and q.shape[1] > cache.capacity:
            raise ValueError(
                f"the prompt must fit the cache's capacity, {cache.capacity}, got T={q.shape[1]}"
            )
        out, u, *_ = library.forward(
            *x.tensors,
            None,
            x.lengths,
            x.scale,
            gated=True,
            keep_a=x.training,
            parameters=x.parameters,
        )
        cache.start(layer_idx, k, u, x.lengths)
    else:
        layer = cache.reserve(layer_idx, q, k)
        out = library.decode(
            *x.tensors, x.lengths, layer.k, layer.u, layer.lengths, x.scale, x.parameters
        )
    return x.restore(out)
