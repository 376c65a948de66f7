"""The calls of the code that this package replaces, with their conventions."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._shared import checks
from .absorbed import library
from .absorbed.ops import attention_target, prepare_forward
from .decode.ops import sparse_mla_decode


def sparse_mla_topk_reducesum_interface(
    q: Tensor, kv: Tensor, topk_indices: Tensor, lse: Tensor, offsets: Tensor, dim_v: int
) -> Tensor:
    """The normalised target as `[T,1,K]`, as in TileLang's DSA fine-tuning example.

    `kv` is `[T,1,D]` and `topk_indices` is `[T,1,K]`. The scale is D^-½, `lse` is in natural log,
    and `dim_v` changes nothing, since no value is read.
    """
    checks.check_shape("kv", kv, "T 1 D")
    checks.check_shape("topk_indices", topk_indices, "T 1 K")
    return attention_target(q, kv[:, 0], topk_indices[:, 0], lse, offsets)[:, None]


def _cut_at(topk_length: Tensor | None, indices: Tensor) -> Tensor:
    """Ignore each `[T,n,K]` row's slots from its length on."""
    if topk_length is None:
        return indices
    checks.check_shape("topk_length", topk_length, "T", T=indices.shape[0])
    checks.check_dtype("topk_length", topk_length, checks.INDEX_DTYPES)
    checks.check_same_device(indices=indices, topk_length=topk_length)
    slots = torch.arange(indices.shape[2], device=indices.device)
    return torch.where(slots < topk_length[:, None, None], indices, -1)


def _into(out: Tensor | None, values: Tensor) -> Tensor:
    """Copy a result to the caller's buffer, if there is one."""
    if out is None:
        return values
    checks.check_shape("out", out, " ".join(map(str, values.shape)))
    checks.check_dtype("out", out, (values.dtype,))
    checks.check_same_device(q=values, out=out)
    return out.copy_(values)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """FlashMLA's sparse prefill: global indices, and no causal rule.

    Args:
        q: `[T,H,D]`.
        kv: `[S,1,D]`.
        indices: `[T,1,K]`. One that is negative or at least S is ignored.
        sm_scale: The softmax scale.
        d_v: The value's width.
        attn_sink: `[H]`. It scales `out` only.
        topk_length: `[T]`. Slots from this one on are ignored.
        out: `[T,H,d_v]`, to receive the output.

    Returns:
        `out`, `max_logits` and `lse`. The last two are scaled, in natural log, without the sink
        and without gradient. For an empty row they are -inf and +inf.
    """
    checks.check_shape("q", q, "T H D")
    checks.check_shape("kv", kv, "S 1 D")
    checks.check_shape("indices", indices, "T 1 K", T=q.shape[0])
    indices = _cut_at(topk_length, indices)[:, 0]
    everything = (torch.arange(2, device=q.device) * kv.shape[0]).expand(q.shape[0], 2)
    values, _, lse, max_logits = library.forward(
        *prepare_forward(q, kv[:, 0], indices, None, everything, attn_sink, d_v, sm_scale)
    )
    return _into(out, values), max_logits, lse.masked_fill(lse.isneginf(), math.inf)


@dataclass
class FlashMLASchedMeta:
    """FlashMLA's schedule. These kernels need none, so its fields are never read or filled."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, whatever the arguments."""
    return FlashMLASchedMeta(), None


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """FlashMLA's sparse decoding.

    Args:
        q: `[B,n,H,D]`, with n tokens of each request.
        k_cache: `[pages,page_size,1,656]` in any dtype of one byte, with `is_fp8_kvcache`.
            Otherwise `[pages,page_size,1,D]` in q's dtype.
        block_table, cache_seqlens, tile_scheduler_metadata, num_splits: Not read. The indices say
            all that the result depends on.
        head_dim_v: The value's width.
        softmax_scale: Defaults to D^-½.
        indices: `[B,n,K]` slots. One that is negative or past the cache is ignored.
        attn_sink: `[H]`. It scales `out` only.
        topk_length: `[B]`. A request's slots from this one on are ignored.
        out: `[B,n,H,head_dim_v]`, to receive the output.

    Returns:
        `out` `[B,n,H,head_dim_v]`, and `lse` `[B,H,n]` in natural log, without the sink. For an
        empty row they are 0 and +inf.

    Raises:
        ValueError: For dense or causal decoding, or a second cache.
    """
    if indices is None or causal:
        raise ValueError("only sparse decoding is offered: give indices, and leave causal False")
    if any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        raise ValueError("extra_k_cache and the other extra_ arguments must be None")
    checks.check_shape("q", q, "B n H D")
    checks.check_shape("k_cache", k_cache, "pages page_size 1 width")
    checks.check_shape("indices", indices, "B n K", B=q.shape[0], n=q.shape[1])
    if bool(is_fp8_kvcache) != (k_cache.itemsize == 1):
        raise TypeError(f"is_fp8_kvcache={is_fp8_kvcache}, but k_cache is {k_cache.dtype}")
    cache = k_cache[:, :, 0].view(torch.uint8) if is_fp8_kvcache else k_cache[:, :, 0]
    slots = _cut_at(topk_length, indices).flatten(0, 1)
    values, lse = sparse_mla_decode(
        q.flatten(0, 1), cache, slots, dim_v=head_dim_v, sm_scale=softmax_scale
    )
    lse = lse.masked_fill(lse.isneginf(), math.inf)
    if attn_sink is not None:
        sink = checks.to_precise_dtype("attn_sink", attn_sink, "H", q, H=q.shape[2]).detach()
        values *= torch.where(lse.isposinf(), 0, lse - sink).sigmoid()[..., None]
    values, lse = (x.unflatten(0, q.shape[:2]) for x in (values, lse))
    return _into(out, values), lse.transpose(1, 2)
