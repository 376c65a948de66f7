"""Finding, reading and writing rows in Triton. e4m3 is handled as bits, so any GPU can do it."""

import triton
import triton.language as tl
from torch import Tensor

from ..._shared.checks import page_gap
from ..._shared.triton_tools.fp8 import from_e4m3, to_e4m3, up_to_power_of_two
from .. import reference

VALUES = tl.constexpr(reference.VALUES)
ROTARY = tl.constexpr(reference.ROTARY)
ROW_BYTES = tl.constexpr(reference.ROW_BYTES)
_TOGETHER = tl.constexpr(reference.SCALED_TOGETHER)
_SCALES_AT = tl.constexpr(reference.SCALES_AT)
_ROTARY_AT = tl.constexpr(reference.ROTARY_AT)
_E4M3_MAX = tl.constexpr(reference.E4M3_MAX)
_LEAST_PEAK = tl.constexpr(reference.LEAST_PEAK)


def page_layout(cache: Tensor) -> tuple[int, int]:
    """A page's slots, and the elements between two pages. All caches without gaps are alike."""
    gap = page_gap(cache)
    return cache.shape[1] if gap else 1, gap


@triton.jit
def row_start(
    slot: tl.tensor, WIDTH: tl.constexpr, PAGE: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    """The first element of an int64 slot's row."""
    return slot * WIDTH + slot // PAGE * GAP


@triton.jit
def _to_bf16(x: tl.tensor) -> tl.tensor:
    """The bits of fp32 rounded to bf16. The interpreter's own conversion would truncate."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def store_row(row_ptr: tl.tensor, latent_ptr: tl.tensor) -> None:
    """Quantise one latent. See `reference.pack`."""
    group = tl.arange(0, VALUES // _TOGETHER)
    channel = group[:, None] * _TOGETHER + tl.arange(0, _TOGETHER)[None, :]
    x = tl.load(latent_ptr + channel).to(tl.float32)  # [groups, 128]
    peak = tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK)
    scale = up_to_power_of_two(tl.div_rn(peak, _E4M3_MAX)) + tl.sum(x * 0, 1)  # which keeps a NaN
    tl.store(row_ptr + channel, to_e4m3(tl.div_rn(x, scale[:, None])))
    tl.store((row_ptr + _SCALES_AT).to(tl.pointer_type(tl.float32)) + group, scale)
    rotary = tl.load(latent_ptr + VALUES + tl.arange(0, ROTARY)).to(tl.float32)
    rotary_ptr = (row_ptr + _ROTARY_AT).to(tl.pointer_type(tl.int16))
    tl.store(rotary_ptr + tl.arange(0, ROTARY), _to_bf16(rotary))


@triton.jit
def load_rows(row_ptrs: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The values `[rows,512]` and rotary channels `[rows,64]` in fp32, or zeros."""
    group, rows, valid = tl.arange(0, VALUES // _TOGETHER), row_ptrs[:, None], valid[:, None]
    values = from_e4m3(tl.load(rows + tl.arange(0, VALUES)[None, :], valid, 0))
    scales = tl.load((rows + _SCALES_AT).to(tl.pointer_type(tl.float32)) + group[None, :], valid, 0)
    scaled = values.reshape(values.shape[0], VALUES // _TOGETHER, _TOGETHER) * scales[:, :, None]
    rotary_ptrs = (rows + _ROTARY_AT).to(tl.pointer_type(tl.int16))
    rotary = tl.load(
        tl.multiple_of(rotary_ptrs, (16, 16)) + tl.arange(0, ROTARY)[None, :], valid, 0
    )
    return scaled.reshape(values.shape), (rotary.to(tl.int32) << 16).to(tl.float32, bitcast=True)
