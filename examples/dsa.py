"""DeepSeek Sparse Attention as a `Mixer`: a dense warm-up for the indexer, then sparse training."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import einsum
from torch import Tensor

from attn_kernels_shared.demo.model import Mixer
from attn_kernels_shared.layers import rope_tables
from dsa_indexer_kernels import (
    IndexerConfig,
    LightningIndexer,
    dense_indexer_kl_loss,
    indexer_kl_loss,
    indexer_topk,
)
from mla_topk_kernels import MLAConfig, SparseMLA

WARM_UP = 0.3  # the share of training that is dense
ROPE = 16

Inputs = tuple[Tensor, Tensor, Tensor]  # the indexer's q, weights and k


class DSA(Mixer):
    """Each query attends to an eighth of the context."""

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        size, rank, self.topk = width // heads, width // 2, max(context // 8, 1)
        self.layer = SparseMLA(MLAConfig(width, heads, rank, 2 * size, size, ROPE, size))
        self.indexer = LightningIndexer(IndexerConfig(width, rank, 4, 2 * ROPE, self.topk, ROPE))

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
        (batch, tokens, _), packed = x.shape, x.flatten(0, 1)
        position = torch.arange(tokens, device=x.device).repeat(batch)
        rope = tuple(table.repeat(1, 2) for table in rope_tables(position, ROPE, 10000.0, x.dtype))
        latent = self.layer.query_latent(packed)
        index = self.indexer.project(packed, latent, rope)
        out, loss = self.step(packed, rope, latent, index, tokens)
        return out.view(x.shape), loss

    def step(
        self, x: Tensor, rope: Any, latent: Tensor, index: Inputs, tokens: int
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the indexer's loss, for sequences of `tokens` each."""
        offsets = torch.arange(0, len(x) + 1, tokens, device=x.device)
        attend = partial(
            self.layer,
            x,
            rope,
            offsets=offsets,
            q_latent=latent,
            max_seqlen=tokens,
            return_target=True,
        )
        warming_up = self.progress < WARM_UP
        if not (warming_up and self.training):
            indices, probs = indexer_topk(*index, self.topk, offsets)
        if warming_up or not self.training:
            out, _, dense_target = attend(None)
        if not self.training:
            chosen = dense_target(slice(None)).gather(1, indices.clamp(min=0).long()) * (
                indices >= 0
            )
            self.measures["The indexer's recall of the attention mass"] = chosen.sum(1).mean()
        if warming_up:
            return out, dense_indexer_kl_loss(*index, dense_target, offsets, reduction="mean")
        out, _, target = attend(indices)
        return out, indexer_kl_loss(*index, indices, target, offsets, probs=probs, reduction="mean")


class DSAByDefinition(DSA):
    def step(
        self, x: Tensor, rope: Any, latent: Tensor, index: Inputs, tokens: int
    ) -> tuple[Tensor, Tensor]:
        q, kv, _ = self.layer.project(x, rope)
        q, kv, index_q, weights, index_k = (y.unflatten(0, (-1, tokens)) for y in (q, kv, *index))
        products = einsum(index_q, index_k, "b t h d, b s d -> b t h s") * index_q.shape[3] ** -0.5
        scores = (weights[..., None] * products.relu()).sum(2)
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1)
        if self.progress >= WARM_UP:
            order = scores.masked_fill(hidden, -torch.inf).argsort(stable=True, descending=True)
            hidden = hidden.scatter(2, order[..., self.topk :], True)
        logits = einsum(q, kv, "b t h d, b s d -> b t h s") * self.layer.sm_scale
        p = logits.float().masked_fill(hidden[:, :, None], -torch.inf).softmax(-1)
        log_p = scores.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(hidden, 0)
        loss = F.kl_div(
            log_p.flatten(0, 1), p.detach().mean(2).flatten(0, 1), reduction="batchmean"
        )
        out = einsum(p, kv[..., : self.layer.kv_lora_rank], "b t h s, b s c -> b t h c")
        return self.layer.merge_heads(out.flatten(0, 1)), loss
