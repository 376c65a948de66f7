"""`fp8=True` errs at most twice as much as the same rounding in plain PyTorch."""

from functools import partial

import pytest
import torch

from mosaic_kernels import maths, mosaic_sparse_attn, reference
from mosaic_kernels._shared.accuracy import assert_accurate, get_err_ratio
from mosaic_kernels._shared.dev.testing import SHARP, acting_as, nan_filled_buffers, sharpen
from mosaic_kernels._shared.layers import without_padding
from mosaic_kernels._shared.scoring import Scoring, pack_parameters
from mosaic_kernels.grids import Orders
from mosaic_kernels.testing import make_inputs, random_blocks

interpreted = pytest.mark.interpreted


def assert_matches_plain_rounding(q, k, v, blocks, size, key_mask=None, order=None, **parameters):
    """Return the output's relative error."""
    options = {"key_mask": key_mask, "order": order, "return_lse": True, **parameters}
    with nan_filled_buffers():
        results = mosaic_sparse_attn(q, k, v, blocks, size, fp8=True, **options)
    scoring = Scoring.of(maths, q.shape[3] ** -0.5, q.shape[2], pack_parameters(maths, parameters))
    inputs = q, without_padding(k, key_mask), without_padding(v, key_mask)
    others = blocks, size, scoring, key_mask, Orders(order, order)
    exact = reference.forward(*(x.double() for x in inputs), *others)
    plain = reference.forward(*inputs, *others, fp8=True)
    for name, *each in zip(("out", "lse"), results, exact, plain, strict=False):
        assert_accurate(*each, name)
    return get_err_ratio(results[0], exact[0])


def inputs_for(device, dtype, dim=64, size=64, tokens=300, n=None):
    """With a batch of n, and as many KV heads."""
    n = n or (1 if device == "cpu" else 2)
    (q, k, v, _), _ = make_inputs(n, tokens, 2 * n, dim, kv_heads=n, dtype=dtype, device=device)
    return q, k, v, random_blocks(k, size, 3)


@pytest.mark.parametrize(
    ("dim", "size"),
    [(64, 128), (128, 64), (128, 128), (256, 64), (200, 256), (96, 96), (24, 16), (64, 64)],
)
@interpreted
def test_ragged_sizes(device, dtype, dim, size):
    assert 0.02 < assert_matches_plain_rounding(*inputs_for(device, dtype, dim, size), size) < 0.07


@interpreted
def test_what_all_keys_share_costs_no_accuracy(device, dtype):
    q, k, v, blocks = inputs_for(device, dtype)
    assert assert_matches_plain_rounding(q, k + 30, v, blocks, 64) < 0.07


@interpreted
def test_blocks_of_very_different_sizes(device, dtype):
    q, k, v, blocks = inputs_for(device, dtype)
    v[:, :64] *= 2000
    v[:, 64:128] = 0
    k[:, 128:192] /= 1000
    q[:, ::3] = 0
    assert_matches_plain_rounding(q, k, v, blocks, 64)


@pytest.mark.parametrize("pattern", SHARP)
@interpreted
def test_sharp_heads(device, dtype, pattern):
    q, k, v, _ = inputs_for(device, dtype)
    sharpen(q, k, pattern)
    assert_matches_plain_rounding(q, k, v, random_blocks(k, 64, 5), 64)


@interpreted
def test_ragged_padding_in_an_order_with_an_empty_row(device, dtype):
    q, k, v, blocks = inputs_for(device, dtype, n=2)
    keep, order = torch.rand(2, 300, device=device) > 0.3, torch.randperm(300, device=device)
    keep[0, order[:64]], blocks[:, 1] = False, -1
    k[~keep] = v[~keep] = torch.nan
    assert_matches_plain_rounding(q, k + 5, v, blocks, 64, keep, order)


@interpreted
def test_an_edited_score_sees_the_keys_mean(device, dtype):
    q, k, v, blocks = inputs_for(device, dtype)
    assert_matches_plain_rounding(q, k + 3, v, blocks, 64, softcap=2.0)


@pytest.mark.original_maths
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@interpreted
def test_what_is_not_finite_reaches_only_those_who_see_it(device, dtype, value):
    q, k, v, _ = inputs_for(device, dtype, tokens=256)
    k[:, 0, :, 0] = v[:, 64, :, 0] = q[:, 128, :, 0] = value
    own = torch.arange(4, device=device).view(1, 4, 1, 1)
    finite = mosaic_sparse_attn(q, k, v, own, 64, fp8=True).isfinite().all(3)
    assert not finite[:, :129].any()
    assert finite[:, 129:].all()


@pytest.mark.parametrize(("tokens", "keys"), [(0, 70), (70, 0), (70, 200)])
@interpreted
def test_other_keys_than_queries(device, dtype, tokens, keys):
    q, k, v, _ = inputs_for(device, dtype)
    blocks = torch.arange(3, device=device).expand(1, -(-tokens // 64), 1, 3)
    assert_matches_plain_rounding(q[:, :tokens], k[:, :keys], v[:, :keys], blocks, 64)


def test_it_compiles_whole_and_has_no_backward(device, dtype):
    q, k, v, blocks = inputs_for(device, dtype)
    attend = partial(mosaic_sparse_attn, q, k, v, blocks, 64, fp8=True)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(), attend())
    q.requires_grad_()
    with pytest.raises(NotImplementedError, match="fp8=True is for inference"):
        attend().sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_a_long_row_loses_no_small_terms(size):
    """The tensor cores' own sums of FP8 products would: they keep 14 bits."""
    (q, k, v, _), _ = make_inputs(1, 2**16, 1, 128, dtype=torch.bfloat16, device="cuda")
    every = torch.arange(2**16 // size, device="cuda").view(1, 1, 1, -1)
    assert assert_matches_plain_rounding(q[:, :size], k, v + 4, every, size) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [86, 120])
def test_other_cards(arch):
    with acting_as(arch):
        assert_matches_plain_rounding(*inputs_for("cuda", torch.bfloat16, 128), 64)
