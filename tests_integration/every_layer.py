"""One model with a layer of each kind, for the tests of all the packages together."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attn_kernels_shared.layers import rope_tables
from deltaformer_kernels import DeltaFormerAttention
from dsa_indexer_kernels import IndexerConfig, LightningIndexer, indexer_kl_loss, indexer_topk
from mla_topk_kernels import MLAConfig, SparseMLA, attention_target
from mosaic_kernels import MosaicAttention, MosaicConfig
from qksparse_kernels import HashAttention, QKSparseAttention

WIDTH, HEADS, TOKENS = 128, 2, 150


class DeltaFormer(DeltaFormerAttention):
    def forward(self, x):
        return super().forward(x)[0], 0


class QKSparse(QKSparseAttention):
    """Its masks, like the hash below, do not depend on the rank's seed."""

    def forward(self, x):
        slot = torch.arange(TOKENS * HEADS, device=x.device).view(1, TOKENS, HEADS)
        slot = slot.expand(len(x), -1, -1)
        return super().forward(x, slot % 3 > 0, slot % 5 > 0), 0


class Hash(HashAttention):
    def __init__(self, selects):
        super().__init__(WIDTH, HEADS, 4)
        self.selects = selects

    def forward(self, x):
        rotations = self.selects * torch.eye(WIDTH // HEADS, 2, device=x.device)
        return super().forward(x, rotations=rotations.expand(HEADS, -1, -1)), 0


class Mosaic(MosaicAttention):
    def __init__(self, blocks):
        super().__init__(MosaicConfig(WIDTH, HEADS, 2, 1, True, 100, 64, 64, blocks), False)
        for rope in (self.q_rope, self.k_rope):
            rope.initialize_rope(torch.linspace(-90, 90, 2 * TOKENS).view(TOKENS, 2))

    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1), 0


class DSA(SparseMLA):
    def __init__(self, topk):
        super().__init__(MLAConfig(WIDTH, HEADS, 32, 32, 16, 8, 16))
        self.topk = topk
        self.indexer = LightningIndexer(IndexerConfig(WIDTH, 32, 8, 16, 20, 8))

    def forward(self, x):
        packed, position = x.flatten(0, 1), torch.arange(TOKENS, device=x.device).repeat(len(x))
        rope = [table.repeat(1, 2) for table in rope_tables(position, 8, 100.0, x.dtype)]
        offsets = torch.arange(len(x) + 1, device=x.device) * TOKENS
        q, kv, latent = self.project(packed, rope)
        index = self.indexer.project(packed, latent, rope)
        indices, _ = indexer_topk(*index, self.topk, offsets)
        out, lse = self.attend(q, kv, indices, offsets)
        target = attention_target(q, kv, indices, lse, offsets, sm_scale=self.sm_scale)
        return out.view_as(x), indexer_kl_loss(*index, indices, target, offsets, reduction="mean")


class EveryLayer(nn.Module):
    """Gives a loss that is a mean over the batch. Its layers stand side by side.

    Without `selects`, each choice by score takes everything, so that rounding cannot change it.
    """

    def __init__(self, reentrant=None, selects=True):
        super().__init__()
        sizes, self.reentrant = (WIDTH, HEADS), reentrant
        blocks, keys = (2, 20) if selects else (3, TOKENS)
        self.embedding = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(
            [DeltaFormer(*sizes), QKSparse(*sizes), Hash(selects), Mosaic(blocks), DSA(keys)]
        )

    def forward(self, x):
        x, loss = self.embedding(x), 0
        for layer in self.layers:
            if self.reentrant is None:
                out, own_loss = layer(x)
            else:
                out, own_loss = checkpoint(layer, x, use_reentrant=self.reentrant)
            loss = loss + own_loss + (out - x).square().mean()
        return loss
