"""The selected branch's functions: they check their arguments, then call `library`'s operators."""

import math
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor

from . import library, maths, reference
from ._shared import checks
from ._shared.layers import without_padding
from ._shared.runtime.dispatch import runs_triton
from ._shared.runtime.sharding import over_heads
from ._shared.scoring import pack_parameters
from ._shared.tangents import refuse_tangents
from .grids import Orders, prepare_order

HeadGrouping = Literal["released", "gqa"]
Order = Tensor | tuple[Tensor | None, Tensor | None] | None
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


def kept_tokens(
    mask: Tensor | None, x: Tensor, layout: str, name: str = "attention_mask"
) -> Tensor | None:
    """Check a mask over the first two axes of x, and return it as bool."""
    if mask is None:
        return None
    checks.check_mask(name, mask, layout, **dict(zip(layout.split(), x.shape, strict=False)))
    checks.check_same_device(**{"q": x, name: mask})
    return mask != 0


def _both_sides(name: str, q: Tensor, k: Tensor, remedy: str) -> None:
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"{name} serves both queries and keys, but they have {q.shape[1]} and {k.shape[1]} "
            f"tokens: {remedy}"
        )


def _prepare_orders(order: Order, q: Tensor, k: Tensor) -> Orders:
    if isinstance(order, (list, tuple)) and len(order) == 2:
        return Orders(prepare_order(order[0], q), prepare_order(order[1], k, "S"))
    if order is not None:
        _both_sides("order", q, k, "give a pair, one for each side")
    both = prepare_order(cast(Tensor, order), q)
    return Orders(both, both)


