"""The call of the code that this package replaces."""

import torch
from torch import Tensor

from . import inputs, library, reference
from ._shared.offsets import prepare_slots


@torch.no_grad()
def indexer_bwd_interface(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    attn_score: Tensor,
    index_score: Tensor,
    topk_indices: Tensor,
    offsets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(dq, dweights, dk)`, as in TileLang's DSA fine-tuning example.

    The gradient of the chosen scores is `index_score - attn_score`, both `[T,K]`, and is ignored
    in ignored slots. The scale is D^-½. dk is summed in fp32, then rounded once.
    """
    q, padded_k, ranges, scale = inputs.prepare(q, weights, k, offsets, None, None)
    indices = prepare_slots("topk_indices", topk_indices, q)
    grad_scores = inputs.per_slot("index_score", index_score, indices, q)
    grad_scores = grad_scores - inputs.per_slot("attn_score", attn_score, indices, q)
    # The fp16 kernels scale each row by its largest value, and only a ReLU discards what it masks.
    if q.dtype == torch.float16 or reference.SLOPES != [0, 1]:
        visible = ranges.diff(dim=1)
        grad_scores = torch.where((indices >= 0) & (indices < visible), grad_scores, 0)
    ones = grad_scores.new_ones(q.shape[0])
    grad_q, grad_weights, grad_k = library.backward(
        grad_scores, ones, q, weights, padded_k, indices, ranges, scale
    )
    return grad_q, grad_weights.to(weights.dtype), grad_k[: k.shape[0]].to(k.dtype)
