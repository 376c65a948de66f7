"""The definition against independent oracles, and the chunked CPU path against the definition."""

import pytest
import torch

from deltaformer_kernels import deltaformer_attn, deltaformer_values, reference
from deltaformer_kernels._shared.dev.testing import output_and_gradients
from deltaformer_kernels.testing import make_inputs


@pytest.mark.original_maths
def test_definition_matches_fla():
    naive = pytest.importorskip("fla.ops.deltaformer.naive").naive_deltaformer_attn
    inputs, grad_out = make_inputs(2, 70, 3, 16, beta_range=(-1, 2))
    ours = output_and_gradients(lambda *x: reference.dense_attn(*x, 0.25), inputs, grad_out)
    torch.testing.assert_close(ours, output_and_gradients(naive, inputs, grad_out))


@pytest.mark.original_maths
def test_two_tokens_by_hand():
    q = k = torch.zeros(1, 2, 1, 1)
    v, beta = torch.tensor([4.0, 10.0]).view(1, 2, 1, 1), torch.tensor([9.0, 0.5]).view(1, 2, 1)
    assert deltaformer_values(q, k, v, beta).flatten().tolist() == [4, 8]
    assert deltaformer_attn(q, k, v, beta).flatten().tolist() == [4, 6]


@pytest.mark.original_maths
def test_zero_beta_is_causal_attention():
    (q, k, v, beta), _ = make_inputs(2, 50, 6, 8, kv_heads=2, beta_range=(0, 0))
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(deltaformer_attn(q, k, v, beta), dense.transpose(1, 2))


@pytest.mark.parametrize(
    ("op", "definition"),
    [(deltaformer_attn, reference.dense_attn), (deltaformer_values, reference.dense_values)],
)
def test_chunks_match_the_definition(op, definition):
    inputs, grad_out = make_inputs(2, 600, 4, 16, kv_heads=2, dtype=torch.float64)
    torch.testing.assert_close(
        output_and_gradients(op, inputs, grad_out),
        output_and_gradients(lambda *x: definition(*x, 0.25), inputs, grad_out),
        rtol=1e-10,
        atol=1e-11,
    )


@pytest.mark.parametrize("op", [deltaformer_attn, deltaformer_values])
@pytest.mark.parametrize(
    "padding",
    [
        {},
        {"attention_mask": torch.tensor([[0, 1, 1, 0, 1, 1, 0]])},
        {"cu_seqlens": torch.tensor([0, 1, 1, 6])},
    ],
)
def test_gradcheck(op, padding):
    inputs, _ = make_inputs(1, 7, 2, 3, kv_heads=1, dtype=torch.float64, beta_range=(-2, 2))
    assert torch.autograd.gradcheck(
        lambda *x: op(*x, **padding), [x.requires_grad_() for x in inputs]
    )
