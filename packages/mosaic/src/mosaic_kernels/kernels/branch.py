"""One branch on its own: selected blocks, or windows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._shared.runtime.sizes import ceil_div
from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable
from . import config
from .attention_backward import accumulate
from .attention_forward import attend
from .gradients import write_gradients
from .invert import Inverse, invert
from .lists import distinct_blocks
from .prepare import Softmax


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scoring: Scoring,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    q, k, v = map(addressable, (q, k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    if block_indices is None:
        attend(q, k, v, out, lse, scoring, window=block_size, keep=keep)
        return out, lse, q.new_empty(0, dtype=torch.int32)
    lists, counts = distinct_blocks(block_indices)
    attend(
        q,
        k,
        v,
        out,
        lse,
        scoring,
        block_size=block_size,
        lists=(lists, counts),
        keep=keep,
    )
    return out, lse, lists


def _slabs(q: Tensor, k: Tensor, keys_seen: int) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Index q and k a few groups of heads at a time, so that their fp32 sums stay small."""
    (batch, tokens, heads, _), kv_heads = q.shape, k.shape[2]
    ratio = heads // kv_heads
    groups = ceil_div(config.SLAB_PAIRS, ratio * tokens * min(max(keys_seen, 1), tokens))
    if torch.are_deterministic_algorithms_enabled():  # its programs are too few and long for slabs
        groups = batch * kv_heads
    rows, groups = ceil_div(groups, kv_heads), min(groups, kv_heads)
    for row in range(0, batch, rows):
        own = slice(row, row + rows), slice(None)
        for first in range(0, kv_heads, groups):
            yield tuple((*own, slice(first * n, (first + groups) * n)) for n in (ratio, 1))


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
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`."""
    grad_out, q, k, v, out = map(addressable, (grad_out, q, k, v, out))
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
    lse, grad_lse = lse.contiguous(), None if grad_lse is None else grad_lse.contiguous()
    inverse = None if lists is None else invert(lists.contiguous())
    for of_q, of_kv in _slabs(q, k, block_size * (1 if lists is None else lists.shape[3])):
        upstream = grad_out[of_q], None if grad_lse is None else grad_lse[of_q]
        own_scoring = scoring._replace(first_head=scoring.first_head + of_q[2].start)
        source = Softmax(*upstream, out[of_q], lse[of_q])
        inputs = upstream[0], source, q[of_q], k[of_kv], v[of_kv], own_scoring
        kept = None if keep is None else keep[of_q[0]]
        if inverse is None:
            sums = accumulate(*inputs, window=block_size, keep=kept)
        else:
            own = Inverse(inverse.lists[of_kv], inverse.tables[of_kv[::2]], inverse.parts)
            sums = accumulate(*inputs, block_size=block_size, inverse=own, keep=kept)
        write_gradients(sums, (grad_q[of_q], grad_k[of_kv], grad_v[of_kv]), scoring.scale)
        del sums  # so that the next slab's can take their memory
    return grad_q, grad_k, grad_v
