"""`attn_topk` and `mosaic_attn_func` on the CPU path, in the interpreter and on the GPU."""

import numpy as np
import pytest
import torch

from mosaic_kernels import attn_topk, block_means, mosaic_attn_func, reference
from mosaic_kernels._shared.dev.testing import assert_op_accurate, deterministic, nan_filled_buffers
from mosaic_kernels._shared.runtime.dispatch import interpreting
from mosaic_kernels.testing import (
    assert_mixture_matches_definition,
    make_inputs,
    mixture_by_definition,
)

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("grouping", ["released", "gqa"])
@pytest.mark.parametrize(("blocks", "count"), [(37, 5), (35, 36), (3, 5), (0, 2), (4, 0)])
def test_ragged_topk(device, grouping, blocks, count):
    (q, k, *_), _ = make_inputs(2, blocks, 6, 24, kv_heads=2, device=device)
    with nan_filled_buffers(), torch.autocast(device):
        result = attn_topk(q.requires_grad_(), k, count, head_grouping=grouping)
    assert result.dtype == torch.int32
    assert torch.equal(result, reference.topk(q.double(), k.double(), count, grouping == "gqa"))


def test_ties_go_to_the_earlier_block(device, dtype):
    q, k = torch.randint(-1, 2, (2, 1, 40, 1, 8), device=device).to(dtype)
    q[0, 0] = 0
    result = attn_topk(q, k, 12)
    assert result[0, 0, 0].tolist() == list(range(12))
    assert torch.equal(result, reference.topk(q.double(), k.double(), 12, False))


def test_pooling_does_not_round(device, dtype):
    """Block 1's mean key beats block 0's by less than half precision can hold."""
    q, k, v = torch.ones(3, 1, 128, 1, 64, dtype=dtype, device=device)
    k[0, 64, 0, 0] += 2**-7
    v[0, :64] = 0
    weights = torch.tensor([0.0, 0, 1], device=device).view(3, 1, 1, 1, 1).expand(3, 1, 128, 1, 1)
    assert mosaic_attn_func(q, k, v, weights, 64, 64, 1, False).min() > 0.9


@pytest.mark.parametrize(
    ("tokens", "window", "size", "count", "compress", "grouping"),
    [
        (300, 256, 128, 2, True, "released"),
        (200, 50, 64, 2, True, "gqa"),
        (150, 1024, 64, 9, False, "released"),
        (150, 7, 64, 0, True, "released"),
        (70, 32, 32, 2, True, "released"),
        (0, 32, 32, 2, True, "released"),
    ],
)
def test_ragged_mixture(device, dtype, tokens, window, size, count, compress, grouping):
    inputs, grad_out = make_inputs(2, tokens, 4, 64, kv_heads=2, dtype=dtype, device=device)
    if compress and count:
        inputs[3] -= 0.3  # weights are used as given, whatever their sign
    assert_mixture_matches_definition(inputs, grad_out, window, size, count, compress, grouping)


def test_sizes_may_come_from_numpy(device, dtype):
    inputs, _ = make_inputs(1, 70, 1, 64, dtype=dtype, device=device)
    expected = mosaic_attn_func(*inputs, 32, 64, 1, False)
    assert torch.equal(mosaic_attn_func(*inputs, *np.array([32, 64, 1]), False), expected)


def test_inference_matches_training(device, dtype):
    inputs, _ = make_inputs(2, 150, 2, 64, dtype=dtype, device=device)
    with nan_filled_buffers():
        plain = mosaic_attn_func(*inputs, 64, 64, 2, False)
    q, k, v, weights = (x.requires_grad_() for x in inputs)
    assert torch.equal(plain, mosaic_attn_func(q, k, v, list(weights), 64, 64, 2, False))


def test_the_local_branch_left_alone_has_weight_one(device, dtype):
    inputs, _ = make_inputs(1, 100, 2, 64, dtype=dtype, device=device)
    inputs[3] += 0.1
    alone = mosaic_attn_func(*inputs, 40, 128, 0, False, True)
    torch.testing.assert_close(alone, mosaic_attn_func(*inputs, 40, 64, 0, True))


@pytest.mark.parametrize("weights", [None, [None] * 3])
def test_ragged_windows_alone(device, dtype, weights):
    inputs, grad_out = make_inputs(2, 210, 2, 64, kv_heads=1, dtype=dtype, device=device)
    assert_op_accurate(
        lambda *x: mosaic_attn_func(*x, weights, 100, None, None, True),
        lambda *x: reference.dense_attn(*x, None, 100, 0.125)[0],
        dict(zip("qkv", inputs, strict=False)),
        grad_out,
    )


def test_equal_blocks_tie(device):
    q, k = (torch.randn(1, blocks, 2, 64, device=device) for blocks in (301, 1))
    if interpreting():  # its dot is NumPy's, which rounds equal columns apart on some CPUs
        q, k = (8 * q).round(), (8 * k).round()
    assert (attn_topk(q, k.expand_as(q), 4).cpu() == torch.arange(4)).all()


def test_the_mean_of_a_part_filled_block(device, dtype):
    x = torch.randn(2, 70, 3, 8, dtype=dtype, device=device)
    expected = torch.stack([part.float().mean(1) for part in x.split(32, 1)], 1)
    torch.testing.assert_close(block_means(x, 32), expected)


def test_the_means_have_a_second_derivative(device):
    x = torch.randn(2, 70, 3, 8, device=device, requires_grad=True)
    keep = torch.rand(2, 70, device=device) < 0.7

    def curvature(means):
        (slope,) = torch.autograd.grad(means.pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad((slope * x.detach()).sum(), x)

    torch.testing.assert_close(
        curvature(block_means(x, 32, attention_mask=keep)), curvature(reference.pool(x, 32, keep))
    )


def test_softcap_reaches_every_branch(device, dtype):
    (q, k, v, weights), grad_out = make_inputs(
        1, 300, 2, 64, kv_heads=1, dtype=dtype, device=device
    )
    inputs = [q + 1, k + 1, v, weights]  # so that the means' scores are large enough to be capped
    assert_mixture_matches_definition(inputs, grad_out, 100, 64, 2, softcap=5.0)
    assert_op_accurate(
        lambda *x: mosaic_attn_func(*x, None, 100, 64, 2, True, softcap=2.0),
        lambda *x: reference.dense_attn(*x, None, 100, 0.125, softcap=2.0)[0],
        {"q": q, "k": k, "v": v},
        grad_out,
    )


def test_softmax_scale_reaches_every_branch(device, dtype):
    (q, k, v, weights), grad_out = make_inputs(1, 150, 1, 64, dtype=dtype, device=device)
    inputs = [q + 0.5, k + 0.5, v, weights]
    definition = mixture_by_definition(inputs, 100, 64, 2, True, "released")
    assert_op_accurate(
        lambda *x: mosaic_attn_func(*x, 100, 64, 2, False, softmax_scale=0.25),
        lambda q, *others: definition(2 * q, *others),
        dict(zip(("q", "k", "v", "weights"), inputs, strict=True)),
        grad_out,
    )
    with pytest.raises(ValueError, match="softmax_scale must be positive, got -1"):
        mosaic_attn_func(*inputs, 100, 64, 2, False, softmax_scale=-1)


@pytest.mark.interpreted
def test_ragged_gradients_in_order(device, dtype):
    inputs, grad_out = make_inputs(2, 200, 2, 64, kv_heads=1, dtype=dtype, device=device)
    with deterministic():
        assert_mixture_matches_definition(inputs, grad_out, 90, 64, 2)
