"""The dense attention that the benchmarks compare with: the fastest that is installed."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module, metadata

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .bench import medians_ms
from .testing import output_and_gradients

_TRIAL_TOKENS = 2**15  # longer sequences rank the two as this does


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, **ignored: object) -> Tensor:
    """PyTorch's attention on `[B,T,H,D]`: cuDNN's, or else FlashAttention-2."""
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)


def flash_attention_4(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    return import_module("flash_attn.cute").flash_attn_func(q, k, v, causal=causal)[0]


@cache
def _faster(
    shapes: tuple[tuple[int, ...], ...], dtype: torch.dtype, causal: bool, training: bool
) -> Callable[..., Tensor]:
    ops = [partial(op, causal=causal) for op in (sdpa, flash_attention_4)]
    if not any(metadata.distributions(name="flash-attn-4")):
        return ops[0]
    q, k, v = (torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes)
    grad_out = q.new_empty(*q.shape[:3], v.shape[3]).normal_()
    calls = [
        partial(output_and_gradients, op, (q, k, v), grad_out) if training else partial(op, q, k, v)
        for op in ops
    ]
    times = medians_ms(*calls, budget_ms=30)
    print(f"dense {list(q.shape)}: cuDNN {times[0]:.3g} ms, FlashAttention-4 {times[1]:.3g} ms")
    return ops[times[1] < times[0]]


def dense_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    """The faster of `sdpa` and FlashAttention-4, which the first call of each shape times."""
    if torch.is_autocast_enabled("cuda"):
        q, k, v = (x.to(torch.get_autocast_dtype("cuda")) for x in (q, k, v))
    shapes = tuple((len(x), min(x.shape[1], _TRIAL_TOKENS), *x.shape[2:]) for x in (q, k, v))
    return _faster(shapes, q.dtype, causal, q.requires_grad and torch.is_grad_enabled())(q, k, v)
