"""The reference against independent oracles, and its chunked form against its definition."""

import pytest
import torch
import torch.nn.functional as F

from qksparse_kernels import hash_sparse_attn, qk_sparse_attn, reference
from qksparse_kernels._shared.dev.testing import output_and_gradients
from qksparse_kernels._shared.references import masked_attention
from qksparse_kernels.testing import make_inputs, random_buckets, random_masks


@pytest.mark.parametrize(("allow_self", "softcap"), [(False, None), (True, None), (True, 0.7)])
@pytest.mark.original_maths
def test_the_definition_matches_loops(allow_self, softcap):
    (q, k, v), _ = make_inputs(1, 30, 4, 8, kv_heads=2, dtype=torch.float64)
    q_bucket, k_bucket = random_buckets([q, k], 2, lowest=-1)
    expected = torch.zeros_like(q)
    for start, end in ((0, 11), (11, 27)):
        for i in range(start, end):
            for h in range(4):
                own = q_bucket[0, i, h]
                seen = [j for j in range(start, i + allow_self) if k_bucket[0, j, h // 2] == own]
                if seen and own >= 0:
                    scores = 0.3 * k[0, seen, h // 2] @ q[0, i, h]
                    p = (softcap * (scores / softcap).tanh() if softcap else scores).softmax(0)
                    expected[0, i, h] = p @ v[0, seen, h // 2]
    offsets = torch.tensor([0, 11, 11, 27])
    result = reference.dense_attn(
        q, k, v, q_bucket, k_bucket, offsets, allow_self, 0.3, softcap=softcap
    )
    torch.testing.assert_close(result, expected)


@pytest.mark.original_maths
def test_dropping_nothing_is_causal_attention():
    inputs, _ = make_inputs(2, 40, 4, 8, kv_heads=2, dtype=torch.float64)
    by_head = (x.transpose(1, 2) for x in inputs)
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    result = qk_sparse_attn(*inputs, *random_masks(inputs, 0))
    torch.testing.assert_close(result, expected.transpose(1, 2))


@pytest.mark.parametrize("chunk", [1, 1000, 2**22])
def test_chunks_match_the_definition(monkeypatch, chunk):
    monkeypatch.setattr(masked_attention, "CHUNK_SCORES", chunk)
    inputs, grad_out = make_inputs(1, 50, 4, 8, kv_heads=2, dtype=torch.float64)
    buckets, offsets = random_buckets(inputs, 3, lowest=-1), torch.tensor([0, 20, 45])
    results = output_and_gradients(
        lambda *x: hash_sparse_attn(*x, *buckets, scale=0.3, cu_seqlens=offsets), inputs, grad_out
    )
    expected = output_and_gradients(
        lambda *x: reference.dense_attn(*x, *buckets, offsets, True, 0.3), inputs, grad_out
    )
    torch.testing.assert_close(results, expected)


def test_gradcheck_also_when_q_is_k():
    inputs, _ = make_inputs(1, 12, 2, 3, dtype=torch.float64)
    (q, k, v), masks = (x.requires_grad_() for x in inputs), random_masks(inputs, 0.3)
    assert torch.autograd.gradcheck(lambda *x: qk_sparse_attn(*x, *masks), [q, k, v])
    assert torch.autograd.gradcheck(lambda q, v: qk_sparse_attn(q, q, v, *masks), [q, v])
