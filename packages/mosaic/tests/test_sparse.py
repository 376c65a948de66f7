"""`mosaic_sparse_attn` on the CPU path, in the interpreter and on the GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mosaic_kernels import mosaic_sparse_attn, reference
from mosaic_kernels._shared.dev.testing import (
    HUGE,
    SHARP,
    assert_is_mean,
    assert_op_accurate,
    huge_like,
    output_and_gradients,
    sharpen,
)
from mosaic_kernels.testing import assert_sparse_matches_definition, make_inputs, random_blocks

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize(
    ("tokens", "block_size"), [(300, 128), (150, 64), (100, 48), (9, 16), (70, 512)]
)
def test_ragged_lengths(device, dtype, tokens, block_size):
    inputs, grad_out = make_inputs(2, tokens, 2, 64, kv_heads=1, dtype=dtype, device=device)
    indices = random_blocks(inputs[1], block_size, 2)
    assert_sparse_matches_definition(inputs, grad_out, indices, block_size)


@pytest.mark.parametrize("slots", [0, 3, 70])
def test_ragged_lists_with_bad_and_repeated_indices(device, dtype, slots):
    inputs, grad_out = make_inputs(1, 200, 2, 64, dtype=dtype, device=device)
    indices = torch.randint(-3, 7, (1, 4, 2, slots), device=device)
    indices[indices == 6] = 2**32 + 1  # which is block 1 if cut to 32 bits
    indices[0, 1] = -1
    out, grad_q, *_ = assert_sparse_matches_definition(inputs, grad_out, indices, 64)
    assert not out[0, 64:128].any()
    assert not grad_q[0, 64:128].any()


def test_ragged_popularity(device, dtype):
    """Everyone's choice makes a list so long that the backward splits it."""
    inputs, grad_out = make_inputs(1, 64 * 19, 1, 64, dtype=dtype, device=device)
    indices = random_blocks(inputs[1], 64, 2, popular=2)
    assert_sparse_matches_definition(inputs, grad_out, indices, 64)


def test_the_longest_lists_start_first(kernel_device):
    from mosaic_kernels.kernels.invert import invert

    lists = torch.tensor([[4, 1], [4, 1], [4, 3], [4, 1], [0, 3]]).int().to(kernel_device)
    _, tables, parts = invert(lists[None, :, None], 5)
    block, start, end = tables[0, 0, : 3 * parts].view(-1, 3)[-5:].T.tolist()
    assert block == [4, 1, 3, 0, 2]
    choosers = [sorted(tables[0, 0, a:b].tolist()) for a, b in zip(start, end, strict=True)]
    assert choosers == [[0, 1, 2, 3], [0, 1, 3], [2, 4], [4], []]


@pytest.mark.parametrize(("groups", "ratio"), [(2, 1), (4, 1), (2, 2), (4, 2)])
def test_ragged_slabs(kernel_device, dtype, groups, ratio, monkeypatch):
    """The backward takes some of a row's groups of heads at a time, or some of the rows."""
    monkeypatch.setattr("mosaic_kernels.kernels.config.SLAB_PAIRS", groups * ratio * 70 * 64)
    inputs, grad_out = make_inputs(
        3, 70, 3 * ratio, 64, kv_heads=3, dtype=dtype, device=kernel_device
    )
    assert_sparse_matches_definition(inputs, grad_out, random_blocks(inputs[1], 64, 1), 64)


