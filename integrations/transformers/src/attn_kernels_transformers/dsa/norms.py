"""The attention's RMS norms, on PyTorch's fused kernel. The stock ones take eight launches each.

They differ in how they apply their weight, and in the dtype of their result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _normalised(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """In x's dtype, but rounded only at the end."""
    if weight is None or weight.dtype == x.dtype:
        return F.rms_norm(x, x.shape[-1:], weight, eps).to(x.dtype)
    wider = torch.promote_types(x.dtype, weight.dtype)
    return F.rms_norm(x.to(wider), x.shape[-1:], weight.to(wider), eps).to(x.dtype)


def weighted_after(norm: Any, hidden_states: Tensor) -> Tensor:
    return norm.weight * _normalised(hidden_states, norm.variance_epsilon)


def weighted_within(norm: Any, hidden_states: Tensor) -> Tensor:
    """`deepseek_v4` also has a norm without a weight."""
    return _normalised(hidden_states, norm.variance_epsilon, getattr(norm, "weight", None))


def weighted_from_one(norm: Any, x: Tensor) -> Tensor:
    return _normalised(x, norm.eps, 1 + norm.weight.float())
