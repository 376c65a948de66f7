"""Ordinary inputs, through the CPU path, the interpreted kernels and the GPU."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltaformer_kernels import deltaformer_attn, deltaformer_values, reference
from deltaformer_kernels._shared.accuracy import assert_accurate
from deltaformer_kernels._shared.dev.testing import (
    GARBAGE,
    SHARP,
    fill_with_garbage,
    output_and_gradients,
    sharpen,
)
from deltaformer_kernels.testing import assert_matches_definition, make_inputs

pytestmark = pytest.mark.interpreted

# With two tokens, a softmax over one key has a gradient that cancels to zero in fp32.
CANCELLATION = 1e-5


@pytest.fixture
def make(device, dtype):
    return lambda *shape, **options: make_inputs(*shape, dtype=dtype, device=device, **options)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 129, 330])
@pytest.mark.parametrize("values", [False, True])
def test_lengths(make, tokens, values):
    assert_matches_definition(*make(2, tokens, 2, 64), values=values, atol=CANCELLATION)


@pytest.mark.parametrize("dim", [8, 16, 24, 40, 72, 128, 136, 256])
def test_head_sizes(make, dim):
    assert_matches_definition(*make(1, 200, 2, dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (3, 1), (6, 2)])
def test_grouped_heads(make, heads, kv_heads):
    assert_matches_definition(*make(2, 140, heads, 64, kv_heads=kv_heads))


@pytest.mark.parametrize("beta_range", [(0, 0), (1, 1), (-2, -1), (1, 4), (-3, 3)])
def test_beta_is_used_raw(make, beta_range):
    assert_matches_definition(*make(2, 200, 2, 64, beta_range=beta_range))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_scales(make, scale):
    assert_matches_definition(*make(1, 200, 2, 64), scale=scale)


@pytest.mark.original_maths
def test_attention_to_the_previous_token(make):
    """With P a shift and β = 1, a tile's inverse is dense and its entries do not decay."""
    (q, k, v, beta), grad_out = make(1, 200, 2, 64, beta_range=(1, 1))
    assert_matches_definition([q + 1.5 * k.roll(1, 1), k, v, beta], grad_out)


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize("values", [False, True])
@pytest.mark.original_maths
def test_sharp_heads(make, pattern, values):
    inputs, grad_out = make(1, 330, 1, 64)
    sharpen(*inputs[:2], pattern)
    assert_matches_definition(inputs, grad_out, values=values)


def test_key_key_variant(make):
    (_, *inputs), grad_out = make(2, 130, 2, 64)
    ours = output_and_gradients(lambda k, *x: deltaformer_values(k, k, *x), inputs, grad_out)

    def dense(k, *others):
        return reference.dense_values(k, k, *others, 0.125)

    exact = output_and_gradients(dense, [x.double() for x in inputs], grad_out)
    for results in zip(ours, exact, output_and_gradients(dense, inputs, grad_out), strict=True):
        assert_accurate(*results)


def test_beta_defaults_to_one_and_may_be_fp32(make):
    (q, k, v, beta), grad_out = make(1, 100, 2, 64, beta_range=(1, 1))
    assert_identical(deltaformer_attn(q, k, v), deltaformer_attn(q, k, v, beta))
    results = assert_matches_definition([q, k, v, beta.float() / 3], grad_out)
    assert results[-1].dtype == torch.float32


def test_chunk_size_changes_nothing(make):
    inputs, grad_out = make(2, 192, 2, 64)
    chunked = output_and_gradients(
        lambda *x: deltaformer_attn(*x, None, None, 48), inputs, grad_out
    )
    assert_identical(chunked, assert_matches_definition(inputs, grad_out))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("values", [False, True])
