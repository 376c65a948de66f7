"""Inputs and the accuracy check, shared by the tests and the benchmark."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import reference
from ._shared.dev.testing import assert_op_accurate, random_qkv
from .ops import hash_sparse_attn, qk_sparse_attn, random_keep


def make_inputs(
    batch: int,
    tokens: int,
    heads: int,
    dim: int,
    *,
    kv_heads: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    seed: int = 0,
) -> tuple[list[Tensor], Tensor]:
    """Return random `[q, k, v]` and an upstream gradient."""
    generator = torch.Generator(device).manual_seed(seed)
    q, k, v, grad_out = random_qkv((batch, tokens, heads, dim), kv_heads, dtype, generator)
    return [q, k, v], grad_out


def random_masks(inputs: Sequence[Tensor], drop_rate: float | Tensor) -> list[Tensor]:
    """Masks for q and k. The rate may differ by head."""
    return [random_keep(x, drop_rate) for x in inputs[:2]]


def random_buckets(inputs: Sequence[Tensor], count: int, lowest: int = 0) -> list[Tensor]:
    """Buckets for q and k, from `lowest` up to `count`."""
    return [torch.randint(lowest, count, x.shape[:3], device=x.device).int() for x in inputs[:2]]


def assert_matches_definition(
    inputs: Sequence[Tensor],
    grad_out: Tensor,
    labels: Sequence[Tensor],
    *,
    allow_self: bool = True,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    atol: float = 0.0,
    **parameters: float | None,
) -> list[Tensor]:
    """Hold the op for bool masks, or that for buckets, to the accuracy rule. Return its results."""
    q_labels, k_labels = labels
    are_masks = q_labels.dtype == torch.bool
    q_bucket, k_bucket = (x.int() - 1 if are_masks else x for x in labels)
    used = inputs[0].shape[-1] ** -0.5 if scale is None else scale
    options: dict[str, Any] = {"scale": scale, "cu_seqlens": cu_seqlens, **parameters}

    def op(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if are_masks:
            return qk_sparse_attn(q, k, v, q_labels, k_labels, **options)
        return hash_sparse_attn(q, k, v, q_bucket, k_bucket, allow_self=allow_self, **options)

    def definition(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.dense_attn(
            q, k, v, q_bucket, k_bucket, cu_seqlens, allow_self, used, **parameters
        )

    return assert_op_accurate(op, definition, dict(zip("qkv", inputs, strict=True)), grad_out, atol)
