"""Block-sparse attention that stands in for a trained model's dense attention."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mosaic_kernels import attn_topk, block_means, mosaic_sparse_attn

_NO_SCORE = -1e30  # finite, so that a block which drops nothing has no NaN in its gradient


def _choose(mean_q: Tensor, mean_k: Tensor, keep: float, grid: int) -> Tensor:
    """int32 `[B,N,H,n]`, where the blocks after the first `grid` hold text."""
    batch, blocks, heads, _ = mean_k.shape
    count = math.ceil(keep * grid - 1e-9)  # 0.07·100 is above 7 in floating point
    chosen = attn_topk(mean_q[:, :grid], mean_k[:, :grid], count)
    if grid == blocks:
        return chosen
    every = torch.arange(blocks, dtype=torch.int32, device=chosen.device)
    every = every.expand(batch, blocks, heads, -1)
    of_grid = torch.cat([every[:, :grid, :, grid:], F.pad(chosen, (0, grid - count), value=-1)], 3)
    return torch.cat([of_grid, every[:, grid:]], 1)


def _summary(
    q: Tensor, means: list[Tensor], chosen: Tensor, order: Tensor, block_size: int
) -> tuple[Tensor, Tensor]:
    """One score `[B,T,H]` and one value `[B,T,H,D]` that stand for all the keys a query drops.

    A block's mean query attends to the means of the blocks that it dropped, which gives the value,
    a mean key, and a log-sum-exp. A query's score is the tangent of that log-sum-exp at the mean
    query. By Jensen's inequality it never exceeds the dropped keys' true log-sum-exp.
    """
    (mean_q, mean_k, mean_v), (_, tokens, _, dim) = means, q.shape
    place = torch.arange(tokens, device=q.device)
    lengths = (tokens - place[::block_size]).clamp(max=block_size)
    scores = torch.einsum("bnhd,bmhd->bnhm", mean_q, mean_k).to(mean_q) / dim**0.5 + lengths.log()
    scores = F.pad(scores, (1, 0)).scatter(3, chosen.long() + 1, _NO_SCORE)[..., 1:]
    weights = scores.softmax(3)
    key, value = (torch.einsum("bnhm,bmhd->bnhd", weights, x).to(q) for x in (mean_k, mean_v))
    offset = scores.logsumexp(3) - (mean_q * key).sum(3) / dim**0.5

    # Inductor's CPU backend miscompiles `arange // n` where n does not divide the length.
    block = torch.empty_like(order).scatter(0, order, place) // block_size
    if key.requires_grad or value.requires_grad:  # whose gradients must be summed in fp32
        key, value = key.to(mean_q), value.to(mean_q)
    key, value, offset = (x.contiguous().index_select(1, block) for x in (key, value, offset))
    return (q * key).sum(3, dtype=offset.dtype) / dim**0.5 + offset, value


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    keep: float,
    *,
    block_size: int = 64,
    text: int = 0,
    summarize: bool = True,
    fp8: bool = False,
    dense: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The self-attention of a patched model, for use in another model.

    Each block of the grid chooses the `keep` of the grid's blocks, rounded up, whose mean key
    scores best with its mean query. A block that holds text sees every block, and is seen by all.

    Args:
        q, k, v: `[B,T,H,D]`.
        order: `[T]`: the grid's tokens tile by tile, as `grid_order` gives them, then the text's.
        keep, block_size, summarize, fp8: As for `patch`.
        text: The number of text tokens.
        dense: A boolean scalar. If it is true, all blocks are chosen. A compiled graph can take
            this where it cannot branch.

    Returns:
        The output `[B,T,H,D]`, and the log-sum-exp `[B,T,H]` of the chosen keys' scores.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep must be a share above 0 and at most 1, got {keep!r}")
    if not 0 <= text <= q.shape[1]:
        raise ValueError(f"text must be from 0 to the {q.shape[1]} tokens, got {text}")
    summarize = summarize and keep < 1
    pooled = (q, k, v) if summarize else (q.detach(), k.detach())
    means = [block_means(x, block_size, order=order) for x in pooled]
    order, blocks = order.to(q.device, torch.int64), means[0].shape[1]
    grid = (q.shape[1] - text) // block_size if text else blocks
    chosen = _choose(means[0], means[1], keep, grid)
    if dense is not None:
        every = torch.arange(blocks, dtype=torch.int32, device=q.device)
        chosen = every.where(
            dense.to(q.device), F.pad(chosen, (0, blocks - chosen.shape[3]), value=-1)
        )
    out, lse = mosaic_sparse_attn(
        q, k, v, chosen, block_size, order=order, return_lse=True, fp8=fp8
    )
    if summarize:
        score, value = _summary(q, means, chosen, order, block_size)
        out = out.lerp(value.to(out), (score - lse).sigmoid().to(out)[..., None])
    return out, lse
