"""Dense attention under a mask, in plain PyTorch: what the references do with each chunk.

q is `[...,Tq,D]`, k and v are `[...,Tk,D]`, and `visible` is a bool `[...,Tq,Tk]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..scoring import Pair, Scoring

CHUNK_SCORES = 2**22
"""About how many scores a reference holds at once."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scoring: Scoring,
    at: Pair,
    rounded: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and lse, differentiably. A row that sees nothing gives 0 and -inf.

    The probabilities are `rounded` before they weight the values, by default to v's dtype.
    """
    scores = scoring.scores(q @ k.mT, at).masked_fill(~visible, -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)
    p = scores.softmax(-1)
    return ((rounded(p) if rounded else p.to(v.dtype)) @ v).masked_fill(empty, 0), lse.squeeze(-1)


def differentiate(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    delta: Tensor,
    scoring: Scoring,
    at: Pair,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v. `delta` is grad_out·out, less the gradient of lse."""
    products = q @ k.mT
    scores = scoring.scores(products, at).masked_fill(~visible, -torch.inf)
    visible = ~scores.isneginf()
    p = scores.softmax(-1) + 0 * delta[..., None]  # a NaN in delta reaches the keys that it sees
    p = torch.where(visible, p, 0)
    grad_scores = p * (grad_out @ v.mT - delta[..., None]) * scoring.slopes(products, at)
    grad_scores = torch.where(visible, grad_scores, 0)
    return grad_scores @ k, grad_scores.mT @ q, p.mT @ grad_out
