"""Prefilling and appending give what the full forward gives."""

import pytest
import torch

from deltaformer_kernels import DeltaFormerCache, deltaformer_decode, reference
from deltaformer_kernels._shared.accuracy import assert_accurate
from deltaformer_kernels._shared.dev.testing import (
    HUGE,
    SHARP,
    assert_is_mean,
    capture,
    huge_like,
    nan_filled_buffers,
    no_host_sync,
    sharpen,
)
from deltaformer_kernels.testing import by_definition, make_inputs


def assert_equals_full_forward(out, inputs, mask=None):
    dense = by_definition(reference.dense_attn, inputs[0].shape[-1] ** -0.5, mask)
    assert_accurate(out, dense(*(x.double() for x in inputs)), dense(*inputs))


def in_steps(inputs, steps, cache, mask=None):
    masks = [None] * len(steps) if mask is None else mask.split(steps, 1)
    parts = zip(*(x.split(steps, 1) for x in inputs), masks, strict=True)
    with nan_filled_buffers():
        return torch.cat([deltaformer_decode(*part, cache=cache) for part in parts], 1)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("steps", "capacity"),
    [([70, 1, 1, 5, 16, 17], 110), ([0, 1, 0, 2], None), ([3, 150, 140, 1], None), ([600, 1], 900)],
)
def test_steps(device, dtype, steps, capacity):
    inputs, _ = make_inputs(2, sum(steps), 3, 64, kv_heads=1, dtype=dtype, device=device)
    cache = DeltaFormerCache(capacity)
    assert_equals_full_forward(in_steps(inputs, steps, cache), inputs)
    assert cache.layers[0].lengths.tolist() == [sum(steps)] * 2


@pytest.mark.interpreted
@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.original_maths
def test_sharp_heads(device, dtype, pattern):
    inputs, _ = make_inputs(1, 300, 2, 64, dtype=dtype, device=device)
    sharpen(*inputs[:2], pattern)
    assert_equals_full_forward(in_steps(inputs, [260, 1, 39], DeltaFormerCache()), inputs)


@pytest.mark.interpreted
@pytest.mark.parametrize("dim", [24, 128, 256])
def test_ragged_rows_advance_at_their_own_pace(device, dtype, dim):
    steps = [80, 1, 1, 7, 70, 1]
    inputs, _ = make_inputs(4, sum(steps), 2, dim, dtype=dtype, device=device, beta_range=(-1, 2))
    mask = torch.rand(4, sum(steps), device=device) < 0.7
    mask[0, :81] = mask[1, 30:] = False
    for x in inputs:
        x[~mask] = torch.nan
    cache = DeltaFormerCache(int(mask.sum(1).max()))
    assert_equals_full_forward(in_steps(inputs, steps, cache, mask), inputs, mask)
    assert torch.equal(cache.layers[0].lengths, mask.sum(1).int())


@pytest.mark.gpu
def test_a_step_replays_in_a_cuda_graph():
    inputs, _ = make_inputs(3, 3020, 4, 64, kv_heads=2, dtype=torch.bfloat16, device="cuda")
    mask = torch.ones(3, 3020, device="cuda")
    mask[0, :2000] = mask[1, 3005:3010] = 0
    cache = DeltaFormerCache(4096)
    outs = [in_steps([x[:, :3001] for x in inputs], [3000, 1], cache, mask[:, :3001])]
    static = [x[:, :1].clone() for x in (*inputs, mask)]
    result = []
    graph = capture(lambda: result.append(deltaformer_decode(*static, cache=cache)))
    for t in range(3001, 3020):
        for buffer, x in zip(static, (*inputs, mask), strict=True):
            buffer.copy_(x[:, t : t + 1])
        graph.replay()
        outs.append(result[0].clone())
    assert_equals_full_forward(torch.cat(outs, 1), inputs, mask)


@pytest.mark.gpu
def test_a_growing_cache_syncs_only_to_grow_and_refuses_capture():
    inputs, _ = make_inputs(2, 200, 2, 64, dtype=torch.bfloat16, device="cuda")
    cache, mask = DeltaFormerCache(), torch.ones(2, 200, device="cuda")
    for _ in range(4):
        deltaformer_decode(*inputs, mask, cache=cache)
    spare = cache.layers[0].k.shape[1] - 800
    assert spare >= 100
    with no_host_sync():
        deltaformer_decode(*(x[:, :100] for x in (*inputs, mask)), cache=cache)
    assert cache.layers[0].lengths.tolist() == [900, 900]
    with pytest.raises(ValueError, match="fixed capacity"):
        capture(lambda: deltaformer_decode(*inputs, mask, cache=cache))


