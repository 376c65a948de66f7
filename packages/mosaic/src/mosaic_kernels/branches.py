"""`mosaic_attn_func`: the three branches, in fused kernels or composed from the other ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
from .grids import arranged, prepare_order, restored
from .ops import (
    MAX_BLOCK_COUNT,
    HeadGrouping,
    attn_topk,
    block_means,
    check_block_size,
    is_gqa,
    kept_tokens,
)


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
    order: Tensor | None = None,
    **parameters: Any,
) -> tuple[Tensor, Tensor]:
    """One branch. A window that is longer than the sequence is cut to it."""
    if block_indices is None:
        block_size = min(block_size, max(q.shape[1], 1))
    options = scale, pack_parameters(maths, parameters), keep, spacing, order, order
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
    order: Tensor | None,
    **parameters: Any,
) -> Tensor:
    out, _ = _branch(
        without_padding(q, keep), k, v, None, window, scale, keep, order=order, **parameters
    )
    return without_padding(out, keep)


@over_heads(2, q=2, k=2, v=2, weights=3)
def _fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Tensor,
    options: tuple[Any, ...],
    scale: float,
    keep: Tensor | None,
    order: Tensor | None,
    **parameters: Any,
) -> Tensor:
    q, k, v = (without_padding(x, keep) for x in (q, k, v))
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, weights))
    packed = pack_parameters(maths, parameters)
    out, *_ = library.mixed_forward(
        q, k, v, weights, *options, training, scale, packed, keep, order
    )
    return without_padding(out, keep)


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
    order: Tensor | None,
    **parameters: Any,
) -> Tensor:
    q, k, v, keep = (arranged(x, order) for x in (q, k, v, keep))
    branches = (
        arranged(weights, order, 2).to(precise_dtype(q.dtype)),
        *sizes,
        block_indices,
        compress,
    )
    attention = partial(_branch, **parameters)
    return restored(reference.three_branches(attention, q, k, v, *branches, scale, keep), order)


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
    order: Tensor | None = None,
    **parameters: float | None,
) -> Tensor:
    """Mosaic's three branches, weighted and summed, with gradients for q, k, v and the weights.

    0. local: dense attention inside disjoint windows.
    1. compressed: dense attention among the blocks' means; a token gets its block's output.
    2. selected: `mosaic_sparse_attn` on the `attn_topk` of the blocks' means.

    A part-filled window or block uses only its real tokens. When a branch is dropped, the weights
    that remain are divided by their sum plus 1e-8.

    Args:
        q, k, v: As for `mosaic_sparse_attn`, with S = T.
        weight_ba_cmp_slc: `[3,B,T,H,1]` in any float dtype, or a list of its three parts.
        block_attn_size: The tokens in a window.
        sparse_block_size: The tokens in a block: a multiple of 16.
        sparse_block_count: The blocks that each block selects. 0 drops branch 2.
        block_attn_only: Return branch 0, unweighted. The weights and block options are not read.
        no_compression: Drop branch 1.
        head_grouping: As for `attn_topk`.
        softmax_scale: Positive, for all three branches. Defaults to D^-½.
        attention_mask: `[B,T]`; a nonzero value keeps its token. Padding keeps its place in the
            windows and blocks, but takes no part and gives zeros.
        order: `[T]`: the order in which tokens fill the windows and blocks, as `grid_order` gives.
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
    keep, order = kept_tokens(attention_mask, q, "B T"), prepare_order(order, q)
    if block_attn_only:
        return _local(q, k, v, block_attn_size, scale, keep, order, **parameters)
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
    if runs_triton(q) and not (select and groups_span_ranks):
        options = *sizes, sparse_block_count, compress, gqa
        return _fused(q, k, v, weights, options, scale, keep, order, **parameters)
    block_indices = None
    if select:
        pooled_q, pooled_k = (
            block_means(x.detach(), sparse_block_size, attention_mask=keep, order=order)
            for x in (q, k)
        )
        blocks = (
            None
            if keep is None
            else reference.kept_blocks(arranged(keep, order), sparse_block_size)
        )
        block_indices = attn_topk(
            pooled_q,
            pooled_k,
            min(sparse_block_count, pooled_k.shape[1]),
            head_grouping=head_grouping,
            attention_mask=blocks,
        )
    return _composed(
        q, k, v, weights, sizes, block_indices, compress, scale, keep, order, **parameters
    )