def _prepare_blocks(block_indices: Tensor, q: Tensor, k: Tensor, block_size: int) -> Tensor:
    """Return int32 `[B,N,Hkv,n]`, with a pattern that rows or heads share expanded."""
    blocks = (q.shape[1] + block_size - 1) // block_size
    batch, kv_heads = q.shape[0], k.shape[2]
    checks.check_shape("block_indices", block_indices, "B N Hkv n", N=blocks)
    own = block_indices.shape
    if own[0] not in (1, batch) or own[2] not in (1, kv_heads):
        raise ValueError(
            f"block_indices must have shape [B={batch} or 1, N={blocks}, Hkv={kv_heads} or 1, n], "
            f"got {list(own)}"
        )
    checks.check_same_device(q=q, block_indices=block_indices)
    block_indices = checks.prepare_indices("block_indices", block_indices)
    is_whole = own[0] == batch and own[2] == kv_heads
    return block_indices if is_whole else block_indices.expand(batch, -1, kv_heads, -1)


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
    key_mask: Tensor | None = None,
    order: Order = None,
    fp8: bool = False,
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
    key_mask: Tensor | None = None,
    order: Order = None,
    fp8: bool = False,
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
    key_mask: Tensor | None = None,
    order: Order = None,
    fp8: bool = False,
    **parameters: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Non-causal block-sparse attention, with gradients for q, k and v.

    Each block of queries attends to the key blocks listed for it, under one softmax.

    Args:
        q: `[B,T,H,D]`. On CUDA, bf16 or fp16 (or fp32 under autocast), with D a multiple of 8
            up to 256.
        k: `[B,S,Hkv,D]`, with any number of tokens. Query head h uses KV head `h // (H // Hkv)`.
        v: `[B,S,Hkv,D]`.
        block_indices: int32 or int64 `[B,ceil(T/block_size),Hkv,n]`, in any order. A negative or
            too large index is ignored, and a repeated one counts once, so rows may choose
            different numbers of blocks. B and Hkv may be 1, to share a pattern.
        block_size: A multiple of 16, up to 65536. The last block may be part-filled.
        softmax_scale: Defaults to D^-½.
        return_lse: Also return the log-sum-exp of the scaled scores, `[B,T,H]` in fp32 and
            natural log. It carries a gradient.
        attention_mask: `[B,T]`; a nonzero value keeps its token (it is not additive). Padding,
            wherever it stands, is no key, and as a query it has no valid block. It needs S = T.
        key_mask: `[B,S]`, likewise, for the keys alone.
        order: `[T]`, such as `grid_order` gives: the blocks are cut from `x[:, order]`, though
            all the tensors keep their own layout. A pair gives the queries and the keys an order
            each, or None.
        fp8: Run both products in e4m3, for inference. Each query gets a scale, and so does each
            block of values and of keys, less the keys' mean. A backward raises.
        **parameters: The fields of `maths.Parameters`. With `softcap=c`, each scaled score s
            becomes c·tanh(s/c).

    Returns:
        `[B,T,H,D]`. A query with no valid block gives zeros, an lse of -inf and no gradient.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or size. An order that does not name
            each token once raises if it is on the CPU, and trips an assertion on CUDA.
    """
    q, k, v = checks.prepare_qkv(q, k, v, keys="any")
    block_size = check_block_size("block_size", block_size)
    block_indices = _prepare_blocks(block_indices, q, k, block_size)
    scale = checks.resolve_scale("softmax_scale", softmax_scale, q.shape[3])
    q, scale = checks.with_positive_scale(q, scale)
    packed = pack_parameters(maths, parameters)
    keep, keys = kept_tokens(attention_mask, q, "B T"), kept_tokens(key_mask, k, "B S", "key_mask")
    if keep is not None:
        _both_sides("attention_mask", q, k, "give key_mask")
        keys = keep if keys is None else keep & keys
    q = without_padding(q, keep)
    options = block_size, scale, packed, keys, 1, *_prepare_orders(order, q, k), bool(fp8)
    out, lse, _ = library.forward(q, k, v, block_indices, *options)
    out = without_padding(out, keep)
    return (out, without_padding(lse, keep, -math.inf)) if return_lse else out


@over_heads(2, x=2)
def block_means(
    x: Tensor, block_size: int, *, attention_mask: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    """Pool `[B,T,H,D]` for `attn_topk`: the mean of each block's real tokens, in at least fp32.

    Padding by `attention_mask` `[B,T]` does not count, and a block of nothing else gives zeros.
    `order` says which tokens make each block, as for `mosaic_sparse_attn`.

    Returns:
        `[B,ceil(T/block_size),H,D]`.
    """
    checks.check_shape("x", x, "B T H D")
    block_size = checks.check_integer("block_size", block_size, least=1, most=MAX_BLOCK_SIZE)
    arguments = x, block_size, kept_tokens(attention_mask, x, "B T"), prepare_order(order, x)
    fits = block_size % 16 == 0 and x.shape[3] % 8 == 0 and x.shape[3] <= 256
    if not (fits and x.dtype in (*checks.HALF_DTYPES, torch.float32) and runs_triton(x)):
        return reference.pool(*arguments)
    refuse_tangents(x=x)
    return library.pool(*arguments)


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
        k: `[B,M,Hkv,D]`, likewise.
        block_count: How many blocks to choose, up to 65536.
        head_grouping: Group j is the heads with `h % Hkv == j` if `"released"`, as Mosaic's
            weights were trained, or those with `h // ratio == j` if `"gqa"`.
        attention_mask: `[B,M]`. A key block whose value is zero is never chosen.

    Returns:
        int32 `[B,N,Hkv,block_count]`, best first. Ties go to the earlier block, and -1 pads.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or option.
    """
    checks.check_shape("q", q, "B N H D")
    checks.check_shape("k", k, "B M Hkv D", B=q.shape[0], D=q.shape[3])
    checks.check_head_groups(q.shape[2], k.shape[2])
    checks.check_head_size("q", q)
    checks.check_same_device(q=q, k=k)
    checks.check_dtype("q", q, checks.scoring_dtypes(q))
    checks.check_dtype("k", k, checks.scoring_dtypes(k))
    block_count = checks.check_integer("block_count", block_count, least=0, most=MAX_BLOCK_COUNT)
    keep = kept_tokens(attention_mask, k, "B M")
    return library.topk(q.detach(), k.detach(), block_count, is_gqa(head_grouping), keep)
