"""The reference against independent oracles, and its chunked form against its definition."""

import pytest
import torch
import torch.nn.functional as F

from mosaic_kernels import attn_topk, mosaic_attn_func, mosaic_sparse_attn, reference
from mosaic_kernels._shared.dev.testing import output_and_gradients
from mosaic_kernels._shared.references import masked_attention
from mosaic_kernels.testing import make_inputs, random_blocks


def sdpa(q, k, v):
    """`[T,D]` each."""
    return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def three_branches_by_loops(q, k, v, weights, window, size, count):
    """One batch entry, a token at a time, from the method's description."""
    (tokens, heads, _), kv_heads = q.shape, k.shape[1]
    ratio, out = heads // kv_heads, torch.zeros_like(q)
    pq, pk, pv = (torch.stack([block.mean(0) for block in x.split(size)]) for x in (q, k, v))
    for t in range(tokens):
        for h in range(heads):
            j, own, query = h // ratio, t // size, q[t : t + 1, h]
            near = slice(t // window * window, (t // window + 1) * window)
            voters = [g for g in range(heads) if g % kv_heads == j]
            scores = sum(pk[:, g // ratio] @ pq[own, g] for g in voters)
            chosen = scores.topk(count).indices.tolist()
            far = [s for s in range(tokens) if s // size in chosen]
            branches = [
                sdpa(query, k[near, j], v[near, j]),
                sdpa(pq[own : own + 1, h], pk[:, j], pv[:, j]),
                sdpa(query, k[far, j], v[far, j]),
            ]
            out[t, h] = (weights[:, t, h] * torch.cat(branches)).sum(0)
    return out


@pytest.mark.original_maths
def test_three_branches_match_loops():
    inputs, _ = make_inputs(1, 71, 6, 8, kv_heads=2, dtype=torch.float64)
    q, k, v, weights = inputs
    expected = three_branches_by_loops(q[0], k[0], v[0], weights[:, 0], 24, 16, 2)
    torch.testing.assert_close(mosaic_attn_func(*inputs, 24, 16, 2, False)[0], expected)


@pytest.mark.parametrize("grouping", ["released", "gqa"])
def test_topk_matches_loops(grouping):
    (q, k, *_), _ = make_inputs(1, 9, 6, 8, kv_heads=2, dtype=torch.float64)
    result = attn_topk(q, k, 4, head_grouping=grouping)
    for j in range(2):
        voters = [h for h in range(6) if (h % 2 if grouping == "released" else h // 3) == j]
        scores = sum(q[0, :, h] @ k[0, :, h // 3].T for h in voters)
        assert result[0, :, j].tolist() == scores.topk(4).indices.tolist()


@pytest.mark.parametrize("chunk", [1, 2**22])
def test_chunks_match_the_definition(monkeypatch, chunk):
    monkeypatch.setattr(masked_attention, "CHUNK_SCORES", chunk)
    (q, k, v, _), grad_out = make_inputs(2, 70, 4, 8, kv_heads=2, dtype=torch.float64)
    indices = torch.randint(-2, 7, (2, 5, 2, 3))
    results = output_and_gradients(
        lambda *x: mosaic_sparse_attn(*x, indices, 16, 0.3), [q, k, v], grad_out
    )
    expected = output_and_gradients(
        lambda *x: reference.dense_attn(*x, indices, 16, 0.3)[0], [q, k, v], grad_out
    )
    torch.testing.assert_close(results, expected)


def test_gradcheck():
    inputs, _ = make_inputs(1, 36, 2, 3, kv_heads=1, dtype=torch.float64)
    leaves, indices = [x.requires_grad_() for x in inputs], random_blocks(inputs[1], 16, 2)
    assert torch.autograd.gradcheck(
        lambda *x: mosaic_sparse_attn(*x, indices, 16, return_lse=True), leaves[:3], fast_mode=True
    )
    for count, no_compression in ((2, False), (2, True), (0, False)):
        assert torch.autograd.gradcheck(
            lambda *x: mosaic_attn_func(*x, 10, 16, count, False, no_compression),  # noqa: B023
            leaves,
            fast_mode=True,
        )
