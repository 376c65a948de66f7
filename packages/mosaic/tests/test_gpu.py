"""What only a GPU shows: every config, production sizes, huge tensors, races and bounds."""

from functools import partial

import pytest
import torch

from mosaic_kernels import attn_topk, maths, mosaic_attn_func, mosaic_sparse_attn, reference
from mosaic_kernels._shared.dev.testing import (
    SHARP,
    acting_as,
    assert_repeats,
    assert_same_but_for_rounding,
    deterministic,
    output_and_gradients,
    sharpen,
)
from mosaic_kernels._shared.scoring import Scoring
from mosaic_kernels.testing import (
    assert_mixture_matches_definition,
    assert_sparse_matches_definition,
    make_inputs,
    random_blocks,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.mark.parametrize("dim", [16, 64, 88, 104, 128, 160, 256])
@pytest.mark.parametrize("block_size", [16, 64, 96, 128, 256])
def test_every_config(dim, block_size):
    dtype = torch.float16 if dim in (88, 104) else torch.bfloat16
    inputs, grad_out = make_inputs(1, 3001, 3, dim, kv_heads=1, dtype=dtype, device="cuda")
    indices = random_blocks(inputs[1], block_size, 5, popular=1)
    assert_sparse_matches_definition(inputs, grad_out, indices, block_size)


@pytest.mark.parametrize(
    ("dim", "card"), [(64, 90), (128, 90), (200, 90), (64, 86), (128, 86), (256, 86)]
)
def test_the_mixture(dim, card):
    inputs, grad_out = make_inputs(2, 3072, 4, dim, kv_heads=2, **BF16)
    with acting_as(card):
        assert_mixture_matches_definition(inputs, grad_out, 1024, 128, 4)


@pytest.mark.parametrize(("dim", "block_size"), [(64, 128), (128, 128), (256, 128), (64, 48)])
def test_gradients_repeat(dim, block_size):
    (*inputs, _), grad_out = make_inputs(2, 3001, 4, dim, kv_heads=2, **BF16)
    indices = random_blocks(inputs[1], block_size, 3, popular=1)
    indices[:, ::3, :, 1] = -1
    op = partial(mosaic_sparse_attn, block_indices=indices, block_size=block_size)
    with deterministic():
        assert_sparse_matches_definition(inputs, grad_out, indices, block_size)
    assert_repeats(lambda: output_and_gradients(op, inputs, grad_out))


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.original_maths
def test_sharp_heads(dim, pattern):
    inputs, grad_out = make_inputs(1, 1100, 2, dim, **BF16)
    sharpen(*inputs[:2], pattern)
    assert_sparse_matches_definition(inputs[:3], grad_out, random_blocks(inputs[1], 128, 6), 128)
    assert_mixture_matches_definition(inputs, grad_out, 512, 128, 2)


def test_selection_among_more_blocks_than_a_warp_rereads_at_once():
    (q, k, *_), _ = make_inputs(1, 1500, 4, 64, kv_heads=2, device="cuda")
    scores = reference.block_scores(q.double(), k.double(), False)
    chosen = scores.gather(-1, attn_topk(q, k, 24).long())
    torch.testing.assert_close(chosen, scores.topk(24).values, rtol=0, atol=1e-4)


def test_the_models_size_repeats_and_matches_the_chunked_reference():
    (q, k, v, _), grad_out = make_inputs(1, 49152, 4, 64, kv_heads=1, **BF16)
    indices = random_blocks(k, 128, 24, popular=3)
    op = lambda *x: mosaic_sparse_attn(*x, indices, 128)  # noqa: E731
    scoring = Scoring.of(maths, 0.125, q.shape[2])
    saved = reference.forward(q, k, v, indices, 128, scoring)
    expected = [saved[0], *reference.backward(grad_out, None, q, k, v, *saved, 128, scoring)]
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
    names = "forward|backward|queries|pool|score|pick|lists|turns|invert|prepare|ungate|gradients"
    names += "|unpool|blend|unblend|padding|quantize"
    assert "ERROR SUMMARY: 0 errors" in sanitize(f"^({names})_kernel")
