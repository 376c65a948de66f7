"""Production sizes, races and memory errors."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from dsa_indexer_kernels import (
    causal_key_ranges,
    dense_indexer_kl_loss,
    indexer_kl_loss,
    indexer_topk,
    quantize_fp8,
    reference,
)
from dsa_indexer_kernels._shared.accuracy import assert_accurate, get_err_ratio
from dsa_indexer_kernels._shared.dev.testing import (
    acting_as,
    assert_repeats,
    capture,
    deterministic,
    output_and_gradients,
)
from dsa_indexer_kernels._shared.offsets import key_rows
from dsa_indexer_kernels._shared.runtime.card import peak_mib
from dsa_indexer_kernels.testing import (
    assert_loss_matches_definition,
    assert_selects_best,
    make_inputs,
    random_target,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
make = partial(make_inputs, dtype=torch.bfloat16, device="cuda")


def causal(first, end):
    return torch.tensor([[0, t + 1] for t in range(first, end)], device="cuda")


def step(inputs, topk, **options):
    indices, probs = indexer_topk(*inputs, topk, **options)
    loss = partial(
        indexer_kl_loss, indices=indices, target=probs.square(), reduction="none", **options
    )
    return [indices, probs, *output_and_gradients(loss, inputs, torch.ones_like(probs[:, 0]))]


@pytest.mark.parametrize(
    ("heads", "dtype", "card"),
    [(64, torch.bfloat16, 90), (32, torch.float16, 90), (64, torch.bfloat16, 86)],
)
def test_at_size(heads, dtype, card):
    inputs, ranges = make(200, heads, 128, keys=8192, dtype=dtype), causal(7992, 8192)
    with acting_as(card):
        indices, probs = assert_selects_best(inputs, 2048, key_ranges=ranges)
        for given in (None, probs):
            target = random_target(indices)
            assert_loss_matches_definition(inputs, indices, target, given, key_ranges=ranges)


@pytest.mark.parametrize(
    ("heads", "topk", "dtype", "card"),
    [
        (128, 100, torch.bfloat16, 90),
        (32, 100, torch.float16, 90),
        (32, 700, torch.bfloat16, 90),  # on dense tiles
        (64, 100, torch.bfloat16, 86),
    ],
)
def test_ragged_gradients_repeat(heads, topk, dtype, card, monkeypatch):
    monkeypatch.setattr("dsa_indexer_kernels._shared.gathering.shares.SCRATCH_BYTES", 2**24)
    inputs, offsets = make(1501, heads, 128, dtype=dtype), torch.tensor([0, 77, 1490])
    with acting_as(card), deterministic():
        indices, _ = indexer_topk(*inputs, topk, offsets)
        assert_loss_matches_definition(inputs, indices, random_target(indices), offsets=offsets)
        assert_repeats(lambda: step(inputs, topk, offsets=offsets))


@pytest.mark.parametrize(("dim", "scale_fmt"), [(256, None), (128, "ue8m0")])
def test_fp8_without_fp8_tensor_cores(dim, scale_fmt):
    q, weights, k = make(300, 64, dim)
    rounded, scale = quantize_fp8(k, scale_fmt=scale_fmt)
    expected = indexer_topk(q, weights, k, 300, fp8=True, scale_fmt=scale_fmt)
    with acting_as(86):
        as_bits, same_scale = quantize_fp8(k, scale_fmt=scale_fmt)
        result = indexer_topk(q, weights, k, 300, fp8=True, scale_fmt=scale_fmt)
    assert torch.equal(as_bits.view(torch.uint8), rounded.view(torch.uint8))
    assert torch.equal(same_scale, scale)
    torch.testing.assert_close(result, expected, atol=1e-5, rtol=5e-3)


@pytest.mark.parametrize(
    ("heads", "dtype", "card", "in_order"),
    [
        *[(64, torch.bfloat16, card, x) for card in (86, 90) for x in (False, True)],
        *[(32, torch.float16, 90, x) for x in (False, True)],
    ],
)
def test_the_ragged_warm_up_at_size(heads, dtype, card, in_order):
    inputs, offsets = make(1500, heads, 128, dtype=dtype), torch.tensor([0, 77, 1490])
    ranges = causal_key_ranges(1500, offsets, device="cuda")
    rows = key_rows(torch.arange(1500, device="cuda")[None], ranges, 1500)
    target = random_target(torch.where(rows < 1500, 0, -1))
    op = partial(dense_indexer_kl_loss, target=target.__getitem__, offsets=offsets)

    def definition(*x):
        return reference.dense_kl(*x, rows, target, 128**-0.5).sum()

    grad, precise = target.new_ones(()), [x.double() for x in inputs]
    expected = [output_and_gradients(definition, x, grad) for x in (precise, inputs)]
    with acting_as(card), deterministic() if in_order else nullcontext():
        runs = [output_and_gradients(op, inputs, grad) for _ in range(10)]
    for loss, *grads in runs:
        assert not in_order or all(map(torch.equal, grads, runs[0][1:]))
        assert loss.item() == pytest.approx(expected[0][0].item(), rel=1e-5)
        for trio in zip(grads, expected[0][1:], expected[1][1:], strict=True):
            assert_accurate(*trio)


def test_131072_tokens_need_under_a_gibibyte_of_scratch():
    (q, weights, k), results = make(131072, 64, 128), []
    peak = peak_mib(lambda: results.extend(indexer_topk(q, weights, k, 2048)))
    assert peak - sum(x.nbytes for x in results) / 2**20 < 1024
    for first in (885, 70000, 131060):  # the first lies across two slabs
        part = slice(first, first + 12)
        alone = assert_selects_best(
            [q[part], weights[part], k], 2048, key_ranges=causal(first, first + 12)
        )
        assert all(torch.equal(x[part], y) for x, y in zip(results, alone, strict=True))


def test_slabs_on_two_streams_replay_from_a_graph(monkeypatch):
    inputs = make(700, 4, 64)
    expected, results = indexer_topk(*inputs, 50), []
    monkeypatch.setattr("dsa_indexer_kernels.kernels.config.SCRATCH_BYTES", 2**18)
    graph = capture(lambda: results.extend(indexer_topk(*inputs, 50)))
    for x in results:
        x.zero_()
    graph.replay()
    assert all(map(torch.equal, results[-2:], expected))


def test_repeats_agree():
    inputs = make(5000, 64, 128)
    *expected, grad_k = step(inputs, 1000)
    for _ in range(20):
        results = step(inputs, 1000)
        assert get_err_ratio(results.pop(), grad_k) < 5e-4  # its sums are in any order
        assert all(map(torch.equal, results, expected))


def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 15 * 2**30:
        pytest.skip("needs 15 GiB of free GPU memory")
    tokens, small = 262400, make(8, 64, 128, keys=100)
    q, weights = (x.new_zeros(tokens, *x.shape[1:]) for x in small[:2])
    q[-8:], weights[-8:] = small[:2]
    assert q[:-8].numel() > 2**31
    ranges = torch.zeros(tokens, 2, dtype=torch.int64, device="cuda")
    ranges[-8:] = causal(92, 100)
    expected = step(small, 70, key_ranges=ranges[-8:])
    results = step([q, weights, small[2]], 70, key_ranges=ranges)
    torch.testing.assert_close(
        [x[-len(y) :] for x, y in zip(results, expected, strict=True)], expected
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one():
    assert_selects_best(make(100, 64, 128, device="cuda:1"), 70)


def test_sanitizer_finds_no_bad_access(sanitize):
    assert "ERROR SUMMARY: 0 errors" in sanitize(
        "indexer_|plan_tiles|score_kernel|sort_indices|(loss|spread|add_shares)_kernel|dense_|write_keys"
    )
