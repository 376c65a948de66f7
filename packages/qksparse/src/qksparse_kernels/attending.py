"""From checked inputs to the operators: which of them serves a call, with or without a cache."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import library
from ._shared.runtime.dispatch import runs_triton
from .cache import QKSparseCache

FEW_QUERIES = 16  # up to this many gather their keys, which then need no sorting


def _as_int32(labels: Tensor, are_masks: bool) -> Tensor:
    if are_masks:
        return (labels != 0).int() - 1
    return (labels.clamp(min=-1) if labels.dtype == torch.int64 else labels).int()


class Call(NamedTuple):
    """What either op was given."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_labels: Tensor
    k_labels: Tensor
    are_masks: bool
    allow_self: bool
    scale: float
    parameters: list[float]
    offsets: Tensor | None
    positions: Tensor | None = None  # `[B,T,Hkv]`, for keys that come from a cache's slots

    def with_buckets(self) -> "Call":
        """The same call, with int32 buckets for labels."""
        q, k = (_as_int32(x, self.are_masks) for x in (self.q_labels, self.k_labels))
        return self._replace(q_labels=q, k_labels=k, are_masks=False)

    @property
    def decodes(self) -> bool:
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in self[:3])
        return self.q.shape[1] <= FEW_QUERIES and not learns


def attend(x: Call) -> Tensor:
    """Attend to the call's own keys. If they outnumber the queries, those are the last tokens."""
    tokens, earlier = x.q.shape[1], x.k.shape[1] - x.q.shape[1]
    if earlier and x.decodes:
        x, first = x.with_buckets(), earlier + int(x.allow_self)
        ends = torch.arange(first, first + tokens, dtype=torch.int32, device=x.q.device)
        return library.decode(
            *x[:5], ends[:, None].expand_as(x.k_labels[:, earlier:]), x.scale, x.parameters
        )
    long_runs = x.are_masks and x.offsets is None
    if earlier:  # the earlier tokens get queries that are dropped
        x = x.with_buckets()
        q_labels = F.pad(x.q_labels, (0, 0, earlier, 0), value=-1)
        x = x._replace(q=F.pad(x.q, (0, 0, 0, 0, earlier, 0)), q_labels=q_labels)
    order, counts = library.sort(x.q_labels, x.k_labels, x.offsets, x.are_masks)
    options = x.allow_self, x.scale, long_runs, x.parameters, x.positions
    keeps_sorted = not long_runs and runs_triton(x.q)  # see `kernels/backward.py`
    forward = library.forward_and_keys if keeps_sorted else library.forward
    out = forward(*x[:3], order, counts, x.offsets, *options)[0]
    return out[:, earlier:].contiguous() if earlier else out


def attend_and_append(call: Call, cache: QKSparseCache, layer_idx: int) -> Tensor:
    """Attend to a cache's keys and the call's own, which then join them."""
    x, layer = call.with_buckets(), cache.layer_for(layer_idx, call.k)
    if layer is not None and x.decodes:
        ends = cache.append(layer_idx, x.k, x.v, x.k_labels)
        ends = ends if x.allow_self else ends - (x.k_labels >= 0).int()
        k, v, buckets, positions = layer.by_slot()
        options = x.scale, x.parameters, positions, layer.lengths
        return library.decode(x.q, k, v, x.q_labels, buckets, ends, *options)
    if layer is not None:
        k, v, buckets, positions = layer.by_slot()
        new = layer.lengths[:, None, None] + torch.ones_like(x.k_labels).cumsum(1).int() - 1
        buckets = buckets.where(layer.in_use().mT, -1)
        pairs = (k, x.k), (v, x.v), (buckets, x.k_labels), (positions, new)
        k, v, buckets, positions = (torch.cat(pair, 1) for pair in pairs)
        call = x._replace(k=k, v=v, k_labels=buckets, positions=positions)
    out = attend(call)
    cache.append(layer_idx, x.k, x.v, x.k_labels)
    return out