@given(st.data())
def test_any_shape(device, dtype, data):
    batch, kv_heads, ratio = (data.draw(st.integers(1, n)) for n in (2, 2, 3))
    tokens, size = data.draw(st.integers(8, 140)), data.draw(st.sampled_from([64, 128]))
    inputs, grad_out = make_inputs(
        batch, tokens, kv_heads * ratio, 64, kv_heads=kv_heads, dtype=dtype, device=device
    )
    shape = batch, -(-tokens // size), kv_heads, data.draw(st.integers(1, 4))
    indices = torch.randint(-1, 4, shape, device=device)
    assert_sparse_matches_definition(inputs, grad_out, indices, size)


@pytest.mark.parametrize("scale", [0.4, 0.0, -0.2])
def test_scales(device, dtype, scale):
    inputs, grad_out = make_inputs(1, 100, 1, 24, dtype=dtype, device=device)
    assert_sparse_matches_definition(inputs, grad_out, random_blocks(inputs[1], 64, 2), 64, scale)


def test_very_negative_scores_beside_a_part_filled_block(device, dtype):
    """The keys past T score 0, which would overflow exp(0 - lse)."""
    inputs, grad_out = make_inputs(1, 70, 1, 64, dtype=dtype, device=device)
    inputs[:2] = inputs[0] + 4, inputs[1] - 4
    assert_sparse_matches_definition(inputs, grad_out, random_blocks(inputs[1], 64, 2), 64)


def test_lse_and_its_gradient(device, dtype):
    (q, k, v, _), grad_out = make_inputs(1, 100, 2, 64, kv_heads=1, dtype=dtype, device=device)
    indices = random_blocks(k, 64, 1)
    assert_op_accurate(
        lambda q, k: mosaic_sparse_attn(q, k, v, indices, 64, return_lse=True)[1],
        lambda q, k: reference.dense_attn(q, k, v.to(k.dtype), indices, 64, 0.125)[1],
        {"q": q, "k": k},
        grad_out[..., 0],
    )
    _, lse = mosaic_sparse_attn(q, k, v, indices - 9, 64, return_lse=True)
    assert lse.dtype == torch.float32
    assert lse.isneginf().all()


def test_views_and_an_expanded_gradient(device, dtype):
    fused = torch.randn(100, 2, 4, 64, dtype=dtype, device=device).transpose(0, 1)
    inputs = fused.split([2, 1, 1], dim=2)
    indices = random_blocks(inputs[1], 64, 2).flip(-1)[..., ::2]
    assert_sparse_matches_definition(inputs, fused.new_ones(()).expand(2, 100, 2, 64), indices, 64)


def test_nan_stays_out_of_other_samples_and_blocks_not_chosen(device, dtype):
    (q, k, v, _), grad_out = make_inputs(2, 100, 1, 64, dtype=dtype, device=device)
    indices = torch.ones(2, 2, 1, 1, dtype=torch.int32, device=device)
    for x in (q, k, v, grad_out):
        x[1] = torch.nan
    k[0, :64] = v[0, :64] = torch.nan
    results = output_and_gradients(
        lambda *x: mosaic_sparse_attn(*x, indices, 64), [q, k, v], grad_out
    )
    assert all(x[0].isfinite().all() for x in results)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 20), (2, 0)])
def test_empty(device, dtype, batch, tokens):
    inputs, grad_out = make_inputs(batch, tokens, 2, 64, dtype=dtype, device=device)
    assert_sparse_matches_definition(inputs, grad_out, random_blocks(inputs[1], 16, 2), 16)


@pytest.mark.parametrize("size", HUGE)
@pytest.mark.original_maths
def test_huge_equal_scores_give_the_mean(device, dtype, size):
    (q, _, v, _), _ = make_inputs(1, 300, 1, 128, dtype=dtype, device=device)
    q = huge_like(q, size)
    out = mosaic_sparse_attn(q, q.abs(), v, random_blocks(q, 128, 3), 128)
    assert_is_mean(out[0, :, 0], v[0, :, 0], torch.ones(300, 300))


def test_softcap(device, dtype):
    inputs, grad_out = make_inputs(1, 300, 2, 64, kv_heads=1, dtype=dtype, device=device)
    indices = random_blocks(inputs[1], 128, 2)
    out = assert_sparse_matches_definition(inputs, grad_out, indices, 128, softcap=1.0)[0]
    assert (out - mosaic_sparse_attn(*inputs[:3], indices, 128)).abs().max() > 0.1


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.original_maths
def test_sharp_heads(device, dtype, pattern):
    inputs, grad_out = make_inputs(1, 256, 2, 64, kv_heads=1, dtype=dtype, device=device)
    sharpen(*inputs[:2], pattern)
    indices = torch.tensor([[0, 2], [0, 1], [1, 2], [3, 1]], device=device).view(1, 4, 1, 2)
    assert_sparse_matches_definition(inputs, grad_out, indices, 64)
