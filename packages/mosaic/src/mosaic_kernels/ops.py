"""The public functions: they check their arguments, then call the operators of `library`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import library, maths, reference
from ._shared import checks
from ._shared.checks import precise_dtype
from ._shared.layers import without_padding
from ._shared.runtime.dispatch import runs_triton
from ._shared.runtime.sharding import is_dtensor, over_heads
from ._shared.scoring import pack_parameters
from ._shared.tangents import refuse_tangents

HeadGrouping = Literal["released", "gqa"]
MAX_BLOCK_SIZE = MAX_BLOCK_COUNT = 2**16


def check_block_size(name: str, size: int) -> int:
    """Require a size that the kernels' tiles can divide."""
    size = checks.check_integer(name, size, least=16, most=MAX_BLOCK_SIZE)
    if size % 16:
        raise ValueError(f"{name} must be a multiple of 16, got {size}")
    return size


def is_gqa(head_grouping: str) -> bool:
    """Check the option, and say whether it is `"gqa"`."""
    if head_grouping not in ("released", "gqa"):
        raise ValueError(f"head_grouping must be 'released' or 'gqa', got {head_grouping!r}")
    return head_grouping == "gqa"


def kept_tokens(attention_mask: Tensor | None, x: Tensor, layout: str) -> Tensor | None:
    """Check a mask over the first two axes of x, and return it as bool."""
    if attention_mask is None:
        return None
    sizes = dict(zip(layout.split(), x.shape, strict=False))
    checks.check_mask("attention_mask", attention_mask, layout, **sizes)
    checks.check_same_device(q=x, attention_mask=attention_mask)
    return attention_mask != 0


@overload
def mosaic_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    softmax_scale: float | None = None,
    *,
    return_lse: Literal[False] = False,
    attention_mask: Tensor | None = None,
    **parameters: Any,
) -> Tensor: ...


@overload
def mosaic_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    softmax_scale: float | None = None,
    *,
    return_lse: Literal[True],
    attention_mask: Tensor | None = None,
    **parameters: Any,
) -> tuple[Tensor, Tensor]: ...


@over_heads(2, q=2, k=2, v=2, block_indices=2)
def mosaic_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    softmax_scale: float | None = None,
    *,
    return_lse: bool = False,
    attention_mask: Tensor | None = None,
    **parameters: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Non-causal block-sparse attention, with gradients for q, k and v.

    Each block of queries attends to the key blocks listed for it, under one softmax.

    Args:
        q: `[B,T,H,D]`. On CUDA, bf16 or fp16 (or fp32 under autocast), with D a multiple of 8
            up to 256.
        k: `[B,T,Hkv,D]`. Query head h uses KV head `h // (H // Hkv)`.
        v: `[B,T,Hkv,D]`.
        block_indices: int32 or int64 `[B,ceil(T/block_size),Hkv,n]`, in any order. A negative or
            too large index is ignored, and a repeated one counts once.
        block_size: A multiple of 16, up to 65536. The last block may be part-filled.
        softmax_scale: Defaults to D^-½.
        return_lse: Also return the log-sum-exp of the scaled scores, `[B,T,H]` in fp32 and
            natural log. It carries a gradient.
        attention_mask: `[B,T]`; a nonzero value keeps its token (it is not additive). Padding,
            wherever it stands, is no key, and as a query it has no valid block.
        **parameters: The fields of `maths.Parameters`. With `softcap=c`, each scaled score s
            becomes c·tanh(s/c).

    Returns:
        `[B,T,H,D]`. A query with no valid block gives zeros, an lse of -inf and no gradient.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or size.
    """
    q, k, v = checks.prepare_qkv(q, k, v)
    block_size = check_block_size("block_size", block_size)
    batch, tokens, kv_heads, dim = k.shape
    blocks = (tokens + block_size - 1) // block_size
    checks.check_shape("block_indices", block_indices, "B N Hkv n", B=batch, N=blocks, Hkv=kv_heads)
    checks.check_same_device(q=q, block_indices=block_indices)
    block_indices = checks.prepare_indices("block_indices", block_indices)
    scale = checks.resolve_scale("softmax_scale", softmax_scale, dim)
    q, scale = checks.with_positive_scale(q, scale)
    packed = pack_parameters(maths, parameters)
    keep = kept_tokens(attention_mask, q, "B T")
    q, k, v = (without_padding(x, keep) for x in (q, k, v))
    out, lse, _ = library.forward(q, k, v, block_indices, block_size, scale, packed, keep)
    out = without_padding(out, keep)
    return (out, without_padding(lse, keep, -math.inf)) if return_lse else out


@over_heads(2, x=2)
def block_means(x: Tensor, block_size: int, *, attention_mask: Tensor | None = None) -> Tensor:
    """Pool `[B,T,H,D]` for `attn_topk`: the mean of each block's real tokens, in at least fp32.

    Padding by `attention_mask` `[B,T]` does not count, and a block of nothing else gives zeros.

    Returns:
        `[B,ceil(T/block_size),H,D]`.
    """
    checks.check_shape("x", x, "B T H D")
    block_size = checks.check_integer("block_size", block_size, least=1, most=MAX_BLOCK_SIZE)
    return reference.pool(x, block_size, kept_tokens(attention_mask, x, "B T"))


@over_heads(None)
def attn_topk(
    q: Tensor,
    k: Tensor,
    block_count: int,
    *,
    head_grouping: HeadGrouping = "released",
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Choose key blocks from pooled queries and keys. There is no gradient.

    Query head h scores every block by its dot product with KV head `h // ratio`, in fp32 whatever
    autocast says. KV head j takes the blocks with the best mean score over its group of heads.

    Args:
        q: `[B,N,H,D]`, from `block_means`. Keep it in fp32: rounding changes the choice.
        k: `[B,N,Hkv,D]`, likewise.
        block_count: How many blocks to choose, up to 65536.
        head_grouping: Group j is the heads with `h % Hkv == j` if `"released"`, as Mosaic's
            weights were trained, or those with `h // ratio == j` if `"gqa"`.
        attention_mask: `[B,N]`. A block whose value is zero is never chosen.

    Returns:
        int32 `[B,N,Hkv,block_count]`, best first. Ties go to the earlier block, and -1 pads.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or option.
    """
    checks.check_shape("q", q, "B N H D")
    checks.check_shape("k", k, "B N Hkv D", B=q.shape[0], N=q.shape[1], D=q.shape[3])
    checks.check_head_groups(q.shape[2], k.shape[2])
    checks.check_head_size("q", q)
    checks.check_same_device(q=q, k=k)
    checks.check_dtype("q", q, checks.scoring_dtypes(q))
    checks.check_dtype("k", k, checks.scoring_dtypes(k))
    block_count = checks.check_integer("block_count", block_count, least=0, most=MAX_BLOCK_COUNT)
    keep = kept_tokens(attention_mask, q, "B N")
    return library.topk(q.detach(), k.detach(), block_count, is_gqa(head_grouping), keep)


