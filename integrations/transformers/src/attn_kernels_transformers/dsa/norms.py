"""A patched layer's RMS norms, on PyTorch's fused kernel. The stock ones take eight launches each.

They differ in how they apply their weight, and in the dtype of their result.
"""

from collections.abc import Callable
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
    return _normalised(hidden_states, norm.variance_epsilon, getattr(norm, "weight", None))


def weighted_from_one(norm: Any, x: Tensor) -> Tensor:
    if norm.group_size is None:
        return _normalised(x, norm.eps, 1 + norm.weight.float())
    wide = _normalised(x.float().unflatten(-1, (-1, norm.group_size)), norm.eps).flatten(-2)
    wide = wide * (1 + norm.weight.float())  # under the same name, which frees the first
    return wide.to(x.dtype)


# By class. `hy_v4`'s unweighted norm is not among them: it returns only its factor.
FORWARDS: dict[str, Callable[..., Tensor]] = {
    "DeepseekV32RMSNorm": weighted_after,
    "DeepseekV4RMSNorm": weighted_within,
    "DeepseekV4UnweightedRMSNorm": weighted_within,
    "Glm5NextTextRMSNorm": weighted_after,
    "Glm5NextTextUnweightedRMSNorm": weighted_within,
    "GlmMoeDsaRMSNorm": weighted_after,
    "HYV4RMSNorm": weighted_after,
    "MistralLarge4RMSNorm": weighted_after,
    "Qwen4MoeTextRMSNorm": weighted_from_one,
    "Qwen4TextRMSNorm": weighted_from_one,
}
