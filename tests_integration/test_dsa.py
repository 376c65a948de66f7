"""DeepSeek Sparse Attention through both of its packages."""

import math

import pytest
import torch
import torch.nn.functional as F

from attn_kernels_shared.accuracy import assert_accurate
from attn_kernels_shared.dev.testing import output_and_gradients
from attn_kernels_shared.dev.tiny_models import trace_attention
from dsa_indexer_kernels import (
    LightningIndexer,
    dense_indexer_kl_loss,
    indexer_kl_loss,
    indexer_topk,
)
from mla_topk_kernels import SparseMLA, attention_target, dense_attention_target, sparse_mla

TOKENS, TOPK = 230, 70
OFFSETS = torch.tensor([0, 40, 40, TOKENS])


def dense_model(mask, q, kv, index_q, weights, index_k):
    """The attention's output and the indexer's loss under a `[T,T]` mask, using neither package."""
    wide = torch.promote_types(q.dtype, torch.float32)
    p = (q @ kv.T * 576**-0.5).to(wide).masked_fill(~mask[:, None], -math.inf).softmax(-1)
    scores = (weights[..., None] * (index_q @ index_k.T * 128**-0.5).relu()).sum(1)
    log_p = scores.masked_fill(~mask, -math.inf).log_softmax(-1).masked_fill(~mask, 0)
    return p.to(q.dtype) @ kv[:, :512], F.kl_div(log_p, p.detach().mean(1), reduction="sum")


@pytest.mark.parametrize("stage", ["sparse", "warm-up"])
def test_a_training_step_matches_a_dense_model(device, dtype, stage):
    shapes = (64, 576), (576,), (64, 128), (64,), (128,), (64, 512)
    *inputs, grad_out = (torch.randn(TOKENS, *s, dtype=dtype, device=device) for s in shapes)
    inputs[3] = inputs[3].float() / 8
    start = torch.where(torch.arange(TOKENS) < 40, 0, 40).to(device)[:, None]
    keys = torch.arange(TOKENS, device=device)
    if stage == "sparse":
        indices, probs = indexer_topk(*inputs[2:], TOPK, OFFSETS)
        mask = ((start + indices)[..., None] == keys).logical_and(indices[..., None] >= 0).any(1)
    else:
        indices, mask = keys.expand(TOKENS, -1), (keys >= start) & (keys <= keys[:, None])

    def ours(q, kv, *indexer):
        out, lse = sparse_mla(q, kv, indices, OFFSETS)
        if stage == "sparse":
            target = attention_target(q, kv, indices, lse, OFFSETS)
            return out, indexer_kl_loss(*indexer, indices, target, OFFSETS, probs=probs)

        def target_of(queries):
            return dense_attention_target(q, kv, OFFSETS, queries=queries)

        return out, dense_indexer_kl_loss(*indexer, target_of, OFFSETS, slice_size=100)

    def run(model, inputs):
        def joined(*x):
            out, loss = model(*x)
            return torch.cat([out.flatten().to(loss.dtype), loss[None]])

        upstream = F.pad(grad_out.flatten(), (0, 1), value=2)
        result, *grads = output_and_gradients(joined, inputs, upstream)
        return result[:-1].to(inputs[0].dtype), result[-1], *grads

    exact, baseline = (
        run(lambda *x: dense_model(mask, *x), x) for x in ([x.double() for x in inputs], inputs)
    )
    names = "out", "loss", "q", "kv", "indexer's q", "weights", "indexer's k"
    for name, *results in zip(names, run(ours, inputs), exact, baseline, strict=True):
        assert_accurate(*results, name)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_the_two_layers_reproduce_transformers(model_type):
    pytest.importorskip("transformers")
    seen = trace_attention(model_type, 40, 8)
    ranked = seen.scores[8:].sort(descending=True).values
    assert (ranked[:, 7] - ranked[:, 8] > 1e-5).all(), (
        "torch.topk breaks a tie at the cut its own way"
    )

    layer = SparseMLA(seen.config)
    layer.indexer = LightningIndexer(seen.config)
    layer.load_state_dict(seen.attention.state_dict())
    q, kv, latent = layer.project(seen.x, seen.rope)
    out, _ = layer.attend(q, kv, layer.indexer(seen.x, latent, seen.rope)[0])
    torch.testing.assert_close(out, seen.out, atol=2e-5, rtol=1e-4)
