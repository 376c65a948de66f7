"""Order each head's tokens by bucket, then position. One program owns one head.

A scan moves the kept tokens to the front, which is all that masks need. A stable radix sort then
takes as many bits as the head's ids use, so 16 buckets cost one round and not a general sort's
eight. A pass takes two bits, because their four counters fit the 16-bit fields of one int64, which
one scan then sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import config
from .order import DROPPED, POSITION_BITS


@triton.jit
def _keep_in_front(
    labels_ptr: tl.tensor,
    stride: tl.tensor,
    entries_ptr: tl.tensor,
    tokens: tl.tensor,
    real_tokens: tl.tensor,
    ARE_MASKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write the entries, the dropped ones from the back. Return the count and the largest id."""
    count, largest = 0, 0
    for first in range(0, tokens, CHUNK):
        token = first + tl.arange(0, CHUNK)
        label = tl.load(labels_ptr + token.to(tl.int64) * stride, token < real_tokens, 0)
        if ARE_MASKS:
            kept, bucket = label != 0, tl.zeros([CHUNK], tl.int32)
        else:
            kept, bucket = (label >= 0) & (token < real_tokens), label.to(tl.int32)
            if label.dtype == tl.int64:
                tl.device_assert(label < 2**31, "bucket ids must be below 2^31")
            largest = tl.maximum(largest, tl.max(tl.where(kept, bucket, 0)))
        ahead = count + tl.cumsum(kept.to(tl.int32), 0)
        entry = tl.where(kept, bucket.to(tl.int64) << POSITION_BITS, DROPPED) | token
        slot = tl.where(kept, ahead - 1, tokens - 1 - (token - ahead))
        tl.store(entries_ptr + slot, entry, token < tokens)
        count += tl.sum(kept.to(tl.int32))
    return count, largest


@triton.jit
def _digits(
    source_ptr: tl.tensor, slot: tl.tensor, count: tl.tensor, shift: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load entries, with their digit and a 1 in that digit's field."""
    entry = tl.load(source_ptr + slot, slot < count, 0)
    digit = (entry >> shift).to(tl.int32) & 3
    return entry, digit, (slot < count).to(tl.int64) << (16 * digit)


@triton.jit
def _field(counters: tl.tensor, digit: tl.tensor) -> tl.tensor:
    return (counters >> (16 * digit)).to(tl.int32) & 0xFFFF


@triton.jit
def _radix_pass(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    tl.debug_barrier()
    all_digits, totals = tl.arange(0, 4), tl.zeros([4], tl.int32)
    for first in range(0, count, CHUNK):
        _entry, _digit, ones = _digits(source_ptr, first + tl.arange(0, CHUNK), count, shift)
        totals += _field(tl.sum(ones), all_digits)
    starts = tl.cumsum(totals, 0) - totals
    for first in range(0, count, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        entry, digit, counters = _digits(source_ptr, slot, count, shift)
        place = _field(tl.cumsum(counters, 0), digit) - 1
        for value in tl.static_range(4):
            place += tl.where(digit == value, tl.sum(tl.where(all_digits == value, starts, 0)), 0)
        tl.store(target_ptr + place, entry, slot < count)
        starts += _field(tl.sum(counters), all_digits)


@triton.jit(
    debug=True,  # without which the assertion is left out
    do_not_specialize=["sequences", "tokens", "heads", "kv_heads"],
)
def sort_kernel(
    q_labels_ptr: tl.tensor,
    k_labels_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    order_ptr: tl.tensor,
    spare_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // (heads + kv_heads), row % (heads + kv_heads)
    real = tokens if offsets_ptr is None else tl.minimum(tl.load(offsets_ptr + sequences), tokens)
    are_masks: tl.constexpr = spare_ptr is None
    order_ptr += row * tokens
    if head < heads:
        q_labels_ptr += batch * tokens * heads + head
        count, largest = _keep_in_front(
            q_labels_ptr, heads, order_ptr, tokens, real, are_masks, CHUNK
        )
    else:
        k_labels_ptr += batch * tokens * kv_heads + head - heads
        count, largest = _keep_in_front(
            k_labels_ptr, kv_heads, order_ptr, tokens, real, are_masks, CHUNK
        )
    tl.store(counts_ptr + row, count)
    if not are_masks:
        shift = POSITION_BITS + 0 * count
        while largest > 0:  # a round is two passes, which leaves the entries where they were
            _radix_pass(order_ptr, spare_ptr + row * tokens, count, shift, CHUNK)
            _radix_pass(spare_ptr + row * tokens, order_ptr, count, shift + 2, CHUNK)
            largest, shift = largest >> 4, shift + 4


def sort(
    q_labels: Tensor, k_labels: Tensor, offsets: Tensor | None, are_masks: bool
) -> tuple[Tensor, Tensor]:
    """Launch the sort. See `reference.sort`."""
    (batch, tokens, heads), kv_heads = q_labels.shape, k_labels.shape[2]
    order = q_labels.new_empty(batch, heads + kv_heads, tokens, dtype=torch.int64)
    counts = order.new_empty(batch, heads + kv_heads, dtype=torch.int32)
    sort_kernel[(counts.numel(),)](
        q_labels_ptr=q_labels.contiguous(),
        k_labels_ptr=k_labels.contiguous(),
        offsets_ptr=offsets,
        order_ptr=order,
        spare_ptr=None if are_masks else torch.empty_like(order),
        counts_ptr=counts,
        sequences=0 if offsets is None else len(offsets) - 1,
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        CHUNK=config.SORT_CHUNK,
        num_warps=config.SORT_WARPS,
        maxnreg=config.SORT_REGISTERS,
        sanitize_overflow=False,
        enable_fp_fusion=True,
    )
    return order, counts
