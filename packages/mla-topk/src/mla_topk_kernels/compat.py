"""The calls of the code that this package replaces, with their conventions."""

import math

import torch
from torch import Tensor

from . import library
from ._shared import checks
from .ops import attention_target, prepare_forward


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


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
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

    Returns:
        `out`, `max_logits` and `lse`. The last two are scaled, in natural log, without the sink
        and without gradient. For an empty row they are -inf and +inf.
    """
    checks.check_shape("q", q, "T H D")
    checks.check_shape("kv", kv, "S 1 D")
    checks.check_shape("indices", indices, "T 1 K", T=q.shape[0])
    indices = indices[:, 0]
    if topk_length is not None:
        checks.check_shape("topk_length", topk_length, "T", T=q.shape[0])
        checks.check_dtype("topk_length", topk_length, checks.INDEX_DTYPES)
        checks.check_same_device(indices=indices, topk_length=topk_length)
        slots = torch.arange(indices.shape[1], device=indices.device)
        indices = torch.where(slots < topk_length[:, None], indices, -1)
    everything = (torch.arange(2, device=q.device) * kv.shape[0]).expand(q.shape[0], 2)
    out, _, lse, max_logits = library.forward(
        *prepare_forward(q, kv[:, 0], indices, None, everything, attn_sink, d_v, sm_scale)
    )
    return out, max_logits, lse.masked_fill(lse.isneginf(), math.inf)
