"""Round k and v to e4m3, in the order of their blocks and the layout that `flash.fp8` describes.

One program owns a tile of one KV head's keys, or of its values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash, tile_ops
from .._shared.flash import fp8
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import View, load_rows, row_pointers, view
from .._shared.triton_tools.fp8 import as_supported, rounded_for
from ..quantization import key_mean
from .tiles import stored_at


class Quantized(NamedTuple):
    """What `attend` takes in the place of k and v."""

    k: Tensor  # [B,tiles·step,Hkv,width]
    v: Tensor  # [B,tiles·width,Hkv,step]
    scales: Tensor  # [B,Hkv,tiles,2]
    mean: Tensor  # [B,Hkv,D]


@triton.jit
def _store(x: tl.tensor, ptr: tl.tensor, scale_ptr: tl.tensor) -> None:
    scale = fp8.scale_for(tl.max(tl.abs(tile_ops.finite(x))))
    tl.store(scale_ptr, scale)
    place = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    tl.store(ptr + place, rounded_for(x * fp8.reciprocal(scale) + 0 * x, ptr))  # infinity is NaN


@triton.jit(do_not_specialize=["tokens", "tiles", "kv_heads"])
def quantize_kernel(
    k: View,
    v: View,
    order_ptr: tl.tensor,
    results: Quantized,
    tokens: tl.tensor,
    tiles: tl.tensor,
    kv_heads: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    program, SIZE = tl.program_id(0), TILING.step * TILING.width
    head, tile, batch = (
        program % kv_heads,
        program // kv_heads % tiles,
        program // kv_heads // tiles,
    )
    group, channel = batch.to(tl.int64) * kv_heads + head, tl.arange(0, TILING.width)
    own, token = group * tiles + tile, tile * TILING.step + tl.arange(0, TILING.step)
    valid = token < tokens
    token = stored_at(order_ptr, token, valid)
    if tl.program_id(1) == 0:
        keys = load_rows(row_pointers(k, batch, token, head), valid, TILING.dim)  # [step, width]
        mean = tl.load(results.mean + group * TILING.dim + channel, channel < TILING.dim, 0.0)
        centred = tl.where(valid[:, None], keys - mean[None, :], 0.0)
        _store(centred, results.k + own * SIZE, results.scales + 2 * own)
    else:
        values = load_rows(row_pointers(v, batch, token, head), valid, TILING.dim)
        by_channel = tile_ops.shuffled(values.T).to(tl.float32)
        _store(by_channel, results.v + own * SIZE, results.scales + 2 * own + 1)


def quantize(
    k: Tensor, v: Tensor, block_size: int, keep: Tensor | None, order: Tensor | None
) -> Quantized:
    """Launch it, for addressable k and v that are zero in any padding."""
    batch, tokens, kv_heads, dim = k.shape
    tiling = flash.fp8_tiling(dim, block_size)
    tiles = ceil_div(tokens, tiling.block_size) * (tiling.block_size // tiling.step)
    both = k.new_empty(2, batch, kv_heads, tiles * tiling.step * tiling.width, dtype=torch.uint8)
    if tiling.step >= 32:  # the shortest product that FP8 tensor cores take
        both = as_supported(both.view(torch.float8_e4m3fn))
    results = Quantized(
        both[0].unflatten(2, (-1, tiling.width)).transpose(1, 2),
        both[1].unflatten(2, (-1, tiling.step)).transpose(1, 2),
        k.new_empty(batch, kv_heads, tiles, 2, dtype=torch.float32),
        key_mean(k, keep).contiguous(),
    )
    quantize_kernel[(batch * tiles * kv_heads, 2)](
        k=view(k),
        v=view(v),
        order_ptr=order,
        results=results,
        tokens=tokens,
        tiles=tiles,
        kv_heads=kv_heads,
        TILING=tiling,
        num_warps=max(4, tiling.step * tiling.width // 2048),
        enable_fp_fusion=True,
    )
    return results
