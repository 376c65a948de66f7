"""The losses and their gradients, on the CPU path and on the GPU."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from dsa_indexer_kernels import (
    dense_indexer_kl_loss,
    indexer_bwd_interface,
    indexer_kl_loss,
    indexer_topk,
    reference,
)
from dsa_indexer_kernels._shared.accuracy import assert_accurate, get_err_ratio
from dsa_indexer_kernels._shared.dev.testing import (
    GARBAGE,
    deterministic,
    fill_with_garbage,
    output_and_gradients,
)
from dsa_indexer_kernels._shared.offsets import key_rows, prepare_key_ranges
from dsa_indexer_kernels.testing import assert_loss_matches_definition, make_inputs, random_target


@pytest.fixture(params=["gathered", "swept", "dense"])
def route(request, device, monkeypatch):
    """Each way that the GPU's backward has."""
    if device == "cuda":
        gathers, limit = request.param != "dense", 0 if request.param == "swept" else 2**40
        monkeypatch.setattr("dsa_indexer_kernels.kernels.config.is_short", lambda *x: not gathers)
        monkeypatch.setattr("dsa_indexer_kernels._shared.gathering.sweep.CACHED_BYTES", limit)
    elif request.param != "gathered":
        pytest.skip("the CPU has one path")


@pytest.fixture
def make(device, dtype, route):
    def make(tokens, topk, heads=5, dim=40, dtype=dtype, **options):
        inputs = make_inputs(tokens, heads, dim, dtype=dtype, device=device)
        indices, probs = indexer_topk(*inputs, topk, **options)
        return inputs, indices, random_target(indices), probs

    return make


def assert_gradients_accurate(results, definition, inputs, grad):
    exact = output_and_gradients(definition, [x.double() for x in inputs], grad)
    baseline = output_and_gradients(definition, inputs, grad)
    for trio in zip(results, exact[-len(results) :], baseline[-len(results) :], strict=True):
        assert_accurate(*trio)


@pytest.mark.parametrize(
    ("heads", "dim"), [(1, 16), (5, 40), (32, 128), (64, 128), (100, 72), (128, 256)]
)
@pytest.mark.parametrize("with_probs", [False, True])
def test_sizes(make, heads, dim, with_probs):
    inputs, indices, target, probs = make(200, 130, heads, dim)
    assert_loss_matches_definition(inputs, indices, target, probs if with_probs else None)


@pytest.mark.parametrize("topk", [0, 1, 64, 1100])
def test_any_k_and_a_target_that_is_not_normalised(make, topk):
    inputs, indices, target, _ = make(150, topk)
    assert_loss_matches_definition(inputs, indices, 7 * target, sm_scale=-0.2)


def test_ragged_slots_are_ignored_wherever_they_stand(make):
    offsets = torch.tensor([0, 0, 31, 170, 190])
    inputs, indices, target, _ = make(200, 260, offsets=offsets)
    junk = torch.tensor([-1, 200, 2**32, -(2**63)]).repeat(65).to(indices.device)
    target, indices = target.masked_fill(indices < 0, math.nan), indices.where(indices >= 0, junk)
    for x in (indices, target):
        x[::2] = x[::2].flip(1)
        x[1::2] = x[1::2].roll(-3, 1)
    clean = assert_loss_matches_definition(inputs, indices, target, offsets=offsets)

    for x in inputs:
        x[:31] = x[170:] = math.nan
    op = partial(indexer_kl_loss, indices=indices, target=target, offsets=offsets, reduction="none")
    results = output_and_gradients(op, inputs, torch.linspace(0.5, 3, 200, device=indices.device))
    for result, expected in zip(results, clean, strict=True):
        torch.testing.assert_close(result[31:170], expected[31:170])
        assert not result[190:].any()


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["sparse", "ordered", "warm-up"])
def test_garbage_stays_in_its_sequence(make, device, kind, half, garbage):
    offsets = torch.tensor([0, 31, 101, 120])
    inputs, indices, target, _ = make(130, 130, dtype=half, offsets=offsets)

    def middle():
        op = partial(indexer_kl_loss, indices=indices, target=target, offsets=offsets)
        if kind == "warm-up":
            op = partial(dense_indexer_kl_loss, target=target.__getitem__, offsets=offsets)
        with deterministic() if kind == "ordered" else nullcontext():
            grads = output_and_gradients(op, inputs, target.new_ones(()))[1:]
        assert not any(x[120:].any() for x in grads)
        return [x[31:101] for x in grads]

    clean = middle()
    for x in (inputs[1], inputs[2], inputs[0]):
        fill_with_garbage(x, [*range(31), *range(101, 130)], garbage)
        for result, expected in zip(middle(), clean, strict=True):
            assert get_err_ratio(result, expected) < torch.finfo(half).eps