def test_ragged_padding_takes_no_part(make, device, mask_dtype, values):
    inputs, grad_out = make(5, 150, 2, 64)
    keep = torch.ones(5, 150, dtype=torch.bool, device=device)
    keep[0, :70] = keep[1, 60:] = keep[2, 5:140:3] = keep[3] = False
    for x in (*inputs, grad_out):
        x[~keep] = torch.nan
    mask = (keep * -0.5 if mask_dtype.is_floating_point else keep * 2).to(mask_dtype)
    for x in assert_matches_definition(inputs, grad_out, values=values, attention_mask=mask):
        assert not x[~keep].any()


@pytest.mark.parametrize("offset_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("on_cpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_ragged_packing(make, device, offset_dtype, on_cpu):
    inputs, grad_out = make(1, 480, 4, 64, kv_heads=2)
    offsets = torch.tensor([0, 0, 1, 65, 65, 270, 400], dtype=offset_dtype)
    for x in (*inputs, grad_out):
        x[:, 400:] = torch.nan
    offsets = offsets if on_cpu else offsets.to(device)
    for x in assert_matches_definition(inputs, grad_out, cu_seqlens=offsets):
        assert not x[:, 400:].any()


@pytest.mark.parametrize("garbage", GARBAGE)
def test_ragged_neighbours_cannot_poison_a_sequence(make, garbage):
    inputs, grad_out = make(1, 260, 2, 64)

    def middle():
        offsets = torch.tensor([0, 50, 200, 260])
        results = output_and_gradients(
            lambda *x: deltaformer_attn(*x, cu_seqlens=offsets), inputs, grad_out
        )
        return [x[:, 50:200] for x in results]

    clean = middle()
    for x in (*inputs, grad_out):
        fill_with_garbage(x, (0, [*range(50), *range(200, 260)]), garbage)
    assert_identical(middle(), clean)


@given(lengths=st.lists(st.integers(0, 140), max_size=4), tail=st.integers(0, 70))
def test_any_offsets(make, lengths, tail):
    offsets = torch.tensor([0, *accumulate(lengths)])
    inputs, grad_out = make(1, sum(lengths) + tail, 2, 64)
    assert_matches_definition(inputs, grad_out, cu_seqlens=offsets, atol=CANCELLATION)


@given(batch=st.integers(1, 3), tokens=st.integers(1, 150), rate=st.floats(0, 1))
def test_any_mask(make, device, batch, tokens, rate):
    mask = torch.rand(batch, tokens, generator=torch.Generator().manual_seed(tokens)) < rate
    inputs, grad_out = make(batch, tokens, 2, 64)
    assert_matches_definition(inputs, grad_out, attention_mask=mask.to(device), atol=CANCELLATION)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0)])
@pytest.mark.parametrize("masked", [False, True])
def test_no_tokens(make, device, batch, tokens, masked):
    inputs, grad_out = make(batch, tokens, 4, 64, kv_heads=2)
    mask = torch.ones(batch, tokens, device=device) if masked else None
    results = output_and_gradients(lambda *x: deltaformer_attn(*x, mask), inputs, grad_out)
    assert [x.shape for x in results] == [x.shape for x in (grad_out, *inputs)]


def _fused(x):
    return torch.cat([x, x, x], dim=2)[:, :, x.shape[2] : 2 * x.shape[2]]


def _heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _misaligned(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


def _every_other(x):
    return torch.stack([x, x], dim=-1)[..., 0]


@pytest.mark.parametrize("view", [_fused, _heads_first, _misaligned, _every_other])
def test_views(make, view):
    inputs, grad_out = make(2, 100, 2, 64)
    assert_matches_definition([view(x) for x in inputs], view(grad_out))


def test_expanded_inputs_and_gradient(make):
    inputs, grad_out = make(1, 100, 2, 64)
    inputs = [x.expand(2, *x.shape[1:]) for x in inputs]
    assert_matches_definition(inputs, grad_out.new_ones(()).expand(inputs[0].shape))


def test_inference_equals_training(make):
    inputs, grad_out = make(2, 150, 2, 64)
    with torch.inference_mode():
        out = deltaformer_attn(*inputs)
    assert_identical(out, output_and_gradients(deltaformer_attn, inputs, grad_out)[0])
