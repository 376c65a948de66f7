"""Both ops on the CPU path, in the interpreter and on the GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qksparse_kernels import hash_sparse_attn, library, qk_sparse_attn, reference
from qksparse_kernels._shared.dev.testing import (
    GARBAGE,
    HUGE,
    SHARP,
    assert_is_mean,
    assert_op_accurate,
    assert_same_but_for_rounding,
    deterministic,
    fill_with_garbage,
    huge_like,
    output_and_gradients,
    sharpen,
)
from qksparse_kernels.testing import (
    assert_matches_definition,
    make_inputs,
    random_buckets,
    random_masks,
)

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("tokens", [128, 300])
def test_ragged_drop_rates(device, dtype, tokens):
    inputs, grad_out = make_inputs(1, tokens, 4, 64, dtype=dtype, device=device)
    masks = random_masks(inputs, torch.tensor([0, 0.5, 0.95, 1], device=device))
    out, grad_q, grad_k, grad_v = assert_matches_definition(inputs, grad_out, masks)
    for x, kept in ((out, masks[0]), (grad_q, masks[0]), (grad_k, masks[1]), (grad_v, masks[1])):
        assert not x[~kept].any()


@pytest.mark.parametrize("allow_self", [False, True])
def test_ragged_buckets(device, dtype, allow_self):
    """One huge bucket, some tiny ones, some on one side alone, and the largest id there is."""
    inputs, grad_out = make_inputs(2, 270, 2, 64, kv_heads=1, dtype=dtype, device=device)
    ids = torch.tensor([-7, 0, 2**31 - 1, 70000, *[17] * 8], device=device)
    buckets = [ids[x] for x in random_buckets(inputs, len(ids))]
    buckets[0][:, ::9], buckets[1][:, ::7] = 5, 6
    assert_matches_definition(inputs, grad_out, buckets, allow_self=allow_self)


@given(st.data())
def test_any_packing(device, dtype, data):
    lengths = data.draw(st.lists(st.sampled_from([0, 1, 2, 30, 64, 129]), max_size=4))
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(data.draw(st.sampled_from(["cpu", device])))
    tokens, heads = sum(lengths) + data.draw(st.integers(0, 5)), data.draw(st.integers(1, 3))
    inputs, grad_out = make_inputs(1, tokens, heads, 64, kv_heads=1, dtype=dtype, device=device)
    buckets = random_buckets(inputs, data.draw(st.sampled_from([1, 3, 40])), lowest=-1)
    options = {"allow_self": data.draw(st.booleans()), "cu_seqlens": offsets}
    # With one key to a query, grad_q and grad_k are a difference that cancels to zero.
    assert_matches_definition(inputs, grad_out, buckets, **options, atol=1e-5)


@pytest.mark.parametrize("kind", [torch.bool, torch.int64, torch.float32])
def test_the_order_of_ragged_masks(device, kind):
    q_keep, k_keep = (torch.randint(-1, 2, (2, 4200, h), device=device).to(kind) for h in (2, 1))
    assert_sorts(q_keep, k_keep, None, True)


@pytest.mark.parametrize("buckets", [1, 16, 17, 2**31])
def test_the_order_of_ragged_buckets(device, buckets):
    ids = torch.randint(-1, buckets, (1, 4200, 2), device=device).int()
    assert_sorts(ids[..., :1], ids[..., 1:], torch.tensor([0, 4150], device=device).int(), False)


@pytest.mark.parametrize("kv_heads", [1, 3])
def test_keys_that_are_copied_with_the_least_lead(device, dtype, kv_heads, monkeypatch):
    config = pytest.importorskip("qksparse_kernels.kernels.config")
    monkeypatch.setattr(config, "COPY_SLACK", 0)
    monkeypatch.setattr(config, "heads_at_once", lambda tokens, width: 2)
    inputs, grad_out = make_inputs(3, 130, 3, 16, kv_heads=kv_heads, dtype=dtype, device=device)
    assert_matches_definition(inputs, grad_out, random_buckets(inputs, 2, lowest=-1))


def assert_sorts(*arguments):
    (order, counts), expected = library.sort(*arguments), reference.sort(*arguments)
    kept = torch.arange(order.shape[2], device=order.device) < counts[..., None]
    assert torch.equal(counts, expected[1])
    assert torch.equal(order[kept], expected[0][kept])
    assert torch.equal(order.sort().values, expected[0])


@pytest.mark.parametrize("scale", [0.4, 0.0, -0.2])
def test_scales(device, dtype, scale):
    inputs, grad_out = make_inputs(1, 100, 1, 24, dtype=dtype, device=device)
    assert_matches_definition(inputs, grad_out, random_masks(inputs, 0.2), scale=scale)


@pytest.mark.parametrize(("softcap", "scale"), [(2.0, None), (50.0, -2.0), (300.0, None)])
def test_softcap(device, dtype, softcap, scale):
    inputs, grad_out = make_inputs(1, 200, 2, 64, kv_heads=1, dtype=dtype, device=device)
    for labels in (random_masks(inputs, 0.2), random_buckets(inputs, 2)):
        assert_matches_definition(inputs, grad_out, labels, scale=scale, softcap=softcap)


def test_very_negative_scores_beside_spare_slots(device, dtype):
    """A spare slot's key of zeros scores 0, which would overflow exp(0 - lse)."""
    (q, k, v), grad_out = make_inputs(1, 200, 1, 64, dtype=dtype, device=device)
    q_keep, k_keep = random_masks([q, k], 0)
    k_keep[:, 20:] = False
    assert_matches_definition([q + 4, k - 4, v], grad_out, [q_keep, k_keep])


