"""The definition against independent oracles, and the CPU path's gradients."""

import math

import pytest
import torch

from mla_topk_kernels import attention_target, sparse_mla
from mla_topk_kernels._shared.offsets import key_rows
from mla_topk_kernels.absorbed import reference
from mla_topk_kernels.absorbed.testing import assert_matches_definition, make_inputs


@pytest.mark.original_maths
def test_definition_matches_sdpa_row_by_row():
    q, kv, indices, *_ = make_inputs(20, 3, 6, 12, 8, dtype=torch.float64)
    ranges = torch.tensor([[0, t + 1] for t in range(20)])
    rows, no_sink = key_rows(indices, ranges, 20), torch.full((3,), -math.inf)
    out, lse = reference.masked_attention(q, kv, rows, no_sink, 8, 0.3)
    for t in range(20):
        keys = kv[indices[t][indices[t] >= 0]]
        expected = torch.nn.functional.scaled_dot_product_attention(q[t], keys, keys, scale=0.3)
        torch.testing.assert_close(out[t], expected[:, :8])
        torch.testing.assert_close(lse[t], (0.3 * q[t] @ keys.T).logsumexp(-1))


@pytest.mark.original_maths
def test_a_sink_by_hand():
    """Equal scores, and sinks worth none and two keys. Indices count from the sequence's start."""
    q, kv = torch.zeros(3, 2, 1), torch.tensor([[100.0], [2.0], [6.0]])
    indices, offsets = torch.tensor([[1, 0, -1]] * 3), torch.tensor([0, 1, 3])
    sink = torch.tensor([-math.inf, math.log(2)])
    out, lse = sparse_mla(q, kv, indices, offsets, dim_v=1, sink=sink)
    assert out[2].flatten().tolist() == pytest.approx([4, 2])
    assert lse[2].exp().tolist() == pytest.approx([2, 4])
    mass = attention_target(q, kv, indices, lse, offsets, normalize=False)
    torch.testing.assert_close(mass[1:], torch.tensor([[0, 4 / 3, 0], [0.75, 0.75, 0]]))
    assert attention_target(q, kv, indices, lse, offsets)[2].tolist() == [0.5, 0.5, 0]


def test_gradcheck():
    q, kv, indices, *_ = make_inputs(7, 2, 4, 5, 3, dtype=torch.float64)
    offsets, leaves = torch.tensor([0, 2, 6]), (q, kv, torch.randn(2).double())
    assert torch.autograd.gradcheck(
        lambda q, kv, sink: sparse_mla(q, kv, indices, offsets, dim_v=3, sink=sink),
        [x.requires_grad_() for x in leaves],
    )


def test_many_chunks_in_float64(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 2000)
    x = make_inputs(50, 3, 20, 12, 8, dtype=torch.float64)
    results = assert_matches_definition(x, torch.randn(3).double(), atol=1e-12)
    assert {result.dtype for result in results.values()} == {torch.float64}
