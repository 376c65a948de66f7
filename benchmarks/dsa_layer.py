"""Time a whole layer's training step with DSA and with dense attention, at V3.2's sizes."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from attn_kernels_shared.dev import bench
from attn_kernels_shared.dev.dense import dense_attention
from attn_kernels_shared.dev.testing import random_indices
from attn_kernels_shared.figures import Row
from attn_kernels_shared.layers import rope_tables, rotate
from dsa_indexer_kernels import IndexerConfig, LightningIndexer, indexer_kl_loss, indexer_topk
from mla_topk_kernels import MLAConfig, SparseMLA

LENGTHS = [2**n for n in range(11, 18)]


@cache
def last_of_eight() -> Any:
    """A mesh whose collectives do nothing, for the rank with the latest queries."""
    dist.init_process_group("fake", store=FakeStore(), rank=7, world_size=8)
    return init_device_mesh("cuda", (8,))


class Layer:
    """Random weights and hidden states. Each step gives the gradients of both."""

    def __init__(self, tokens: int, heads: int) -> None:
        with torch.device("cuda"):
            self.mla = SparseMLA(MLAConfig(num_attention_heads=heads)).bfloat16()
            self.indexer = LightningIndexer(IndexerConfig()).bfloat16()
            x, self.grad_out = torch.randn(2, tokens, self.mla.hidden_size, dtype=torch.bfloat16)
            self.tables = rope_tables(torch.arange(tokens), 64, 10000.0, x.dtype)
        self.x, self.rope = x.requires_grad_(), tuple(y.repeat(1, 2) for y in self.tables)
        self.leaves = [self.x, *self.mla.parameters()]
        self.mesh = last_of_eight() if heads == 16 else None

    def sparse(self, indices: Tensor) -> tuple[Tensor, ...]:
        """The indexer runs, and then `indices` take the place of its choice."""
        latent = self.mla.query_latent(self.x)
        index = self.indexer.project(self.x, latent, self.rope)
        _, probs = indexer_topk(*index, self.indexer.index_topk, query_mesh=self.mesh)
        out, _, target = self.mla(self.x, self.rope, indices, q_latent=latent, return_target=True)
        if self.mesh is not None:  # nothing was gathered, and a zero would be scored again
            probs.fill_(1 / probs.shape[1])
        loss = indexer_kl_loss(*index, indices, target, probs=probs, query_mesh=self.mesh)
        leaves = [*self.leaves, *self.indexer.parameters()]
        return torch.autograd.grad((out, loss), leaves, (self.grad_out, None))

    def dense(self) -> tuple[Tensor, ...]:
        """The same projections around dense attention, with no indexer."""
        mla, (cos, sin) = self.mla, (y[:, None] for y in self.tables)
        q = mla.q_b_proj(mla.query_latent(self.x)).unflatten(1, (-1, 192))
        q_plain, q_rotary = q.split([128, 64], -1)
        latent, k_rotary = mla.kv_a_proj_with_mqa(self.x).split([512, 64], -1)
        k, v = mla.kv_b_proj(mla.kv_a_layernorm(latent)).unflatten(1, (-1, 256)).split(128, -1)
        q = torch.cat([q_plain, rotate(q_rotary, cos, sin, interleaved=True)], -1)
        k_rotary = rotate(k_rotary[:, None], cos, sin, interleaved=True)
        k = torch.cat([k, k_rotary.expand_as(q_rotary)], -1)
        out = mla.o_proj(dense_attention(q[None], k[None], v[None])[0].flatten(1))
        return torch.autograd.grad(out, self.leaves, self.grad_out)


def steps(heads: int) -> Iterator[Row]:
    for tokens in LENGTHS:
        layer = Layer(tokens, heads)
        visible, topk = torch.arange(tokens, device="cuda") + 1, layer.indexer.index_topk
        calls = {
            "DSA": partial(layer.sparse, random_indices(visible, topk, overlapping=True)),
            "DSA, random indices": partial(layer.sparse, random_indices(visible, topk)),
            "dense": layer.dense,
        }
        if tokens <= topk:  # every key is chosen, so the two must agree
            bench.check("DSA", calls["DSA"]()[: len(layer.leaves)], layer.dense())
        for name, ms in zip(calls, bench.medians_ms(*calls.values()), strict=True):
            yield {"case": f"{tokens // 1024}k", "implementation": name, "ms": ms}
        del layer, calls
        torch.cuda.empty_cache()
