"""Inputs and the accuracy check, shared by the tests and the benchmark."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import maths
from .._shared.accuracy import assert_accurate
from .._shared.dev.testing import nan_filled_buffers
from .._shared.scoring import Scoring
from . import reference
from .ops import sparse_mla_decode


class Inputs(NamedTuple):
    q: Tensor
    cache: Tensor
    slots: Tensor
    indices: Tensor
    lengths: Tensor


def make_inputs(
    tokens: int,
    heads: int,
    topk: int,
    dim: int = 576,
    *,
    fp8: bool = True,
    page_size: int = 64,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Inputs:
    """Random queries and distinct slots. The cache's first page, which none names, holds NaN."""
    q = torch.randn(tokens, heads, dim, dtype=dtype, device=device)
    kv = torch.randn((2 * topk // page_size + 2) * page_size, dim, dtype=dtype, device=device)
    kv[:, 128:256] *= 3  # so that the scales differ
    rows = reference.pack(kv) if fp8 else kv
    rows[:page_size] = 255 if fp8 else torch.nan
    slots = torch.rand(tokens, len(kv) - page_size, device=device).argsort()[:, :topk] + page_size
    lengths = len(kv) + torch.arange(tokens, device=device)
    return Inputs(q, rows.unflatten(0, (-1, page_size)), slots.int(), slots.clone(), lengths)


def assert_matches_definition(x: Inputs, **options: Any) -> tuple[Tensor, Tensor]:
    """Hold `out` and `lse` to the accuracy rule, and return them."""
    with nan_filled_buffers():
        results = sparse_mla_decode(*x, **options)
    scoring = Scoring.of(maths, options.get("sm_scale", x.q.shape[2] ** -0.5), x.q.shape[1])
    positions = torch.cat([x.indices, x.lengths[:, None] - 1], 1)
    others = x.cache, x.slots, options.get("sink"), options.get("dim_v", 512), scoring, positions
    exact, baseline = (reference.gathered_attention(q, *others) for q in (x.q.double(), x.q))
    for name, result, ref, low in zip(("out", "lse"), results, exact, baseline, strict=True):
        assert_accurate(result, ref, low, name)
    return results
