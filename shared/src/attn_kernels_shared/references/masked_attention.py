"""Dense attention under a mask, in plain PyTorch: what the references do with each chunk.

q is `[...,Tq,D]`, k and v are `[...,Tk,D]`, and `visible` is a bool `[...,Tq,Tk]`.
"""

import torch
from torch import Tensor

from .score import Scoring, score, score_slope

CHUNK_SCORES = 2**22
"""About how many scores a reference holds at once."""


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output and lse, differentiably. A row that sees nothing gives 0 and -inf."""
    empty = ~visible.any(-1, keepdim=True)
    scores = scale * score(q @ k.mT, Scoring(scale, softcap))
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(empty, 0)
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
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. `delta` is grad_out·out, less the gradient of lse."""
    products, scoring = q @ k.mT, Scoring(scale, softcap)
    p = (scale * score(products, scoring)).masked_fill(~visible, -torch.inf).softmax(-1)
    p = torch.where(visible, p + 0 * delta[..., None], 0)  # a NaN in delta reaches the keys it sees
    grad_scores = p * (grad_out @ v.mT - delta[..., None]) * score_slope(products, scoring)
    grad_scores = torch.where(visible, scale * grad_scores, 0)
    return grad_scores @ k, grad_scores.mT @ q, p.mT @ grad_out
