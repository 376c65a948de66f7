"""FastVideo's video sparse attention (VSA), which is the compressed and selected branches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import library, reference
from ._shared import checks
from ._shared.runtime.dispatch import runs_triton, send
from ._shared.tangents import refuse_tangents
from .ops import attn_topk, block_means, check_block_size, mosaic_sparse_attn


def _tile_tokens(block_size: int | Sequence[int]) -> int:
    if isinstance(block_size, Sequence):
        return check_block_size("the product of block_size", math.prod(block_size))
    size = checks.check_integer("block_size", block_size, least=1)
    return check_block_size("block_size", size**3 if size < 16 else size)


def _real_tokens(name: str, lengths: Tensor, x: Tensor, size: int) -> Tensor:
    """The `[B,T]` mask of x `[B,T,H,D]`, whose blocks each start with `lengths` real tokens."""
    if x.shape[1] % size:
        raise ValueError(f"{name} needs whole blocks of {size} tokens, got {x.shape[1]} tokens")
    checks.check_shape(name, lengths, "blocks", blocks=x.shape[1] // size)
    checks.check_dtype(name, lengths, checks.INDEX_DTYPES)
    checks.check_values(lengths.clamp(0, size) == lengths, f"{name} must be 0 to {size}", lengths)
    real = torch.arange(size, device=x.device) < send(name, lengths, x.device)[:, None]
    return real.flatten().expand(x.shape[0], -1)


def _as_gate(weight: Tensor, q: Tensor) -> Tensor:
    """Check a weight for the `[B,H,T,D]` result, and lay it out as q `[B,T,H,D]`."""
    shape = q.transpose(1, 2).shape
    checks.check_same_device(q=q, compress_attn_weight=weight)
    sides = zip(reversed(weight.shape), reversed(shape), strict=False)
    if weight.ndim > 4 or any(own not in (1, size) for own, size in sides):
        raise ValueError(
            f"compress_attn_weight must broadcast to {list(shape)}, got {list(weight.shape)}"
        )
    refuse_tangents(compress_attn_weight=weight)
    dtype = torch.promote_types(q.dtype, weight.dtype) if weight.ndim else q.dtype
    return weight.to(dtype).expand(shape).transpose(1, 2)


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`fastvideo_kernel.video_sparse_attn`, with gradients for q, k, v and the weight.

        out = selected + compress_attn_weight·compressed

    Args:
        q: `[B,H,T,D]`, laid out in tiles, each filled up to `block_size` with padding.
        k: `[B,H,S,D]`, likewise.
        v: `[B,H,S,D]`.
        variable_block_sizes: The number of real tokens with which each key tile starts.
        q_variable_block_sizes: The same for the query tiles.
        topk: The key tiles that each query tile attends to.
        block_size: A tile's sides, such as `(4, 4, 4)`. An integer below 16 is the side of a cube,
            and any other is the number of tokens.
        compress_attn_weight: Broadcasts against the result. Defaults to 1.

    Returns:
        `[B,H,T,D]`, zero in padding, as a transposed view of a `[B,T,H,D]`.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device or size.
    """
    for name, x in {"q": q, "k": k, "v": v}.items():
        checks.check_shape(name, x, "B H tokens D")
    q, k, v = checks.prepare_qkv(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), keys="any"
    )
    size, topk = _tile_tokens(block_size), checks.check_integer("topk", topk, least=0)
    queries = _real_tokens("q_variable_block_sizes", q_variable_block_sizes, q, size)
    is_same = variable_block_sizes is q_variable_block_sizes and k.shape[1] == q.shape[1]
    keys = (
        queries if is_same else _real_tokens("variable_block_sizes", variable_block_sizes, k, size)
    )
    mean_q = block_means(q, size, attention_mask=queries)
    mean_k, mean_v = (block_means(x, size, attention_mask=keys) for x in (k, v))
    tiles, filled = mean_k.shape[1], keys[:, ::size]

    chosen = attn_topk(mean_q, mean_k, min(topk, tiles), head_grouping="gqa", attention_mask=filled)
    blend = library.blend if runs_triton(q) else reference.blend
    selected = mosaic_sparse_attn(blend(q, None, None, queries), k, v, chosen, size, key_mask=keys)

    # The means attend to each other in blocks of 64, all of which are listed.
    every = torch.arange((tiles + 63) // 64, dtype=torch.int32, device=q.device)
    every = every.expand(q.shape[0], (mean_q.shape[1] + 63) // 64, k.shape[2], -1)
    means = (x.to(q.dtype) for x in (mean_q, mean_k, mean_v))
    compressed, *_ = library.forward(*means, every, 64, q.shape[3] ** -0.5, None, filled, size)

    gate = None if compress_attn_weight is None else _as_gate(compress_attn_weight, q)
    dtype = q.dtype if gate is None else gate.dtype
    blend = reference.blend if dtype == torch.float64 else blend  # the kernel sums in fp32
    return blend(selected.to(dtype), gate, compressed.to(dtype), queries).transpose(1, 2)
