"""Inputs and accuracy checks, shared by the tests and the benchmark."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from ._shared.accuracy import assert_accurate
from ._shared.checks import precise_dtype
from ._shared.dev.testing import nan_filled_buffers, output_and_gradients
from ._shared.offsets import key_rows, prepare_key_ranges
from .ops import indexer_kl_loss, indexer_topk


def make_inputs(
    tokens: int,
    heads: int,
    dim: int,
    *,
    keys: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> list[Tensor]:
    """Random q, weights and k. The weights are in fp32, at the size that the layer gives."""
    shapes = (tokens, heads, dim), (tokens if keys is None else keys, dim)
    q, k = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    weights = torch.randn(tokens, heads, dtype=precise_dtype(dtype), device=device)
    return [q, weights * heads**-0.5, k]


def random_target(indices: Tensor) -> Tensor:
    """A peaked distribution over each row's slots that are not negative."""
    return F.normalize(torch.rand(indices.shape, device=indices.device) ** 4 * (indices >= 0), 1)


def _rows(inputs: Sequence[Tensor], indices: Tensor, options: dict[str, Any]) -> Tensor:
    q, _, k = inputs
    ranges = prepare_key_ranges(
        len(q), len(k), q.device, options.get("offsets"), options.get("key_ranges")
    )
    return key_rows(indices, ranges, len(k))


def assert_selects_best(
    inputs: Sequence[Tensor], topk: int, exact: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """Judge `indexer_topk`'s choice against float64 scores, then its probabilities given that.

    A key that was left out may beat a chosen one by fp32's rounding only. With `exact`, for
    inputs whose scores fp32 holds exactly, the choice must be that of a stable sort.
    """
    q, weights, k = inputs
    with nan_filled_buffers():
        indices, probs = indexer_topk(q, weights, k, topk, **options)
    scale = options.get("sm_scale", q.shape[2] ** -0.5)
    every = _rows(inputs, torch.arange(len(k), device=q.device)[None], options)
    rows = _rows(inputs, indices, options)
    counts = (every < len(k)).sum(1, keepdim=True).clamp_max(topk)
    valid = torch.arange(topk, device=q.device) < counts
    assert indices.dtype == torch.int32
    assert torch.equal(rows < len(k), valid)
    assert (indices[~valid] == -1).all()
    ordered = indices.sort().values
    assert ((ordered.diff() > 0) | (ordered[:, 1:] < 0)).all(), "an index is repeated"

    def scores_at(rows: Tensor, q: Tensor, k: Tensor) -> Tensor:
        scores = reference.dense_scores(q, weights, k, scale)
        return F.pad(scores, (0, 1), value=-math.inf).gather(1, rows)

    chosen = scores_at(rows, q.double(), k.double())
    best, order = scores_at(every, q.double(), k.double()).sort(descending=True, stable=True)
    best, order = (F.pad(x, (0, topk))[:, :topk] for x in (best, order))
    if exact:
        assert torch.equal(ordered, order.masked_fill(~valid, -1).sort().values.int())
    size = best[valid].abs().max().item() if valid.any() else 0
    ranked = chosen.sort(descending=True).values
    torch.testing.assert_close(ranked[valid], best[valid], rtol=0, atol=1e-5 * size)
    expected, baseline = (
        x.softmax(-1).masked_fill(~valid, 0) for x in (chosen, scores_at(rows, q, k))
    )
    assert_accurate(probs, expected, baseline, "probs", atol=1e-6)
    return indices, probs


def assert_loss_matches_definition(
    inputs: Sequence[Tensor],
    indices: Tensor,
    target: Tensor,
    probs: Tensor | None = None,
    **options: Any,
) -> list[Tensor]:
    """Hold each query's loss, and the gradients, to the accuracy rule. Return them."""
    scale = options.get("sm_scale", inputs[0].shape[2] ** -0.5)
    rows = _rows(inputs, indices, options)
    grad = torch.linspace(0.5, 3, len(indices), device=indices.device)

    def ours(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
        return indexer_kl_loss(
            q, weights, k, indices, target, reduction="none", probs=probs, **options
        )

    def definition(q: Tensor, weights: Tensor, k: Tensor) -> Tensor:
        return reference.dense_kl(q, weights, k, rows, target, scale)

    with nan_filled_buffers():
        results = output_and_gradients(ours, inputs, grad)
    exact = output_and_gradients(definition, [x.double() for x in inputs], grad)
    baseline = output_and_gradients(definition, inputs, grad)
    names = "loss", "grad_q", "grad_weights", "grad_k"
    for name, x, ref, low in zip(names, results, exact, baseline, strict=True):
        assert_accurate(x, ref, low, name, atol=1e-6)  # a softmax over one key cancels to zero
    return results