def test_probabilities_that_underflowed(make):
    (q, weights, k), *_ = make(120, 1)
    weights[::2] *= 300
    indices, probs = indexer_topk(q, weights, k, 100)
    assert ((probs == 0) & (indices >= 0)).any()
    assert_loss_matches_definition([q, weights, k], indices, random_target(indices), probs)


@pytest.mark.parametrize(("reduction", "factor"), [("sum", 1), ("mean", 1 / 300)])
def test_reductions_under_fp16_loss_scaling(make, device, reduction, factor):
    inputs, indices, target, _ = make(300, 200, dtype=torch.float16)
    target, grad = target / 64, torch.tensor(1024.0, device=device)
    rows = indices.long().masked_fill(indices < 0, 300)
    op = partial(indexer_kl_loss, indices=indices, target=target, reduction=reduction)
    loss, *grads = output_and_gradients(op, inputs, grad)

    def definition(*x):
        return factor * reference.dense_kl(*x, rows, target, 40**-0.5).sum()

    assert loss.item() == pytest.approx(definition(*(x.double() for x in inputs)).item(), rel=1e-5)
    assert_gradients_accurate(grads, definition, inputs, grad)


@pytest.mark.parametrize(
    ("reduction", "factor", "size"), [("sum", 1, 64), ("mean", 1 / 150, 64), ("sum", 1, 150)]
)
def test_dense_warm_up(make, device, reduction, factor, size):
    inputs, *_ = make(150, 1)
    offsets, asked = torch.tensor([0, 20, 145]), []
    ranges = prepare_key_ranges(150, 150, inputs[0].device, offsets, None)
    rows = key_rows(torch.arange(150, device=device)[None], ranges, 150)
    target, grad = random_target(torch.where(rows < 150, 0, -1)), torch.tensor(3.0, device=device)

    def streamed(*x):
        def part(queries):
            asked.append(queries)
            return target[queries]

        return dense_indexer_kl_loss(*x, part, offsets, reduction=reduction, slice_size=size)

    def definition(*x):
        return factor * reference.dense_kl(*x, rows, target, 40**-0.5).sum()

    loss, *grads = output_and_gradients(streamed, inputs, grad)
    assert asked == [slice(first, min(first + size, 150)) for first in range(0, 150, size)]
    assert loss.item() == pytest.approx(definition(*(x.double() for x in inputs)).item(), rel=1e-5)
    assert torch.equal(streamed(*inputs), loss)
    assert_gradients_accurate(grads, definition, inputs, grad)
    if device == "cpu":
        for x in inputs:
            x[:20] = x[145:] = math.nan
        for result, clean in zip(
            output_and_gradients(streamed, inputs, grad)[1:], grads, strict=True
        ):
            torch.testing.assert_close(result[20:], clean[20:])


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 9), (9, 0)])
def test_dense_warm_up_without_queries_or_keys(device, dtype, queries, keys):
    q, weights, k = make_inputs(9, 5, 40, dtype=dtype, device=device)
    target = torch.ones(queries, keys, device=device)
    ranges = torch.tensor([0, 9], device=device).expand(queries, 2)
    op = partial(dense_indexer_kl_loss, target=target.__getitem__, key_ranges=ranges, slice_size=4)
    inputs = q[:queries], weights[:queries], k[:keys]
    loss, *grads = output_and_gradients(op, inputs, target.new_ones(()))
    assert loss.item() == 0
    assert [x.shape for x in grads] == [x.shape for x in inputs]
    assert not any(x.any() for x in grads)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_bwd_interface(make, device, half):
    offsets = torch.tensor([0, 30, 160], device=device)
    inputs, indices, target, probs = make(160, 90, dtype=half, offsets=offsets)
    rows = key_rows(indices, prepare_key_ranges(160, 160, offsets.device, offsets, None), 160)
    junk = probs.masked_fill(indices < 0, math.nan)
    grads = indexer_bwd_interface(*inputs, target, junk, indices, offsets)

    def chosen_scores(*x):
        return torch.nn.functional.pad(reference.dense_scores(*x, 40**-0.5), (0, 1)).gather(1, rows)

    assert [grad.dtype for grad in grads] == [x.dtype for x in inputs]
    assert_gradients_accurate(grads, chosen_scores, inputs, probs - target)
