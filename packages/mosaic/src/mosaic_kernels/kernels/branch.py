"""One branch on its own: selected blocks, or windows."""

import torch
from torch import Tensor

from .._shared.triton_tools.addressing import addressable
from .attention_backward import accumulate
from .attention_forward import attend
from .gradients import gradients
from .lists import distinct_blocks
from .prepare import Softmax


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor | None,
    block_size: int,
    scale: float,
    softcap: float | None = None,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    q, k, v = map(addressable, (q, k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    if block_indices is None:
        attend(q, k, v, out, lse, scale, softcap, window=block_size, keep=keep)
        return out, lse, q.new_empty(0, dtype=torch.int32)
    lists, counts = distinct_blocks(block_indices)
    attend(
        q,
        k,
        v,
        out,
        lse,
        scale,
        softcap,
        block_size=block_size,
        lists=lists,
        counts=counts,
        keep=keep,
    )
    return out, lse, lists


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    lists: Tensor | None,
    block_size: int,
    scale: float,
    softcap: float | None = None,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`."""
    grad_out, q, k, v = map(addressable, (grad_out, q, k, v))
    inputs = grad_out, Softmax(grad_out, grad_lse, out, lse), q, k, v, scale, softcap
    if lists is None:
        sums = accumulate(*inputs, window=block_size, keep=keep)
    else:
        sums = accumulate(*inputs, block_size=block_size, lists=lists.contiguous(), keep=keep)
    return gradients(sums, q, k, scale)
