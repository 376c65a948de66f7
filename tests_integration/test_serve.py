"""The continuous-batching example, against each request alone in plain PyTorch."""

import pytest
import serve
import torch

from attn_kernels_shared.layers import rope_tables
from dsa_indexer_kernels import reference as indexer
from mla_topk_kernels.absorbed import reference as mla
from mla_topk_kernels.decode.reference import pack, unpack


@torch.no_grad()
def logits_alone(model, tokens):
    """With no cache and no pages: dense scores, and attention under a mask."""
    x = model.embedding(torch.tensor(tokens, device=model.head.weight.device))
    every = torch.arange(len(x), device=x.device)
    rope = tuple(y.repeat(1, 2) for y in rope_tables(every, serve.ROPE, 10000.0, x.dtype))
    for block in model.blocks:
        q, kv, latent = block.attention.project(block.norm(x), rope)
        index_q, weights, index_k = block.indexer.project(block.norm(x), latent, rope)
        (index_q, q_scale), (index_k, k_scale) = (
            indexer.quantize(y, True) for y in (index_q, index_k)
        )
        scores = k_scale * indexer.dense_scores(
            index_q.float(), weights * q_scale, index_k.float(), 1
        )
        scores = scores.masked_fill(every > every[:, None], -torch.inf)
        best = scores.argsort(stable=True, descending=True)[:, : serve.TOPK]
        rows = best.masked_fill(best > every[:, None], len(x))
        sink, scale = scores.new_full(q.shape[1:2], -torch.inf), block.attention.sm_scale
        out, _ = mla.masked_attention(q, unpack(pack(kv), q.dtype), rows, sink, 512, scale)
        x = x + block.attention.merge_heads(out)
    return model.head(x)


def served(device, dtype):
    model, requests = serve.Model(pages=9).to(device, dtype), serve.random_requests(7)
    engine = serve.Engine(model, rows=3)
    assert set(engine.serve(requests)) >= {2, 3}
    assert sorted(engine.free_pages) == list(range(9))
    assert [len(r.answer) for r in requests] == [r.wanted for r in requests]
    assert len({token for r in requests for token in r.answer}) > 10
    return model, requests


def test_tokens_are_the_references():
    model, requests = served("cpu", torch.float64)
    for request in requests:
        logits = logits_alone(model, request.prompt + request.answer[:-1])
        assert logits[-request.wanted :].argmax(1).tolist() == request.answer


@pytest.mark.gpu
def test_tokens_from_the_graph_are_the_references_but_for_near_ties():
    model, requests = served("cuda", torch.bfloat16)
    for request in requests:
        logits = logits_alone(model, request.prompt + request.answer[:-1])[
            -request.wanted :
        ].float()
        chosen = logits[range(request.wanted), request.answer]
        assert (logits.amax(1) - chosen <= 0.2 * logits.std(1)).all()


def test_it_runs_as_a_script(run_on_cpu):
    assert run_on_cpu(serve.__file__).count("tokens:") == 8
