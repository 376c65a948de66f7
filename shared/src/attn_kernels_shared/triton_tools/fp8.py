"""e4m3 as bits, for the GPUs and the interpreter that Triton gives no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.card import architecture


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Round fp32 within e4m3's range to the nearest, and ties to even."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15  # the sum's unit is 2^-9
    sign = x.to(tl.int32, bitcast=True) >> 24 & 128
    magnitude = tl.where(size < 2.0**-6, subnormal, tl.minimum(normal, 127))
    return (sign | tl.where(x == x, magnitude, 127)).to(tl.uint8)


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    """To fp32, but for NaN. Its bits fit those of fp16, whose exponent's bias is larger by 8."""
    bits = byte.to(tl.uint16)
    bits = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8


@triton.jit
def up_to_power_of_two(x: tl.tensor) -> tl.tensor:
    """Round positive, finite fp32 up: any bit of the mantissa carries into the exponent."""
    return ((x.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def for_product(x: tl.tensor) -> tl.tensor:
    """Turn what `as_supported` made bytes into fp16, which holds them exactly. Leave the rest."""
    if x.dtype == tl.uint8:
        x = tl.where(x & 127 == 127, float("nan"), from_e4m3(x)).to(tl.float16)
    return x


@triton.jit
def rounded_for(x: tl.tensor, ptr: tl.tensor) -> tl.tensor:
    """Round fp32 to e4m3, in the type that `as_supported` gave the destination."""
    return to_e4m3(x) if ptr.dtype.element_ty == tl.uint8 else x.to(tl.float8e4nv)


def as_supported(x: Tensor) -> Tensor:
    """View e4m3 as bytes if the current GPU has no FP8 tensor cores."""
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn and architecture() < 89 else x
