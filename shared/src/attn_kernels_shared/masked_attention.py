"""Dense attention under a mask, in plain PyTorch: what the references do with each chunk.

q is `[...,Tq,D]`, k and v are `[...,Tk,D]`, and `visible` is a bool `[...,Tq,Tk]`.
"""

import torch
from torch import Tensor

CHUNK_SCORES = 2**22
"""About how many scores a reference holds at once."""


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the output and lse, differentiably. A row that sees nothing gives 0 and -inf."""
    empty = ~visible.any(-1, keepdim=True)
    scores = (scale * q @ k.mT).masked_fill(~visible, -torch.inf).masked_fill(empty, 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    return (scores.softmax(-1) @ v).masked_fill(empty, 0), lse.squeeze(-1)


def differentiate(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    delta: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. `delta` is grad_out·out, less the gradient of lse."""
    p = (scale * q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    p = torch.where(visible, p + 0 * delta[..., None], 0)  # a NaN there marks a row's gradients
    grad_scores = torch.where(visible, scale * p * (grad_out @ v.mT - delta[..., None]), 0)
    return grad_scores @ k, grad_scores.mT @ q, p.mT @ grad_out