def _stacked_weights(weights: Any, q: Tensor) -> Tensor:
    """Check the branches' weights, and return them as one tensor."""
    name, (batch, tokens, heads, _) = "weight_ba_cmp_slc", q.shape
    if isinstance(weights, (list, tuple)):
        for part in weights:
            checks.check_shape(f"each of {name}", part, "B T H 1", B=batch, T=tokens, H=heads)
        weights = torch.stack(weights)
    checks.check_shape(name, weights, "3 B T H 1", B=batch, T=tokens, H=heads)
    checks.check_dtype(name, weights, checks.FLOAT_DTYPES)
    checks.check_same_device(**{"q": q, name: weights})
    refuse_tangents(**{name: weights})
    return weights


@over_heads(3, weights=3)
def _unpadded_weights(weights: Tensor, keep: Tensor) -> Tensor:
    return weights.where(keep[..., None, None], 1)  # not zero, whose share is undefined in fp16


def _share_out(weights: Tensor, compress: bool, select: bool) -> Tensor:
    """Zero the weights of the branches that are dropped, and divide the others by their sum."""
    if compress and select:
        return weights
    local, compressed, selected = weights.to(precise_dtype(weights.dtype))
    zeros = torch.zeros_like(local)
    weights = torch.stack([local, compressed if compress else zeros, selected if select else zeros])
    return weights / (weights.sum(0) + 1e-8)


def _branch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scale: float,
    keep: Tensor | None = None,
    spacing: int = 1,
    **parameters: Any,
) -> tuple[Tensor, Tensor]:
    """One branch. A window that is longer than the sequence is cut to it."""
    if block_indices is None:
        block_size = min(block_size, max(q.shape[1], 1))
    options = scale, pack_parameters(maths, parameters), keep, spacing
    out, lse, _ = library.forward(q, k, v, block_indices, block_size, *options)
    return out, lse


@over_heads(2, q=2, k=2, v=2)
def _local(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int,
    scale: float,
    keep: Tensor | None,
    **parameters: Any,
) -> Tensor:
    q, k, v = (without_padding(x, keep) for x in (q, k, v))
    return without_padding(_branch(q, k, v, None, window, scale, keep, **parameters)[0], keep)


