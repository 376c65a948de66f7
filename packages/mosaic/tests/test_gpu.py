"""What only a GPU shows: every config, production sizes, huge tensors, races and bounds."""

import pytest
import torch

from mosaic_kernels import attn_topk, mosaic_attn_func, mosaic_sparse_attn, reference
from mosaic_kernels._shared.dev.testing import assert_same_but_for_rounding, output_and_gradients
from mosaic_kernels.testing import (
    assert_mixture_matches_definition,
    assert_sparse_matches_definition,
    make_inputs,
    random_blocks,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.mark.parametrize("dim", [16, 64, 104, 128, 256])
@pytest.mark.parametrize("block_size", [16, 64, 96, 128, 256])
def test_every_config(dim, block_size):
    dtype = torch.float16 if dim == 104 else torch.bfloat16
    inputs, grad_out = make_inputs(1, 3001, 3, dim, kv_heads=1, dtype=dtype, device="cuda")
    indices = random_blocks(inputs[1], block_size, 5, popular=1)
    assert_sparse_matches_definition(inputs, grad_out, indices, block_size)


@pytest.mark.parametrize(
    ("dim", "portable"), [(64, 0), (128, 0), (200, 0), (64, 1), (128, 1), (256, 1)]
)
def test_the_mixture(monkeypatch, dim, portable):
    if portable:
        monkeypatch.setattr("mosaic_kernels._shared.flash.config.architecture", lambda: 80)
    inputs, grad_out = make_inputs(2, 3072, 4, dim, kv_heads=2, **BF16)
    assert_mixture_matches_definition(inputs, grad_out, 1024, 128, 4)


def test_selection_among_more_blocks_than_a_warp_rereads_at_once():
    (q, k, *_), _ = make_inputs(1, 1500, 4, 64, kv_heads=2, device="cuda")
    scores = reference.block_scores(q.double(), k.double(), False)
    chosen = scores.gather(-1, attn_topk(q, k, 24).long())
    torch.testing.assert_close(chosen, scores.topk(24).values, rtol=0, atol=1e-4)


def test_the_models_size_repeats_and_matches_the_chunked_reference():
    (q, k, v, _), grad_out = make_inputs(1, 49152, 4, 64, kv_heads=1, **BF16)
    indices = random_blocks(k, 128, 24, popular=3)
    op = lambda *x: mosaic_sparse_attn(*x, indices, 128)  # noqa: E731
    saved = reference.forward(q, k, v, indices, 128, 0.125)
    expected = [saved[0], *reference.backward(grad_out, None, q, k, v, *saved, 128, 0.125)]
    first = output_and_gradients(op, [q, k, v], grad_out)
    assert_same_but_for_rounding(first, expected)
    for _ in range(20):
        again = output_and_gradients(op, [q, k, v], grad_out)
        assert torch.equal(again[0], first[0])
        assert_same_but_for_rounding(again, first)


def test_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 44 * 2**30:
        pytest.skip("needs 44 GiB of free GPU memory")
    inputs, grad_out = make_inputs(66, 16384, 32, 64, kv_heads=2, **BF16)
    assert grad_out.numel() > 2**31
    op = lambda *x: mosaic_attn_func(*x, 128, 128, 1, False)  # noqa: E731
    *results, grad_weights = output_and_gradients(op, inputs, grad_out)
    last = [*(x[-1:] for x in inputs[:3]), inputs[3][:, -1:]]
    expected = output_and_gradients(op, last, grad_out[-1:])
    assert_same_but_for_rounding([*(x[-1:] for x in results), grad_weights[:, -1:]], expected)


def test_under_compute_sanitizer(sanitize):
    names = "forward|backward|pool|score|pick|lists|invert|statistics|ungate|gradients"
    assert "ERROR SUMMARY: 0 errors" in sanitize(f"^({names})_kernel")
