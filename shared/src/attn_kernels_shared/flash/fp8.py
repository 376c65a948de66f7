"""What the forward loops do differently in FP8: both products take e4m3, and sum in fp32.

Each query has a scale, and so has each tile of keys and of values. All are powers of two, so moving
them out of the products is exact. The keys' mean is taken out before they are rounded. That shifts
all of a query's scores alike, which matters only to lse and to an edited score.

The tensor cores take FP8 only with the summed axis last, so a tile of v is stored `[width,keys]`.
Its keys are `shuffled` in the way in which an accumulator's columns become an operand.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tile_ops.registers import as_rows, finite, numbers
from ..triton_tools.fp8 import from_e4m3, to_e4m3, up_to_power_of_two

# Probabilities are multiplied by 2^8, so that the largest is near the top of e4m3's range.
HEADROOM = tl.constexpr(8.0)


class Fp8Keys(NamedTuple):
    """What stands for `Keys` under a tiling that is `fp8`: their fields, and then two more."""

    k_descs: tl.tuple  # [B,H,tokens,width]
    v_desc: tl.tensor_descriptor  # [B,H,tiles·width,step]
    batch: tl.tensor
    k_head: tl.tensor
    v_head: tl.tensor
    scales_ptr: tl.tensor  # [tiles,2]: of k and of v
    mean_ptr: tl.tensor  # [dim]


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """The least power of two that brings a size within e4m3's range. Two multiply to a normal."""
    return up_to_power_of_two(tl.maximum(tl.div_rn(largest, 448.0), 2.0**-60))


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """Of a power of two, exactly."""
    return (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to e4m3, as an operand beside tiles of `dtype`, which may be e4m3's bytes."""
    if dtype == tl.uint8:
        return (from_e4m3(to_e4m3(x)) + 0 * x).to(tl.float16)
    else:
        return x.to(dtype)


@triton.jit
def round_queries(q: tl.tensor, keys: Fp8Keys, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """Return q in e4m3, then each row's scale and its product with the keys' mean."""
    channel, q = numbers(1, q, TILING), q.to(tl.float32)
    offset = tl.sum(q * tl.load(keys.mean_ptr + channel, channel < TILING.dim, 0.0)[None, :], 1)
    scale = scale_for(tl.max(tl.abs(finite(q)), 1))
    q = rounded(q * reciprocal(scale)[:, None] + 0 * q, keys.v_desc.dtype)  # infinity becomes NaN
    return q, (as_rows(scale, TILING), as_rows(offset, TILING))


@triton.jit
def load_scales(keys: Fp8Keys, first: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Those of the tiles of k and v that start at token `first`."""
    ptr = keys.scales_ptr + first // TILING.step * 2
    return tl.load(ptr), tl.load(ptr + 1)


@triton.jit
def values_at(first: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """The row of `v_desc` at which the tile from token `first` on starts."""
    return first // TILING.step * TILING.width
