"""Inputs and the accuracy check, shared by the tests and the benchmark."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from . import reference
from ._shared.dev.testing import assert_op_accurate, random_qkv
from .ops import deltaformer_attn, deltaformer_values


def make_inputs(
    batch: int,
    tokens: int,
    heads: int,
    dim: int,
    *,
    kv_heads: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    beta_range: tuple[float, float] = (0.0, 1.0),
    seed: int = 0,
) -> tuple[list[Tensor], Tensor]:
    """Return random `[q, k, v, beta]` and an upstream gradient."""
    generator = torch.Generator(device).manual_seed(seed)
    q, k, v, grad_out = random_qkv((batch, tokens, heads, dim), kv_heads, dtype, generator)
    beta = q.new_empty(batch, tokens, heads).uniform_(*beta_range, generator=generator)
    return [q, k, v, beta], grad_out


def by_definition(
    definition: Callable[..., Tensor],
    scale: float,
    attention_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Callable[..., Tensor]:
    """Make an op that applies a dense definition to each sequence's own tokens."""

    def op(*inputs: Tensor) -> Tensor:
        spans: list[tuple[slice, slice | Tensor]]
        if cu_seqlens is not None:
            spans = [(slice(0, 1), slice(*ends)) for ends in pairwise(cu_seqlens.tolist())]
        elif attention_mask is not None:
            spans = [(slice(b, b + 1), keep != 0) for b, keep in enumerate(attention_mask)]
        else:
            spans = [(slice(None), slice(None))]
        out = torch.where(torch.tensor(False), inputs[0], 0)  # zeros, attached to the graph
        for span in spans:
            if out[span].numel():
                out[span] = definition(*(x[span] for x in inputs), scale)
        return out

    return op


def assert_matches_definition(
    inputs: Sequence[Tensor],
    grad_out: Tensor,
    *,
    values: bool = False,
    scale: float | None = None,
    atol: float = 0.0,
    **padding: Tensor,
) -> list[Tensor]:
    """Hold `deltaformer_attn` (or `_values`) to the accuracy rule, and return its results."""
    op: Callable[..., Tensor] = deltaformer_values if values else deltaformer_attn
    dense = by_definition(
        reference.dense_values if values else reference.dense_attn,
        inputs[0].shape[-1] ** -0.5 if scale is None else scale,
        **padding,
    )
    named = dict(zip(("q", "k", "v", "beta"), inputs, strict=True))
    return assert_op_accurate(partial(op, scale=scale, **padding), dense, named, grad_out, atol)
