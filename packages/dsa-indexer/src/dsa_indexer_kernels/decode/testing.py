"""Inputs and the check of a selection, shared by the tests and the benchmark."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shared.dev.testing import nan_filled_buffers
from .._shared.runtime.sizes import ceil_div
from ..ops import quantize_fp8
from ..reference import dense_scores, rotated_size
from ..testing import make_inputs as make_packed
from . import reference
from .ops import indexer_topk_decode, write_keys


class Inputs(NamedTuple):
    q: Tensor
    weights: Tensor
    cache: Tensor
    page_table: Tensor
    lengths: Tensor


def make_inputs(
    lengths: Sequence[int],
    heads: int = 64,
    dim: int = 128,
    *,
    fp8: bool = True,
    page_size: int = 64,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Inputs:
    """A request of each length, on shuffled pages. Slots that no request fills hold NaN."""
    requests, pages = len(lengths), ceil_div(max(lengths, default=0), page_size)
    q, weights, k = make_packed(requests, heads, dim, keys=sum(lengths), dtype=dtype, device=device)
    shape = requests * pages + 1, page_size
    if fp8:
        cache = q.new_full(
            (*shape, rotated_size(dim) + reference.SCALE_BYTES), 255, dtype=torch.uint8
        )
    else:
        cache = q.new_full((*shape, dim), torch.nan)
    table = torch.randperm(len(cache), dtype=torch.int32, device=device)[1:].view(requests, pages)
    slots = (table[..., None] * page_size + torch.arange(page_size, device=device)).flatten(1)
    counts = table.new_tensor(lengths)
    write_keys(cache, k, slots[torch.arange(slots.shape[1], device=device) < counts[:, None]])
    return Inputs(q, weights, cache, table, counts)


def assert_selects_best(
    x: Inputs, topk: int, exact: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """Judge the choice against float64 scores of what the cache holds, and return it.

    A key that was left out may beat a chosen one by the sums' rounding only, which is coarser in
    Hopper's FP8 products. With `exact`, the choice must be that of a stable sort.
    """
    with nan_filled_buffers():
        indices, slots = indexer_topk_decode(*x, topk, **options)
    q, weights, rounding = x.q, x.weights.double(), 1e-5
    if x.cache.dtype == torch.uint8:
        q, q_scale = quantize_fp8(
            q, **{x: options[x] for x in ("scale_fmt", "hadamard") if x in options}
        )
        weights, rounding = weights * q_scale, 1e-3 if q.is_cuda else rounding
    scale = options.get("sm_scale", x.q.shape[2] ** -0.5)
    assert indices.dtype == slots.dtype == torch.int32
    assert indices.shape == slots.shape == (len(q), topk)
    for t, request in enumerate(options.get("requests", torch.arange(len(q))).tolist()):
        table = x.page_table[request] if 0 <= request < len(x.page_table) else x.lengths[:0]
        index, slot = reference.visible_keys(x.cache, table, int(x.lengths[t]))
        count = min(topk, len(index))
        assert (torch.stack([indices[t], slots[t]])[:, count:] == -1).all()
        if count:
            chosen = torch.isin(index, indices[t])
            assert torch.equal(indices[t, :count], index[chosen])
            assert torch.equal(slots[t, :count], slot[chosen])
            k, k_scale = reference.read(x.cache, slot)
            scores = dense_scores(q[t, None].double(), weights[t, None], k.double(), scale)[0]
            scores = scores if k_scale is None else scores * k_scale
            best, order = scores.sort(descending=True, stable=True)
            slack = rounding * scores.abs().max()
            assert (scores[chosen] >= best[count - 1] - slack).all()
            assert (scores[~chosen] <= best[count - 1] + slack).all()
            assert not exact or chosen[order[:count]].all()
    return indices, slots
