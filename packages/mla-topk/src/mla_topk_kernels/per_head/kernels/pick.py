"""The target's last step. One program reads a query's slots from its mass, and normalises them."""

import triton
import triton.language as tl
from torch import Tensor

from . import config
from .primitives import adjacent_slots, load_keys, load_range


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    """Of uint32. libdevice's `popc` does not run in the interpreter."""
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _place(places_ptr: tl.tensor, key: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """A key's place in its list, which is the number of listed keys below it.

    An int64 serves 32 keys, so that these gathers hit L1. Its low half marks which of them are
    listed, and its high half counts the listed keys below them all.
    """
    entry = tl.load(places_ptr + (key >> 5), valid, 0)
    below = entry.to(tl.uint32) & ~(-1 << (key & 31)).to(tl.uint32)
    return (entry >> 32).to(tl.int32) + _count_bits(below)


@triton.jit
def _read(
    row: tl.tuple, indices_ptr: tl.tensor, slot: tl.tensor, topk: tl.tensor, places_ptr: tl.tensor
) -> tl.tensor:
    mass_ptr, start, end = row
    if indices_ptr is None:
        key, valid = start + slot, slot < end - start
    else:
        key, valid = load_keys(indices_ptr, slot, topk, start, end)
    if places_ptr is not None:
        key = _place(places_ptr, key, valid)
    return tl.load(mass_ptr + key, valid, 0.0)


@triton.jit(
    do_not_specialize=["slab_start", "width", "topk", "stride", "normalize", "queries", "words"]
)
def pick_kernel(
    mass_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    places_ptr: tl.tensor,
    target_ptr: tl.tensor,
    slab_start: tl.tensor,
    width: tl.tensor,
    topk: tl.tensor,
    stride: tl.tensor,
    normalize: tl.tensor,
    queries: tl.tensor,
    words: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    token = slab_start + number
    start, end = load_range(ranges_ptr, token, True)
    row, slot = (mass_ptr + number * width, start, end), tl.arange(0, RUN)
    if indices_ptr is not None:
        indices_ptr += token * stride
    if places_ptr is not None:
        places_ptr += number // queries * words
    leading = _read(row, indices_ptr, slot, topk, places_ptr)  # mostly the whole row
    sums = leading
    for first in range(RUN, topk * normalize, RUN):
        sums += _read(row, indices_ptr, first + slot, topk, places_ptr)
    total = tl.sum(sums)
    total = tl.where((total == 0) | (normalize == 0), 1.0, total)
    tl.store(target_ptr + token * topk + slot, leading / total, slot < topk)
    for first in range(RUN, topk, RUN):
        mass = _read(row, indices_ptr, first + slot, topk, places_ptr)
        tl.store(target_ptr + token * topk + first + slot, mass / total, first + slot < topk)


def pick(
    mass: Tensor,
    indices: Tensor | None,
    key_ranges: Tensor,
    slab: range,
    normalize: bool,
    target: Tensor,
    places: Tensor | None = None,
    queries: int = 1,
) -> None:
    """Fill a slab's rows of `target`. `mass` has a column for each key.

    Given `places`, it has one for each listed key. Each group of `queries` then has a row of those.
    """
    indices = None if indices is None else adjacent_slots(indices)
    pick_kernel[(len(slab),)](
        mass_ptr=mass,
        indices_ptr=indices,
        ranges_ptr=key_ranges.contiguous(),
        places_ptr=places,
        target_ptr=target,
        slab_start=slab.start,
        width=mass.shape[1],
        topk=target.shape[1],
        stride=0 if indices is None else indices.stride(0),
        normalize=int(normalize),
        queries=queries,
        words=0 if places is None else places.shape[1],
        RUN=config.RUN,
        num_warps=config.PICK_WARPS,
        enable_fp_fusion=True,
    )
