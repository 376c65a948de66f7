"""The target, a slab of queries at a time.

    mass    one program a tile of queries and keys: sum its probabilities over the heads
    pick    one program a query: read its slots out of that, and normalise them

Each head has keys of its own, so `mass` streams both sides, and is bound by reading them from L2.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..._shared.runtime.sizes import ceil_div
from ..._shared.scoring import Scoring
from ..._shared.triton_tools.addressing import load_tile, tile_geometry
from ..._shared.triton_tools.scoring import (
    KernelScoring,
    for_kernel,
    pair,
    probabilities,
)
from ...softmax import normalized
from . import config, gather
from .primitives import adjacent_slots, as_batch, load_keys, load_range, log2_lse

_BAND = tl.constexpr(8)  # rows of tiles that advance together, so that they share keys in L2


@triton.jit(do_not_specialize=["slab_start", "slab_end", "tokens", "width", "heads", "kv_heads"])
def mass_kernel(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    ranges_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    slab_start: tl.tensor,
    slab_end: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
) -> None:
    QUERIES: tl.constexpr = q_desc.block_shape[2]
    KEYS: tl.constexpr = k_desc.block_shape[2]
    CHANNELS: tl.constexpr = k_desc.block_shape[3]
    program, columns = tl.program_id(0), width // KEYS
    row = program // (columns * _BAND) * _BAND + program % _BAND
    first, key = slab_start + row * QUERIES, program // _BAND % columns * KEYS
    token = first + tl.arange(0, QUERIES)
    start, end = load_range(ranges_ptr, token, token < slab_end)
    if tl.max(((start < key + KEYS) & (end > key)).to(tl.int32)) == 0:
        return

    mass, lse_ptrs = tl.zeros([QUERIES, KEYS], tl.float32), lse_ptr + token
    for head in range(heads):
        lse = log2_lse(tl.load(lse_ptrs, token < slab_end, 0.0))
        lse_ptrs += tokens
        products = tl.zeros([QUERIES, KEYS], tl.float32)
        for channel in tl.static_range(0, DIM, CHANNELS):
            q = load_tile(q_desc, 0, head, first, channel)  # [QUERIES, CHANNELS]
            k = load_tile(k_desc, 0, head // (heads // kv_heads), key, channel)
            products = tl.dot(q, k.T, products)
        at = pair(scoring, head, end[:, None] - 1, key + tl.arange(0, KEYS)[None, :])
        mass += probabilities(products, lse[:, None], scoring, at)
    rows = mass_ptr + (token - slab_start).to(tl.int64) * columns * KEYS + key
    tl.store(rows[:, None] + tl.arange(0, KEYS)[None, :], mass, (token < slab_end)[:, None])


@triton.jit
def _read(
    mass_ptr: tl.tensor, indices_ptr: tl.tensor, slot: tl.tensor, topk: tl.tensor, seen: tl.tuple
) -> tl.tensor:
    start, end = seen
    if indices_ptr is None:
        key, valid = start + slot, slot < end - start
    else:
        key, valid = load_keys(indices_ptr, slot, topk, start, end)
    return tl.load(mass_ptr + key, valid, 0.0)


@triton.jit(do_not_specialize=["slab_start", "width", "topk", "stride", "normalize"])
def pick_kernel(
    mass_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    target_ptr: tl.tensor,
    slab_start: tl.tensor,
    width: tl.tensor,
    topk: tl.tensor,
    stride: tl.tensor,
    normalize: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token, mass_ptr = slab_start + row, mass_ptr + row * width
    seen = load_range(ranges_ptr, token, True)
    if indices_ptr is not None:
        indices_ptr += token * stride
    sums = tl.zeros([RUN], tl.float32)
    for first in range(0, topk * normalize, RUN):
        sums += _read(mass_ptr, indices_ptr, first + tl.arange(0, RUN), topk, seen)
    total = tl.sum(sums)
    total = tl.where(total == 0, 1.0, total)
    for first in range(0, topk, RUN):
        slot = first + tl.arange(0, RUN)
        mass = _read(mass_ptr, indices_ptr, slot, topk, seen)
        tl.store(target_ptr + token * topk + slot, mass / total, slot < topk)


def _describe(x: Tensor, rows: int, channels: int) -> TensorDescriptor:
    x = as_batch(x)
    shape, strides, _ = tile_geometry(x, rows)
    return TensorDescriptor(x, shape, strides, [1, 1, rows, channels])


def target(
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
    key_ranges: Tensor,
    lse: Tensor,
    scoring: Scoring,
    normalize: bool,
) -> Tensor:
    """Launch the target. See `reference.target`."""
    if indices is not None and config.gathers(q, k, indices):
        result = gather.mass(q, k, indices, key_ranges, lse, scoring)
        return normalized(result) if normalize else result
    (tokens, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    tiles, key_ranges, by_head = (
        config.target_config(dim),
        key_ranges.contiguous(),
        lse.T.contiguous(),
    )
    indices = None if indices is None else adjacent_slots(indices)
    columns = ceil_div(keys, tiles.keys)
    slabs = list(config.slabs(tokens, 4 * columns * tiles.keys))
    mass = lse.new_empty(len(slabs[0]), columns * tiles.keys)
    result = lse.new_empty(tokens, keys if indices is None else indices.shape[1])
    descs = _describe(q, tiles.queries, tiles.channels), _describe(k, tiles.keys, tiles.channels)
    for slab in slabs:
        mass_kernel[(ceil_div(len(slab), tiles.queries * _BAND.value) * _BAND.value * columns,)](
            *descs,
            ranges_ptr=key_ranges,
            lse_ptr=by_head,
            mass_ptr=mass,
            slab_start=slab.start,
            slab_end=slab.stop,
            tokens=tokens,
            width=mass.shape[1],
            heads=heads,
            kv_heads=kv_heads,
            scoring=for_kernel(scoring),
            DIM=dim,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            enable_fp_fusion=True,  # Triton 3.10 turns it off by default
        )
        pick_kernel[(len(slab),)](
            mass_ptr=mass,
            indices_ptr=indices,
            ranges_ptr=key_ranges,
            target_ptr=result,
            slab_start=slab.start,
            width=mass.shape[1],
            topk=result.shape[1],
            stride=0 if indices is None else indices.stride(0),
            normalize=int(normalize),
            RUN=config.RUN,
            num_warps=8,
        )
    return result
