"""Joining the splits' softmaxes. One program owns some channels of one head of one query.

A split comes as its normalised output, and the shift and sum of its softmax. An lse would not do:
for huge scores it has rounded the sum away.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..._shared.runtime.sizes import ceil_div, power_of_two
from ..._shared.triton_tools.softmax import LN_2, NO_SCORE
from . import config

_ELEMENTS = tl.constexpr(2048)  # that a program reads at once: all the splits of its channels
_DOUBLINGS = tl.constexpr(config.MOST_SPLITS.bit_length())


class Parts(NamedTuple):
    """Row `token·splits + split` of each belongs to that split of that query."""

    out: Tensor  # [rows,H,dim_v]
    shift: Tensor  # [rows,H]
    total: Tensor  # [rows,H]: the sum of 2^(score - shift), which is 0 for an empty split


@triton.jit
def _merge(
    parts: Parts,
    sink: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    own, head, split = tl.program_id(0).to(tl.int64), tl.program_id(0) % heads, tl.arange(0, SPLITS)
    channel = tl.program_id(1) * (_ELEMENTS // SPLITS) + tl.arange(0, _ELEMENTS // SPLITS)[None, :]
    row, real = (own - head) * splits + split * heads + head, split < splits
    outs = tl.load(parts.out + row[:, None] * DIM + channel, real[:, None] & (channel < DIM), 0.0)
    totals = tl.load(parts.total + row, real, 0.0)
    shifts = tl.where(totals == 0, NO_SCORE, tl.load(parts.shift + row, real, 0.0))
    shift = tl.maximum(tl.max(shifts), sink)
    weights = totals * tl.exp2(shifts - shift)  # [splits]
    total = tl.sum(weights) + tl.where(sink == shift, 1.0, tl.exp2(sink - shift))
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    lse = tl.where(empty, -float("inf"), (shift + tl.log2(total)) * LN_2)
    out = tl.sum(outs * (weights / total)[:, None], 0, keep_dims=True)  # [1, channels]
    tl.store(out_ptr + own * DIM + channel, out, channel < DIM)
    tl.store(lse_ptr + own, lse, tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["heads", "splits", "padded_splits", "sinks"])
def merge_kernel(
    parts: Parts,
    sink_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    padded_splits: tl.tensor,
    sinks: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0) % heads
    sink = tl.load(sink_ptr + head, head < sinks, -float("inf")) * (1 / LN_2)
    for doublings in tl.static_range(2, _DOUBLINGS):  # so that new splits never recompile
        if padded_splits == 1 << doublings:
            _merge(parts, sink, out_ptr, lse_ptr, heads, splits, 1 << doublings, DIM)


def merge(parts: Parts, splits: int, sink: Tensor) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`. Without sinks, `sink` is empty."""
    rows, heads, dim_v = parts.out.shape
    out = parts.out.new_empty(rows // splits, heads, dim_v)
    lse = parts.total.new_empty(len(out), heads)
    padded_splits = power_of_two(splits, 4)
    merge_kernel[(lse.numel(), ceil_div(dim_v * padded_splits, _ELEMENTS.value))](
        parts=parts,
        sink_ptr=sink if len(sink) else lse,
        out_ptr=out,
        lse_ptr=lse,
        heads=heads,
        splits=splits,
        padded_splits=padded_splits,
        sinks=len(sink),
        DIM=dim_v,
        num_warps=config.MERGE_WARPS,
    )
    return out, lse
