"""Ordinary inputs, on the CPU path and through each GPU kernel."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mla_topk_kernels import attention_target, dense_attention_target, sparse_mla
from mla_topk_kernels._shared.accuracy import assert_accurate
from mla_topk_kernels._shared.dev.testing import (
    GARBAGE,
    HUGE,
    SHARP,
    assert_is_mean,
    fill_with_garbage,
    sharpen,
)
from mla_topk_kernels._shared.offsets import key_rows, prepare_key_ranges
from mla_topk_kernels.absorbed import reference
from mla_topk_kernels.absorbed.testing import assert_matches_definition, make_inputs, results_of

# A softmax over one key has a gradient that cancels to zero in fp32.
CANCELLATION = 1e-5


def slow(*values):
    """Cases whose size matters to the kernels, and only makes the CPU path slow."""
    return [pytest.param(x, marks=pytest.mark.release) for x in values]


@pytest.fixture(params=[*slow((64, 576, 512)), (5, 40, 32)], ids=["wide", "toy"])
def make(request, device, dtype):
    heads, dim, dim_v = request.param

    def make(tokens, topk, **options):
        return make_inputs(tokens, heads, topk, dim, dim_v, dtype=dtype, device=device, **options)

    return make


@pytest.mark.parametrize("heads", [1, 16, 24, 33, *slow(64, 100, 128, 130)])
def test_head_counts(device, dtype, heads):
    assert_matches_definition(make_inputs(150, heads, 130, dtype=dtype, device=device))


@pytest.mark.parametrize(
    ("heads", "dim", "dim_v"), [(128, 512, 512), (40, 16, 8), (4, 136, 72), (20, 576, 576)]
)
def test_channel_counts(device, dtype, heads, dim, dim_v):
    x = make_inputs(140, heads, 100, dim, dim_v, dtype=dtype, device=device)
    assert_matches_definition(x, sink=torch.randn(heads, device=device))


@pytest.mark.parametrize("topk", [1, 63, 64, 65, 600])
def test_any_k(make, topk):
    assert_matches_definition(make(140, topk), atol=CANCELLATION)


@pytest.mark.parametrize("sm_scale", [0.1352, 0.0, -0.05])
def test_scales(make, sm_scale):
    assert_matches_definition(make(100, 80), sm_scale=sm_scale)


def test_sinks_of_any_size(make, device):
    x = make(100, 70)
    x.indices[7] = -1
    sink = 3 * torch.randn(x.q.shape[1], device=device)
    sink[:3] = torch.tensor([-math.inf, -200, 200])
    results = assert_matches_definition(x, sink)
    assert torch.equal(results["lse"][7], sink)


def test_a_nan_or_an_infinite_sink_shows_in_lse(make, device):
    q, kv, indices, grad_out, _ = make(100, 70)
    sink = torch.zeros(q.shape[1], device=device)
    sink[:2], q[:, 2] = torch.tensor([math.inf, math.nan]), math.nan
    lse = sparse_mla(q, kv, indices, dim_v=grad_out.shape[2], sink=sink)[1]
    assert lse[:, 0].isposinf().all()
    assert lse[:, 1:3].isnan().all()
    assert lse[:, 3:].isfinite().all()


def test_dense_target_without_keys_or_queries(make, device):
    q, kv, *_ = make(10, 4)
    ranges = torch.tensor([[0, 5]] * 10, device=device)
    assert dense_attention_target(q, kv[:0], key_ranges=ranges).shape == (10, 0)
    assert dense_attention_target(q, kv, queries=slice(4, 4)).shape == (0, 10)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_ragged_indices_are_ignored_wherever_they_stand(make, device, index_dtype):
    x = make(120, 300)
    limits = torch.iinfo(index_dtype)
    wrapping = 2**32 if index_dtype == torch.int64 else -2
    junk = torch.tensor([-1, 120, limits.min, limits.max, wrapping], dtype=index_dtype)
    indices = torch.where(x.indices < 0, junk.repeat(60).to(device), x.indices)
    indices[::3] = indices[::3].flip(1)  # whole tiles of padding come first
    indices[1::3] = indices[1::3, torch.randperm(300)]
    indices[2::3] = indices[2::3].roll(-2, 1)  # or lie between valid ones
    indices[:, 150] = torch.arange(1, 121)  # just after the query
    indices[40] = -1
    results = assert_matches_definition(x._replace(indices=indices))
    assert results["lse"][40].isneginf().all()
    assert not any(results[name][40].any() for name in ("out", "grad_q", "target"))


@pytest.mark.parametrize(("on_cpu", "garbage"), [(True, "nan"), *((False, x) for x in GARBAGE)])
def test_ragged_packing_keeps_garbage_out(make, device, on_cpu, garbage):
    x = make(200, 90)
    offsets = torch.tensor([0, 0, 30, 30, 170, 190], device="cpu" if on_cpu else device)
    clean = assert_matches_definition(x, offsets=offsets)
    for tensor in (x.q, x.kv, x.grad_out, x.grad_lse):
        fill_with_garbage(tensor, [*range(30), *range(170, 200)], garbage)
    dim_v = x.grad_out.shape[2]
    results = results_of(lambda q, kv: sparse_mla(q, kv, x.indices, offsets, dim_v=dim_v), x)
    results.append(attention_target(*x[:3], results[1], offsets))
    for name, result in zip(("out", "lse", "grad_q", "grad_kv", "target"), results, strict=True):
        torch.testing.assert_close(result[30:170], clean[name][30:170])
        assert (result[190:] == (-math.inf if name == "lse" else 0)).all()


def test_ragged_key_ranges(make, device):
    x = make(8, 100, keys=150)
    ranges = [[0, 150], [-5, 70], [100, 2**40], [90, 90], [80, 20], [149, 150], [200, 300], [3, 99]]
    results = assert_matches_definition(x, key_ranges=torch.tensor(ranges, device=device))
    assert results["lse"][[3, 4, 6]].isneginf().all()


@given(lengths=st.lists(st.integers(0, 90), max_size=3), topk=st.integers(1, 140))
def test_any_offsets(device, dtype, lengths, topk):
    x = make_inputs(sum(lengths) + 2, 5, topk, 40, 32, dtype=dtype, device=device)
    assert_matches_definition(x, offsets=torch.tensor([0, *accumulate(lengths)]), atol=CANCELLATION)


@pytest.mark.parametrize(("tokens", "topk", "keys"), [(0, 4, 0), (0, 4, 9), (3, 0, 9), (3, 4, 0)])
def test_nothing_to_attend_to(make, tokens, topk, keys):
    ranges = torch.tensor([[0, 9]]).expand(tokens, 2)
    results = assert_matches_definition(make(tokens, topk, keys=keys), key_ranges=ranges)
    assert results.pop("lse").isneginf().all()
    assert not any(result.any() for result in results.values())


def test_views_and_an_expanded_gradient(make):
    x = make(70, 66)
    fused = torch.cat([x.kv[:, :1], x.q.flatten(1), x.kv], dim=1)
    q, kv = fused[:, 1 : -x.kv.shape[1]].view(x.q.shape), fused[:, -x.kv.shape[1] :]
    ones = x.grad_out.new_ones(()).expand_as(x.grad_out)
    for indices in (x.indices[:, 1:], x.indices[:, ::2], x.indices[-1:].expand(70, -1)):
        assert_matches_definition(x._replace(q=q, kv=kv, indices=indices, grad_out=ones))


@pytest.mark.parametrize("normalize", [True, False])
def test_dense_target_by_slices(make, device, normalize):
    q, kv, indices, *_ = make(150, 40)
    offsets, sink = torch.tensor([0, 20, 145]), torch.randn(q.shape[1], device=device)
    ranges = prepare_key_ranges(150, 150, q.device, offsets, None)
    rows = key_rows(torch.arange(150, device=device).expand(150, -1), ranges, 150)

    def definition(q, kv, chosen=rows):
        lse = reference.masked_attention(q, kv, rows, sink, 8, 0.05)[1]
        return reference.masked_target(q, kv, chosen, lse, 0.05, normalize)

    options = {"sm_scale": 0.05, "normalize": normalize}
    slices = [
        dense_attention_target(q, kv, offsets, queries=slice(i, i + 64), sink=sink, **options)
        for i in range(0, 150, 64)
    ]
    expected = definition(q.double(), kv.double()), definition(q, kv)
    assert_accurate(torch.cat(slices), *expected)

    lse = reference.masked_attention(q.double(), kv.double(), rows, sink, 8, 0.05)[1]
    given_lse = dense_attention_target(q, kv, offsets, queries=slice(9, None), lse=lse, **options)
    assert_accurate(given_lse, *(x[9:] for x in expected))

    chosen = key_rows(indices, ranges, 150)
    sparse = attention_target(q, kv, indices, lse, offsets, **options)
    assert_accurate(sparse, definition(q.double(), kv.double(), chosen), definition(q, kv, chosen))


@pytest.mark.parametrize("blocks", [1, 2])
def test_ragged_target_from_the_backward(make, device, blocks):
    x, offsets = make(150, 100), torch.tensor([0, 20, 145])
    x = type(x)(*(torch.cat([t] * blocks, 1) if i in (0, 3, 4) else t for i, t in enumerate(x)))
    x.indices[::2] = x.indices[::2].flip(1)
    sink = torch.randn(x.q.shape[1], device=device)
    expected = assert_matches_definition(x, sink, offsets=offsets)

    def op(q, kv, probe):
        dim_v = x.grad_out.shape[2]
        return sparse_mla(q, kv, x.indices, offsets, dim_v=dim_v, sink=sink, target_probe=probe)

    results = results_of(op, x, torch.empty(150, 100, device=device))[2:]
    torch.testing.assert_close(results, [expected[n] for n in ("grad_q", "grad_kv", "mass")])


@pytest.mark.parametrize("size", HUGE)
@pytest.mark.original_maths
def test_huge_equal_scores_give_the_mean(make, size):
    q, kv, indices, grad_out, _ = make(150, 150)
    dim_v = grad_out.shape[2]
    q[..., :dim_v], q[..., dim_v:], kv[:, dim_v:] = 0, size, abs(size)
    out = sparse_mla(q, kv, indices, dim_v=dim_v)[0]
    assert_is_mean(out[:, -1], kv[:, :dim_v], torch.ones(150, 150).tril())
    out = sparse_mla(q.fill_(size), kv.fill_(abs(size)), indices, dim_v=dim_v)[0]
    assert_is_mean(out[:, -1], kv[:, :dim_v], torch.ones(150, 150).tril())


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.original_maths
def test_sharp_heads(device, dtype, heads, pattern):
    tokens = 400 if device == "cuda" else 80
    x = make_inputs(tokens, heads, tokens, dtype=dtype, device=device)
    sharpen(x.q, x.kv[:, None], pattern)
    assert_matches_definition(x, fused=True)