def test_a_full_cache_raises_and_keeps_its_contents():
    inputs, _ = make_inputs(1, 6, 1, 8)
    with pytest.raises(ValueError, match="capacity, 5, got T=6"):
        deltaformer_decode(*inputs, cache=DeltaFormerCache(5))
    cache = DeltaFormerCache(8)
    deltaformer_decode(*inputs, cache=cache)
    before = cache.layers[0].u.clone()
    with pytest.raises(ValueError, match="capacity, 8"):
        deltaformer_decode(*inputs, cache=cache)
    assert cache.layers[0].lengths.tolist() == [6]
    assert torch.equal(cache.layers[0].u, before)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((3, 1, 2, 8), {}, ValueError, "q, to suit the cache, .*B=2"),
        ((2, 1, 2, 8), {"kv_heads": 1}, ValueError, "k, to suit the cache, .*Hkv=2"),
        ((2, 1, 2, 8), {"dtype": torch.float64}, TypeError, "cache's dtype"),
    ],
)
def test_tokens_must_suit_the_cache(shape, options, error, message):
    cache = DeltaFormerCache()
    deltaformer_decode(*make_inputs(2, 4, 2, 8)[0], cache=cache)
    with pytest.raises(error, match=message):
        deltaformer_decode(*make_inputs(*shape, **options)[0], cache=cache)


def test_only_the_prefill_is_differentiable():
    inputs = [x.requires_grad_() for x in make_inputs(1, 4, 2, 8)[0]]
    cache = DeltaFormerCache()
    deltaformer_decode(*inputs, cache=cache).sum().backward()
    assert all(x.grad.any() for x in inputs)
    appended = deltaformer_decode(*inputs, cache=cache)
    with pytest.raises(RuntimeError, match="autograd"):
        appended.sum().backward()


@pytest.mark.interpreted
@pytest.mark.parametrize("size", HUGE)
@pytest.mark.original_maths
def test_huge_equal_scores_give_the_mean(device, dtype, size):
    (q, _, v, beta), _ = make_inputs(1, 200, 1, 64, dtype=dtype, device=device)
    q, cache = huge_like(q, size), DeltaFormerCache()
    steps = zip(*(x.split([190, 1, 9], 1) for x in (q, q.abs(), v, 0 * beta)), strict=True)
    out = torch.cat([deltaformer_decode(*step, cache=cache) for step in steps], 1)
    assert_is_mean(out[0, :, 0], v[0, :, 0], torch.ones(200, 200).tril())


@pytest.mark.interpreted
@pytest.mark.parametrize("rows", [[2, 0, 0], [1, 1, 2, 0]])
def test_reordering_cropping_and_resetting(device, dtype, rows):
    inputs, _ = make_inputs(3, 24, 2, 16, dtype=dtype, device=device)
    cache, kept = DeltaFormerCache(30), torch.tensor([20, 7, 20, 13][: len(rows)])
    in_steps([x[:, :22] for x in inputs], [22], cache)
    address = cache.layers[0].u.data_ptr()
    cache.reorder(torch.tensor(rows))
    assert (cache.layers[0].u.data_ptr() == address) == (len(rows) == 3)
    cache.crop(20)
    cache.crop(kept + 5 * (kept == 20))
    cache.reset(2)
    kept[2], inputs = 0, [x[rows] for x in inputs]
    mask = (torch.arange(24) < kept[:, None]) | (torch.arange(24) >= 22)
    dense = by_definition(reference.dense_attn, 16**-0.5, mask.to(device))
    out = in_steps([x[:, 22:] for x in inputs], [2], cache)
    assert_accurate(out, dense(*(x.double() for x in inputs))[:, 22:], dense(*inputs)[:, 22:])
    cache.reset()
    assert not cache.layers


def test_what_the_caches_operations_refuse():
    cache = DeltaFormerCache()
    deltaformer_decode(*make_inputs(2, 5, 2, 16, dtype=torch.float32, device="cpu")[0], cache=cache)
    with pytest.raises(ValueError, match="rows must be from 0 to 1"):
        cache.reorder(torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="lengths must not be negative"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="lengths"):
        cache.crop(torch.tensor([1, 2, 3]))


@pytest.mark.parametrize("length", [2**31, 2**70, torch.tensor([2**32 + 1])])
def test_cropping_to_a_huge_length_keeps_everything(device, dtype, length):
    cache = DeltaFormerCache()
    in_steps(make_inputs(1, 5, 1, 16, dtype=dtype, device=device)[0], [5], cache)
    cache.crop(length)
    assert cache.layers[0].lengths.tolist() == [5]


def test_a_cache_whose_rows_are_reset_stops_growing():
    (inputs, _), cache = make_inputs(2, 10, 1, 16), DeltaFormerCache()
    for _ in range(100):
        cache.reset(torch.arange(2))
        out = in_steps(inputs, [10], cache)
    assert_equals_full_forward(out, inputs)
    assert cache.layers[0].u.shape[1] == 266
