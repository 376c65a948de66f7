"""Inputs and the accuracy check, shared by the tests and the benchmark."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shared.accuracy import assert_accurate
from .._shared.checks import precise_dtype
from .._shared.dev.testing import nan_filled_buffers, random_indices, sdpa_gradients
from .._shared.offsets import key_rows, prepare_key_ranges
from ..softmax import chosen_keys
from . import reference
from .ops import attention_target, sparse_mla


class Inputs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    grad_out: Tensor
    grad_lse: Tensor


def make_inputs(
    tokens: int,
    heads: int,
    topk: int,
    dim: int = 576,
    dim_v: int = 512,
    *,
    keys: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
) -> Inputs:
    """Random inputs for the last `tokens` queries of a causal sequence of `keys` (default all)."""
    keys = tokens if keys is None else keys
    shapes = (tokens, heads, dim), (keys, dim), (tokens, heads, dim_v)
    q, kv, grad_out = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    indices = random_indices(torch.arange(keys - tokens, keys, device=device) + 1, topk)
    grad_lse = torch.randn(tokens, heads, dtype=precise_dtype(dtype), device=device)
    return Inputs(q, kv, indices, grad_out, grad_lse)


def results_of(
    op: Callable[..., tuple[Tensor, Tensor]], x: Inputs, *others: Tensor
) -> list[Tensor]:
    """Return `op(q, kv, *others)`'s out and lse, then the gradient of each argument."""
    leaves = [t.detach().requires_grad_() for t in (x.q, x.kv, *others)]
    out, lse = op(*leaves)
    upstream = x.grad_out.to(out.dtype), x.grad_lse.to(lse.dtype)
    return [out.detach(), lse.detach(), *torch.autograd.grad((out, lse), leaves, upstream)]


def assert_matches_definition(
    x: Inputs, sink: Tensor | None = None, atol: float = 0.0, fused: bool = False, **options: Any
) -> dict[str, Tensor]:
    """Hold `sparse_mla` and `attention_target` to the accuracy rule, and return their results.

    `options` are `offsets`, `key_ranges` and `sm_scale`. With `fused`, the gradients' baseline is
    SDPA, which takes no sink and no gradient for lse.
    """
    x = x._replace(grad_lse=0 * x.grad_lse) if fused else x
    dim_v, sinks = x.grad_out.shape[2], [] if sink is None else [sink]
    scale = options.get("sm_scale", x.q.shape[2] ** -0.5)
    ranges = prepare_key_ranges(
        len(x.q), len(x.kv), x.q.device, options.get("offsets"), options.get("key_ranges")
    )
    rows = key_rows(x.indices, ranges, len(x.kv))

    def ours(q: Tensor, kv: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return sparse_mla(q, kv, x.indices, dim_v=dim_v, sink=sink, **options)

    def definition(q: Tensor, kv: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if sink is None:
            sink = torch.full(q.shape[1:2], -math.inf, device=q.device)
        return reference.masked_attention(q, kv, rows, sink, dim_v, scale, ranges[:, 1])

    def expected(x: Inputs, *sinks: Tensor) -> list[Tensor]:
        results = results_of(definition, x, *sinks)
        targets = (
            reference.masked_target(x.q, x.kv, rows, results[1], scale, n, ranges[:, 1])
            for n in (True, False)
        )
        return [*results, *targets]

    with nan_filled_buffers():
        results = results_of(ours, x, *sinks)
        for normalize in (True, False):
            results.append(attention_target(*x[:3], results[1], normalize=normalize, **options))
    exact = expected(x._replace(q=x.q.double(), kv=x.kv.double()), *(s.double() for s in sinks))
    names = ["out", "lse", "grad_q", "grad_kv", *["grad_sink"] * len(sinks), "target", "mass"]
    baseline = expected(x, *sinks)
    if fused:
        k, visible = x.kv[:, None], chosen_keys(rows, len(x.kv))
        grad_q, grad_k, grad_v = sdpa_gradients(x.q, k, k[..., :dim_v], visible, x.grad_out, scale)
        grad_k[..., :dim_v] += grad_v
        baseline[2:4] = grad_q, grad_k[:, 0]
    for name, result, ref, low in zip(names, results, exact, baseline, strict=True):
        assert_accurate(result, ref, low, name, atol)
    return dict(zip(names, results, strict=True))