@over_heads(2, q=2, k=2, v=2, weights=3)
def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    options: tuple[Any, ...],
    scale: float,
    **parameters: Any,
) -> Tensor:
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, weights))
    packed = pack_parameters(maths, parameters)
    return library.mixed_forward(q, k, v, weights, *options, training, scale, packed)[0]


@over_heads(2, q=2, k=2, v=2, weights=3, block_indices=2)
def _composed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    sizes: tuple[int, int],
    block_indices: Tensor | None,
    compress: bool,
    scale: float,
    keep: Tensor | None,
    **parameters: Any,
) -> Tensor:
    branches = weights.to(precise_dtype(q.dtype)), *sizes, block_indices, compress
    attention = partial(_branch, **parameters)
    return reference.three_branches(attention, q, k, v, *branches, scale, keep)


def mosaic_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight_ba_cmp_slc: Tensor | Sequence[Tensor | None] | None,
    block_attn_size: int,
    sparse_block_size: int,
    sparse_block_count: int,
    block_attn_only: bool,
    no_compression: bool = False,
    *,
    head_grouping: HeadGrouping = "released",
    softmax_scale: float | None = None,
    attention_mask: Tensor | None = None,
    **parameters: float | None,
) -> Tensor:
    """Mosaic's three branches, weighted and summed, with gradients for q, k, v and the weights.

    0. local: dense attention inside disjoint windows.
    1. compressed: dense attention among the blocks' means; a token gets its block's output.
    2. selected: `mosaic_sparse_attn` on the `attn_topk` of the blocks' means.

    A part-filled window or block uses only its real tokens. When a branch is dropped, the weights
    that remain are divided by their sum plus 1e-8.

    Args:
        q, k, v: As for `mosaic_sparse_attn`.
        weight_ba_cmp_slc: `[3,B,T,H,1]` in any float dtype, or a list of its three parts.
        block_attn_size: The tokens in a window.
        sparse_block_size: The tokens in a block: a multiple of 16.
        sparse_block_count: The blocks that each block selects. 0 drops branch 2.
        block_attn_only: Return branch 0, unweighted. The weights and block options are not read.
        no_compression: Drop branch 1.
        head_grouping: As for `attn_topk`.
        softmax_scale: Positive, for all three branches. Defaults to D^-½.
        attention_mask: `[B,T]`; a nonzero value keeps its token. Padding keeps its place in the
            windows and blocks, but takes no part and gives zeros. The branches then run unfused.
        **parameters: As for `mosaic_sparse_attn`. They apply to all three branches, but not to the
            choice of blocks.

    Returns:
        `[B,T,H,D]`.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device, size or option.
    """
    q, k, v = checks.prepare_qkv(q, k, v)
    block_attn_size = checks.check_integer("block_attn_size", block_attn_size, least=1)
    gqa, compress = is_gqa(head_grouping), not no_compression
    scale = checks.resolve_scale("softmax_scale", softmax_scale, q.shape[-1])
    if scale <= 0:  # the blocks with the highest scores would then get the least attention
        raise ValueError(f"softmax_scale must be positive, got {scale}")
    keep = kept_tokens(attention_mask, q, "B T")
    if block_attn_only:
        return _local(q, k, v, block_attn_size, scale, keep, **parameters)
    sparse_block_size = check_block_size("sparse_block_size", sparse_block_size)
    sparse_block_count = checks.check_integer(
        "sparse_block_count", sparse_block_count, least=0, most=MAX_BLOCK_COUNT
    )
    sizes, select = (block_attn_size, sparse_block_size), sparse_block_count > 0
    weights = _stacked_weights(weight_ba_cmp_slc, q)
    if keep is not None:
        weights = _unpadded_weights(weights, keep)
    weights = _share_out(weights, compress, select)
    # The fused kernels select among the heads that they see, which must then be whole groups.
    groups_span_ranks = is_dtensor(q) and q.shape[2] > k.shape[2] and (k.shape[2] == 1 or not gqa)
    if runs_triton(q) and keep is None and not (select and groups_span_ranks):
        return _fused(
            q, k, v, weights, (*sizes, sparse_block_count, compress, gqa), scale, **parameters
        )
    block_indices = None
    if select:
        pooled_q, pooled_k = (
            block_means(x.detach(), sparse_block_size, attention_mask=keep) for x in (q, k)
        )
        blocks = None if keep is None else reference.kept_blocks(keep, sparse_block_size)
        block_indices = attn_topk(
            pooled_q,
            pooled_k,
            min(sparse_block_count, pooled_k.shape[1]),
            head_grouping=head_grouping,
            attention_mask=blocks,
        )
    return _composed(q, k, v, weights, sizes, block_indices, compress, scale, keep, **parameters)