def test_q_as_k_in_views_with_an_expanded_gradient(device, dtype):
    q, v = torch.randn(100, 2, 2, 2, 64, dtype=dtype, device=device).transpose(0, 1).unbind(2)
    bucket = torch.randint(3, (100, 2, 1), device=device).transpose(0, 1).expand(-1, -1, 2)
    assert_op_accurate(
        lambda q, v: hash_sparse_attn(q, q, v, bucket, bucket, allow_self=False),
        lambda q, v: reference.dense_attn(q, q, v, bucket, bucket, None, False, 0.125),
        {"q": q, "v": v},
        q.new_ones(()).expand_as(q),
    )


@pytest.mark.parametrize("spoilt", range(4), ids=["q", "k", "v", "grad_out"])
def test_nan_stays_in_its_sequence(device, dtype, spoilt):
    inputs, grad_out = make_inputs(1, 100, 1, 64, dtype=dtype, device=device)
    masks, offsets = random_masks(inputs, 0), torch.tensor([0, 30, 60, 90])
    masks[0][0, 7] = masks[1][0, 7] = False
    op = lambda *x: qk_sparse_attn(*x, *masks, cu_seqlens=offsets)  # noqa: E731
    clean = output_and_gradients(op, inputs, grad_out)
    x = [*inputs, grad_out][spoilt]
    x[0, 40, 0, 3], x[0, 45, 0, 0], x[0, 7], x[0, 90:] = torch.nan, torch.inf, torch.nan, torch.nan
    results = output_and_gradients(op, inputs, grad_out)
    for result, expected in zip(results, clean, strict=True):
        torch.testing.assert_close(result[0, :30], expected[0, :30])
        torch.testing.assert_close(result[0, 60:], expected[0, 60:])
    assert all(x[0, 40].isnan().any() for x in results[spoilt == 3 :]), "and is not hidden there"


@pytest.mark.parametrize(("batch", "tokens"), [(0, 20), (2, 0)])
def test_empty(device, dtype, batch, tokens):
    inputs, grad_out = make_inputs(batch, tokens, 2, 64, dtype=dtype, device=device)
    assert_matches_definition(inputs, grad_out, random_masks(inputs, 0.5))


@pytest.mark.parametrize("size", HUGE)
@pytest.mark.original_maths
def test_huge_equal_scores_give_the_mean(device, dtype, size):
    (q, _, v), _ = make_inputs(1, 300, 1, 64, dtype=dtype, device=device)
    q = huge_like(q, size)
    out = qk_sparse_attn(q, q.abs(), v, q[..., 0], q[..., 0])
    assert_is_mean(out[0, :, 0], v[0, :, 0], torch.ones(300, 300).tril())


@pytest.mark.parametrize("size", [1e4, 3e4, 5e4, 6e4])
@pytest.mark.original_maths
def test_hugely_negative_scores_before_ordinary_ones(device, dtype, size):
    (q, k, v), _ = make_inputs(1, 256, 1, 64, dtype=dtype, device=device)
    q[:], k[:, :128], k[:, 128:] = size, -size, 0
    out = qk_sparse_attn(q, k, v, q[..., 0], q[..., 0])
    assert_is_mean(out[0, 128:, 0], v[0, 128:, 0], torch.ones(128, 128).tril())


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_ragged_gradients_in_order(device, dtype, kv_heads):
    inputs, grad_out = make_inputs(1, 300, 2, 64, kv_heads=kv_heads, dtype=dtype, device=device)
    options = {"cu_seqlens": torch.tensor([0, 90, 280]), "allow_self": False, "softcap": 3.0}
    with deterministic():
        assert_matches_definition(inputs, grad_out, random_buckets(inputs, 2, -1), **options)


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.original_maths
def test_sharp_heads(device, dtype, pattern):
    inputs, grad_out = make_inputs(1, 300, 2, 64, dtype=dtype, device=device)
    sharpen(*inputs[:2], pattern)
    assert_matches_definition(inputs, grad_out, random_masks(inputs, 0))


@pytest.mark.original_maths
def test_a_dominant_key_gives_exactly_its_value(device, dtype):
    (q, k, v), _ = make_inputs(1, 512, 1, 64, dtype=dtype, device=device)
    sharpen(q, k, "late key 30")
    out = qk_sparse_attn(q, k, v, *random_masks([q, k], 0))
    assert torch.equal(out[0, 352:], v[0, 307:339].repeat(5, 1, 1))


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("hashed", [False, True])
def test_garbage_stays_in_its_sequence(device, dtype, hashed, garbage):
    inputs, grad_out = make_inputs(1, 150, 2, 64, dtype=dtype, device=device)
    op, labels = qk_sparse_attn, random_masks(inputs, 0.1)
    if hashed:
        op, labels = hash_sparse_attn, random_buckets(inputs, 2)

    def middle():
        offsets = torch.tensor([0, 20, 100, 130])
        results = output_and_gradients(
            lambda *x: op(*x, *labels, cu_seqlens=offsets), inputs, grad_out
        )
        assert not any(x[:, 130:].any() for x in results)
        return [x[:, 20:100] for x in results]

    clean = middle()
    for x in (inputs[2], grad_out, *inputs[:2]):
        fill_with_garbage(x, (0, [*range(20), *range(100, 150)]), garbage)
        assert_same_but_for_rounding(middle(), clean)
