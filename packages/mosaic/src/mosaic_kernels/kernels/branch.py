"""One branch on its own: selected blocks, or windows."""

from typing import Any, cast

import torch
from torch import Tensor

from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable
from ..grids import AS_GIVEN, Orders, arranged
from . import config
from .attention_backward import accumulate
from .attention_forward import attend
from .blend import blend
from .gradients import write_gradients
from .invert import Inverse, invert
from .lists import distinct_blocks
from .prepare import Softmax
from .quantize import quantize


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
    orders: Orders = AS_GIVEN,
    fp8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    if keep is not None:  # a masked key's score is replaced, but its value is multiplied
        k, v = blend(k, None, None, keep) if fp8 else k, blend(v, None, None, keep)
    if not fp8:
        k, v = arranged(k, orders.keys), arranged(v, orders.keys)
    q, k, v = map(addressable, (q, k, v))
    keep, order = arranged(keep, orders.keys), orders.queries
    arguments = q, k, v, out, lse, scoring
    if block_indices is None:
        attend(*arguments, window=block_size, keep=keep, order=order)
        return out, lse, q.new_empty(0, dtype=torch.int32)
    quantized = quantize(k, v, block_size, keep, orders.keys) if fp8 else None
    lists = distinct_blocks(block_indices, ceil_div(k.shape[1], block_size))
    attend(*arguments, block_size=block_size, lists=lists, keep=keep, order=order, fp8=quantized)
    return out, lse, cast(Tensor, lists.blocks)


Slab = tuple[slice, ...]  # an index into the batch, the tokens and the heads. The whole is ()


def _slabs(q: Tensor, k: Tensor, keys_seen: int) -> list[tuple[Slab, ...]]:
    """Index q and k a few groups of heads at a time, so that their fp32 sums stay small."""
    (batch, tokens, heads, _), kv_heads = q.shape, k.shape[2]
    ratio = heads // kv_heads
    groups = ceil_div(config.SLAB_PAIRS, ratio * tokens * min(max(keys_seen, 1), k.shape[1]))
    # A deterministic backward's programs are too few and long for slabs.
    if groups >= batch * kv_heads or torch.are_deterministic_algorithms_enabled():
        return [((), ())]
    rows, groups = ceil_div(groups, kv_heads), min(groups, kv_heads)
    return [
        tuple(
            (slice(row, row + rows), slice(None), slice(first * n, (first + groups) * n))
            for n in (ratio, 1)
        )
        for row in range(0, batch, rows)
        for first in range(0, kv_heads, groups)
    ]


def _cut(slab: Slab, *tensors: Any) -> Any:
    return [x if x is None else x[slab] for x in tensors] if slab else tensors


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lists: Tensor | None,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
    orders: Orders = AS_GIVEN,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`."""
    of_queries = grad_out, grad_lse, q, out, lse
    grad_out, grad_lse, q, out, lse = (arranged(x, orders.queries) for x in of_queries)
    k, v, keep = (arranged(x, orders.keys) for x in (k, v, keep))
    grad_out, q, k, v, out = map(addressable, (grad_out, q, k, v, out))
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
    lse, grad_lse = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous()
    key_blocks = ceil_div(k.shape[1], block_size)
    inverse = None if lists is None else invert(lists.contiguous(), key_blocks, config.stretches(q))
    for of_q, of_kv in _slabs(q, k, block_size * (1 if lists is None else lists.shape[3])):
        own_scoring = scoring
        if of_q:
            own_scoring = scoring._replace(first_head=scoring.first_head + of_q[2].start)
        source, (kept,) = Softmax(*_cut(of_q, grad_out, grad_lse, out, lse)), _cut(of_q[:1], keep)
        (own_q,), (own_k, own_v) = _cut(of_q, q), _cut(of_kv, k, v)
        inputs = source.grad_out, source, own_q, own_k, own_v, own_scoring
        grads, whole = (*_cut(of_q, grad_q), *_cut(of_kv, grad_k, grad_v)), None
        if inverse is None:
            sums = accumulate(*inputs, window=block_size, keep=kept)
        else:
            (own_lists,), (tables,) = _cut(of_kv, inverse.lists), _cut(of_kv[::2], inverse.tables)
            own, direct = Inverse(own_lists, tables, inverse.parts), None
            if q.shape[2] == k.shape[2]:
                direct, whole = (grads[1], grads[2], orders.keys), tables
            sums = accumulate(*inputs, block_size=block_size, inverse=own, keep=kept, grads=direct)
        size = None if whole is None else block_size
        write_gradients(sums, grads, scoring.scale, orders, block_size=size, tables=whole)
        del sums  # so that the next slab's can take their memory
    return grad_q, grad_k, grad_v
