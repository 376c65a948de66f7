"""The target over each group's union of keys, a slab of queries at a time.

One program owns a group, and every few tiles of its list. It sums a tile's probabilities over all
heads, `MEMBERS` heads of each query at a time. Each KV head has queries and keys of its own, so it
streams both sides, and is bound by reading them from L2. `pick` then reads each query's slots out.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...._shared.runtime.sizes import ceil_div
from ...._shared.scoring import Scoring
from ...._shared.triton_tools.addressing import View, row_pointers
from ...._shared.triton_tools.scoring import KernelScoring, for_kernel, pair, probabilities
from .. import config
from ..pick import pick
from ..primitives import load_range, log2_lse, view_of
from .lists import Union, unions


@triton.jit
def _add_products(
    rows: tl.tuple, first: tl.tensor, products: tl.tensor, DIM: tl.constexpr, TILES: tl.constexpr
) -> tl.tensor:
    """Add q·k over some channels, from `first` on."""
    channel = first + tl.arange(0, TILES.channels)[None, :]
    k = tl.load(rows[1][:, None] + channel, channel < DIM, 0.0)  # [keys, channels]
    return tl.dot(tl.load(rows[0][:, None] + channel, channel < DIM, 0.0), k.T, products)


@triton.jit
def _products(rows: tl.tuple, DIM: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    """q·k, given pointers to the rows of both."""
    products = tl.zeros([rows[0].shape[0], rows[1].shape[0]], tl.float32)
    if TILES.prefetches == "channels":  # Triton pipelines the innermost loop that remains
        for channel in range(0, DIM, TILES.channels):
            products = _add_products(rows, channel, products, DIM, TILES)
    else:
        for channel in tl.static_range(0, DIM, tl.constexpr(TILES.channels)):
            products = _add_products(rows, channel, products, DIM, TILES)
    return products


@triton.jit(
    do_not_specialize=[
        "lists_start",
        "slab_start",
        "slab_end",
        "capacity",
        "queries",
        "shares",
        "heads",
        "kv_heads",
    ]
)
def union_mass_kernel(
    q: View,
    k: View,
    union: Union,
    lse_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    lists_start: tl.tensor,  # the first query of `union`
    slab_start: tl.tensor,  # and of `mass`
    slab_end: tl.tensor,
    capacity: tl.tensor,
    queries: tl.tensor,
    shares: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scoring: KernelScoring,
    DIM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    MEMBERS: tl.constexpr = TILES.members
    REUSE: tl.constexpr = TILES.reuse
    QUERIES: tl.constexpr = ROWS // MEMBERS
    TOGETHER: tl.constexpr = min(MEMBERS, 2)
    first, ratio = slab_start + tl.program_id(0) // shares * queries, heads // kv_heads
    group = (first - lists_start) // queries
    queries, parts = tl.minimum(queries, slab_end - first), tl.cdiv(ratio, MEMBERS)
    # A thread holds rows r and r + 8. They get two heads of one query, which it sums `TOGETHER`
    # with no shuffle. Spare rows repeat a query or a head that exists.
    row, query = tl.arange(0, TILES.rows), tl.arange(0, QUERIES)[:, None]
    row = row // 16 * 16 + row % 8 * 2 + row // 8 % 2
    token = first + tl.minimum(row // MEMBERS, queries - 1)
    end = load_range(union.key_ranges, token, True)[1]
    keys_ptr, slot = union.keys + group.to(tl.int64) * capacity, tl.arange(0, TILES.keys)
    mass_ptr += (first - slab_start + query).to(tl.int64) * (capacity // TILES.keys) * TILES.keys

    share, count = tl.program_id(0) % shares, tl.load(union.counts + group)
    for at in tl.range(share * KEYS, count, shares * KEYS, flatten=TILES.prefetches == "tiles"):
        key = tl.load(keys_ptr + at + slot)
        mass = tl.zeros([ROWS // TOGETHER, KEYS], tl.float32)
        for item in range(0, kv_heads * parts, REUSE):
            for part in tl.static_range(REUSE):  # Triton merges their loads of the keys
                kv_head, member = item // parts, (item % parts + part) * MEMBERS + row % MEMBERS
                head = kv_head * ratio + tl.minimum(member, ratio - 1)
                lse_ptrs = lse_ptr + token.to(tl.int64) * heads + head
                lse = tl.load(lse_ptrs, member < ratio, float("inf"))
                q_rows = row_pointers(q, 0 * heads, token, head)
                products = _products((q_rows, row_pointers(k, 0 * heads, key, kv_head)), DIM, TILES)
                where = pair(scoring, head[:, None], end[:, None] - 1, key[None, :])
                p = probabilities(products, log2_lse(lse)[:, None], scoring, where)
                p = p.reshape(ROWS // 16, 2, 8, KEYS).permute(0, 2, 1, 3)
                mass += tl.sum(p.reshape(ROWS // TOGETHER, TOGETHER, KEYS), 1)
        summed = tl.sum(mass.reshape(QUERIES, MEMBERS // TOGETHER, KEYS), 1)
        tl.store(mass_ptr + tl.multiple_of(at, 16) + slot[None, :], summed, query < queries)


def target(
    q: Tensor,
    k: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    lse: Tensor,
    scoring: Scoring,
    normalize: bool,
) -> Tensor:
    """Launch the target. See `reference.target`."""
    (tokens, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    tiles = config.union_target_config(dim, heads, kv_heads)
    queries = config.group_size(tokens * config.target_shares(tokens), tiles.rows // tiles.members)
    inputs = {"q": view_of(q), "k": view_of(k), "lse_ptr": lse.contiguous()}
    result = lse.new_empty(indices.shape)
    for listed, union in unions(indices, key_ranges, keys, queries, tiles.keys, for_target=True):
        capacity = union.keys.shape[1]
        # At 128k keys, the usual scratch would hold too few queries to fill the GPU.
        for part in config.slabs(len(listed), 4 * capacity, queries, wanted=result.nbytes):
            slab, groups = listed[part.start : part.stop], ceil_div(len(part), queries)
            mass, shares = lse.new_empty(len(slab), capacity), config.target_shares(groups)
            union_mass_kernel[(groups * shares,)](
                **inputs,
                union=union,
                mass_ptr=mass,
                lists_start=listed.start,
                slab_start=slab.start,
                slab_end=slab.stop,
                capacity=capacity,
                queries=queries,
                shares=shares,
                heads=heads,
                kv_heads=kv_heads,
                scoring=for_kernel(scoring),
                DIM=dim,
                TILES=tiles,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
                enable_fp_fusion=True,
            )
            places = union.words[part.start // queries :]
            pick(mass, indices, key_ranges, slab, normalize, result, places, queries)
            del mass
    return result
