"""`topk_attn` and its target: the CPU path, the interpreted kernels and the GPU's."""

import math
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mla_topk_kernels import attention_target, sparse_mla, topk_attn, topk_attn_target
from mla_topk_kernels._shared.dev.testing import (
    GARBAGE,
    HUGE,
    SHARP,
    acting_as,
    assert_is_mean,
    assert_repeats,
    assert_replays,
    assert_same_but_for_rounding,
    deterministic,
    fill_with_garbage,
    sharpen,
)
from mla_topk_kernels.per_head import library
from mla_topk_kernels.per_head.testing import assert_matches_definition, make_inputs, results_of

interpreted = pytest.mark.interpreted


def last_queries(tokens, keys):
    return torch.tensor([[0, end + 1] for end in range(keys - tokens, keys)])


def step(x, **options):
    results = results_of(lambda *qkv: topk_attn(*qkv, x.indices, **options), x)
    return [*results, topk_attn_target(x.q, x.k, x.indices, results[1], **options)]


@pytest.fixture(params=["masked", "union", pytest.param("both", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    """Either schedule at any size, with groups as large as on long sequences.

    With "both", the union's kernels leave their crowded queries to the masked ones.
    """
    config = pytest.importorskip("mla_topk_kernels.per_head.kernels.config")
    monkeypatch.setattr(config, "gathers", lambda *sizes: request.param != "masked")
    monkeypatch.setattr(config, "CROWDED_RUN", 128)
    leaves, longest = config.leaves_crowded, 0 if request.param == "both" else math.inf
    monkeypatch.setattr(
        config, "leaves_crowded", lambda most, _, tiling: leaves(most, longest, tiling)
    )
    monkeypatch.setattr(config, "group_size", lambda programs, most: most)
    return request.param


@pytest.mark.original_maths
def test_dense_is_pytorchs_attention():
    x = make_inputs(20, 6, None, 12, 5, kv_heads=2, dtype=torch.float64)
    by_head = (t.transpose(0, 1) for t in x[:3])
    expected = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(topk_attn(*x[:4])[0], expected.transpose(0, 1))


def test_one_kv_head_is_sparse_mla():
    x, sink = make_inputs(20, 3, 6, 12, 5, kv_heads=1, dtype=torch.float64), torch.randn(3)
    out, lse = topk_attn(x.q, x.k, x.k[..., :5], x.indices, sink=sink)
    torch.testing.assert_close(
        (out, lse), sparse_mla(x.q, x.k[:, 0], x.indices, dim_v=5, sink=sink)
    )
    torch.testing.assert_close(
        topk_attn_target(x.q, x.k, x.indices, lse), attention_target(x.q, x.k[:, 0], x.indices, lse)
    )


def test_gradcheck():
    x = make_inputs(5, 4, 3, 3, 2, kv_heads=2, dtype=torch.float64)
    leaves = [t.requires_grad_() for t in (*x[:3], torch.randn(4, dtype=torch.float64))]
    assert torch.autograd.gradcheck(lambda *t: topk_attn(*t[:3], x.indices, sink=t[3]), leaves)


@interpreted
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dim_v"),
    [
        (2, 2, 192, 128),
        (17, 1, 192, 128),
        (3, 1, 136, 24),
        (18, 1, 128, 128),
        (1, 1, 256, 256),
        (6, 2, 64, 64),
        pytest.param(12, 2, 104, 104, marks=pytest.mark.gpu),  # the target reuses its keys
    ],
)
def test_ragged_sequences(device, dtype, path, heads, kv_heads, dim, dim_v):
    tokens = 140 if device == "cuda" else 20 if heads > 16 else 70
    x = make_inputs(tokens, heads, 37, dim, dim_v, kv_heads=kv_heads, dtype=dtype, device=device)
    x.indices[5] = -1
    x.indices[9, :3] = torch.tensor([2**31 - 1, -(2**31), 1000])
    # The rule compares errors' sizes, which takes more than two or three numbers. Among few
    # tokens, a small sink's gradient would come from the first rows alone.
    sink = torch.randn(heads, device=device) + 3 * (tokens == 20) if heads > 16 else None
    assert_matches_definition(x, sink, offsets=torch.tensor([0, 3, 3, tokens - 4]))


@interpreted
@pytest.mark.parametrize(
    ("topk", "path"), [(None, "masked"), (300, "masked"), (300, "union")], indirect=["path"]
)
def test_full_and_empty_tiles_in_ragged_slabs(device, dtype, topk, path, monkeypatch):
    monkeypatch.setattr("mla_topk_kernels.per_head.kernels.config.SCRATCH_BYTES", 2**14)
    x = make_inputs(300, 1, topk, 128, 128, dtype=dtype, device=device)
    assert_matches_definition(x, offsets=torch.tensor([0, 30, 299]), sm_scale=-0.1)


@interpreted
@pytest.mark.parametrize("path", ["both"], indirect=True)
@pytest.mark.parametrize(("heads", "dim"), [(3, 72), (1, 136)])
def test_ragged_runs_of_crowded_queries(kernel_device, dtype, path, heads, dim, monkeypatch):
    """Those in the middle choose at random, and the others the same few keys."""
    from mla_topk_kernels.per_head.kernels import config, masked

    monkeypatch.setattr(masked, "add_backward", spy := Mock(wraps=masked.add_backward))
    device, size = kernel_device, 128 if kernel_device == "cuda" else 64
    monkeypatch.setattr(config, "CROWDED_RUN", size)
    group = config.union_backward_tiling(dim, 72).rows // heads
    tokens, run = 2 * size + 5, size // group * group
    x = make_inputs(tokens, heads, None, dim, 72, kv_heads=1, dtype=dtype, device=device)
    indices = torch.rand(tokens, 30, device=device).argsort()[:, :8]
    indices[:run] = indices[2 * run :] = torch.arange(8)
    ranges = torch.tensor([[2, 32]] * tokens)
    indices[run + 1] = -1
    assert_matches_definition(x._replace(indices=indices), key_ranges=ranges)
    start, end = spy.call_args.args[7].T
    assert (start < end).nonzero().flatten().tolist() == list(range(run, 2 * run))


@interpreted
@pytest.mark.usefixtures("path")
@given(st.integers(0, 40), st.integers(0, 70), st.none() | st.integers(0, 20), st.randoms())
def test_any_ranges(device, dtype, tokens, keys, topk, random):
    x = make_inputs(
        max(tokens, 1), 8, None, 128, 128, keys=max(keys, 1), dtype=dtype, device=device
    )
    x = type(x)(x.q[:tokens], x.k[:keys], x.v[:keys], None, *(t[:tokens] for t in x[4:]))
    if topk is not None:
        x = x._replace(indices=torch.rand(tokens, 80, device=device).argsort()[:, :topk] - 5)
    ranges = torch.tensor([random.randint(-5, 80) for _ in range(2 * tokens)], dtype=torch.int64)
    # A lone key's probability is exactly 1 in the baseline, and ours rounds in fp32.
    assert_matches_definition(x, atol=1e-5, key_ranges=ranges.view(tokens, 2))


@interpreted
@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "grad_out"])
def test_nan_stays_in_its_sequence(device, dtype, spoilt):
    x, offsets = make_inputs(12, 2, 12, dtype=dtype, device=device), torch.tensor([0, 3, 9])
    expected = step(x, offsets=offsets)
    getattr(x, spoilt)[:3] = getattr(x, spoilt)[9:] = math.nan
    results = step(x, offsets=offsets)
    assert_same_but_for_rounding([t[3:9] for t in results], [t[3:9] for t in expected])
    assert not any(results[i][9:].any() for i in (0, 2, 3, 4, 5))
    assert results[2][1:3].isnan().all()


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("ordered", [False, True])
def test_garbage_stays_in_its_sequence(device, dtype, garbage, ordered):
    x, offsets = make_inputs(70, 2, 20, dtype=dtype, device=device), torch.tensor([0, 9, 40, 50])
    with deterministic() if ordered else nullcontext():
        expected = [t[9:40] for t in step(x, offsets=offsets)]
        for tensor in (x.v, x.grad_out, x.grad_lse, x.k, x.q):
            fill_with_garbage(tensor, [*range(9), *range(40, 70)], garbage)
            results = step(x, offsets=offsets)
            assert_same_but_for_rounding([t[9:40] for t in results], expected)
            assert not any(results[i][50:].any() for i in (0, 2, 3, 4, 5))


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize(("dim", "dim_v"), [(192, 128), (128, 128)])
@pytest.mark.original_maths
def test_sharp_heads(device, dtype, dim, dim_v, pattern):
    tokens = 1100 if device == "cuda" else 150
    x = make_inputs(tokens, 2, tokens * 3 // 4, dim, dim_v, dtype=dtype, device=device)
    sharpen(x.q, x.k, pattern)
    assert_matches_definition(x, fused=True)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("size", HUGE)
@pytest.mark.original_maths
def test_huge_equal_scores_give_the_mean(device, dtype, size):
    x = make_inputs(70, 2, 70, dtype=dtype, device=device)
    out, _ = topk_attn(torch.full_like(x.q, abs(size)), torch.full_like(x.k, size), x.v, x.indices)
    assert_is_mean(out[:, 1], x.v[:, 1], torch.ones(70, 70).tril())


@interpreted
@pytest.mark.parametrize(("tokens", "heads"), [(2, 130), (3, 4)])
def test_a_few_queries_on_many_keys(device, dtype, tokens, heads):
    """130 heads are more than a program has rows, and 9000 keys more than it lists at once."""
    x = make_inputs(tokens, heads, 70, 64, 64, kv_heads=1, keys=9000, dtype=dtype, device=device)
    assert_matches_definition(x, key_ranges=last_queries(tokens, 9000))


def test_offsets_on_the_cpu_tell_the_longest_sequence(monkeypatch):
    x, spy = make_inputs(30, 2, 4, 8, 8), Mock(wraps=library.forward)
    monkeypatch.setattr(library, "forward", spy)
    for offsets, longest in (([0, 4, 23, 30], 19), ([0], 0)):
        topk_attn(*x[:4], torch.tensor(offsets))
        assert spy.call_args.args[-1] == longest


def test_max_seqlen_changes_no_result(device, dtype):
    x = make_inputs(300, 2, 16, dtype=dtype, device=device)
    for max_seqlen in (0, 64, 10**6):
        assert_matches_definition(x, max_seqlen=max_seqlen)


@interpreted
@pytest.mark.usefixtures("path")
def test_views_and_an_expanded_gradient(device, dtype):
    fused = torch.randn(33, 2, 3 * 128 + 1, dtype=dtype, device=device)[..., 1:].requires_grad_()
    indices = (torch.arange(33, device=device) - torch.arange(9, device=device)[:, None]).T
    results = []
    for copy in (torch.Tensor.contiguous, lambda t: t):
        out, _ = topk_attn(*map(copy, (*fused.chunk(3, -1), indices)))
        results.append([out, *torch.autograd.grad(out.sum(), fused)])
    assert_same_but_for_rounding(*results)


@interpreted
@pytest.mark.parametrize("topk", [None, 7])
def test_a_slice_of_the_target(device, dtype, topk):
    x, offsets = make_inputs(50, 2, topk, dtype=dtype, device=device), torch.tensor([0, 20, 50])
    inputs = x.q, x.k, x.indices, topk_attn(*x[:4], offsets)[1], offsets
    for part in (slice(13, 40), slice(5, None, 3), slice(0, 0)):
        torch.testing.assert_close(
            topk_attn_target(*inputs, queries=part), topk_attn_target(*inputs)[part]
        )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.zeros(5, 2, 9)}, ValueError, r"k must have shape \[S, Hkv, D=8\]"),
        ({"v": torch.zeros(4, 2, 8)}, ValueError, r"v must have shape \[S=5, Hkv=2, Dv\]"),
        (
            {"q": torch.zeros(5, 3, 8)},
            ValueError,
            "multiple of the number of KV heads, got 3 and 2",
        ),
        ({"v": torch.zeros(5, 2, 8).half()}, TypeError, "v must have q's dtype"),
        ({"indices": torch.zeros(5, 2)}, TypeError, "indices must be torch.int32"),
        ({"indices": torch.zeros(5, 2).int()}, ValueError, "must not name a key twice"),
        ({"max_seqlen": -1}, ValueError, "max_seqlen must be at least 0"),
        ({"sink": torch.zeros(2)}, ValueError, r"sink must have shape \[H=4\]"),
    ],
)
def test_bad_arguments(change, error, message):
    x = make_inputs(5, 4, 2, 8, 8, kv_heads=2)
    with pytest.raises(error, match=message):
        topk_attn(**dict(zip(("q", "k", "v", "indices"), x, strict=False)) | change)


@pytest.mark.parametrize("topk", [None, 4])
def test_opcheck(device, dtype, topk):
    x = make_inputs(9, 2, topk, dtype=dtype, device=device)
    ranges, sink = last_queries(9, 9).int().to(device), torch.randn(2, device=device)
    leaves = [t.detach().requires_grad_() for t in (*x[:3], sink)]
    torch.library.opcheck(
        library.forward.overload, (*leaves[:3], x.indices, ranges, leaves[3], 0.1)
    )
    torch.library.opcheck(
        library.target.overload, (x.q, x.k, x.indices, ranges, x.grad_lse, 0.1, True)
    )


def test_compiles_whole(device, dtype):
    def both(q, k, v, indices):
        out, lse = topk_attn(q, k, v, indices)
        return out, lse + topk_attn_target(q, k, indices, lse)[:, :1]

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 14):
        x = make_inputs(tokens, 2, 4, dtype=dtype, device=device)
        results = (results_of(lambda *t, f=f, x=x: f(*t, x.indices), x) for f in (compiled, both))
        assert_same_but_for_rounding(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kv_heads", "dim", "dim_v", "topk", "dtype"),
    [
        (4, 192, 128, 512, torch.bfloat16),
        (4, 192, 128, None, torch.bfloat16),
        (2, 192, 128, 512, torch.float16),
        (2, 256, 256, 512, torch.bfloat16),
        (4, 128, 128, 512, torch.bfloat16),
        (4, 64, 200, 512, torch.bfloat16),
        (1, 64, 64, 512, torch.bfloat16),
    ],
)
@pytest.mark.usefixtures("path")
def test_at_size(kv_heads, dim, dim_v, topk, dtype):
    x = make_inputs(2100, 4, topk, dim, dim_v, kv_heads=kv_heads, dtype=dtype, device="cuda")
    expected = list(assert_matches_definition(x).values())
    for _ in range(10):
        results = step(x)
        assert all(torch.equal(results[i], expected[i]) for i in (0, 1, 5))
        assert_same_but_for_rounding(results[2:5], expected[2:5])


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["union"], indirect=True)
@pytest.mark.parametrize("dim", [24, 64, 96, 104, 128, 160, 256])
@pytest.mark.parametrize("ratio", [1, 2, 4, 5, 6, 7, 12, 16, 64])
def test_every_tiling_of_the_target(path, dim, ratio):
    x = make_inputs(1100, 2 * ratio, 300, dim, dim, kv_heads=2, dtype=torch.bfloat16, device="cuda")
    q, k, indices = x.q.cpu().double(), x.k.cpu().double(), x.indices.cpu()
    lse = topk_attn(q, k, k, indices)[1]
    result = topk_attn_target(x.q, x.k, x.indices, lse.float().cuda())
    torch.testing.assert_close(result.cpu(), topk_attn_target(q, k, indices, lse).float())


@pytest.mark.gpu
@pytest.mark.usefixtures("path")
def test_other_gpus_kernels(monkeypatch):
    monkeypatch.setattr("mla_topk_kernels.per_head.kernels.config.architecture", lambda: 80)
    assert_matches_definition(make_inputs(700, 2, 99, dtype=torch.bfloat16, device="cuda"))


@pytest.mark.gpu
@pytest.mark.usefixtures("path")
def test_graphs():
    x = make_inputs(300, 2, 64, dtype=torch.bfloat16, device="cuda")
    assert_replays(lambda: step(x), x.q)


@interpreted
@pytest.mark.usefixtures("path")
def test_ragged_gradients_in_order(device, dtype):
    x = make_inputs(150, 2, 40, 136, 64, kv_heads=1, dtype=dtype, device=device)
    with deterministic():
        assert_matches_definition(
            x, torch.randn(2, device=device), offsets=torch.tensor([0, 9, 140])
        )


@pytest.mark.gpu
@pytest.mark.parametrize("card", [86, 90])
@pytest.mark.parametrize(
    ("kv_heads", "dim", "dim_v"), [(4, 192, 128), (2, 128, 128), (1, 256, 256), (1, 64, 64)]
)
@pytest.mark.usefixtures("path")
def test_gradients_repeat(card, kv_heads, dim, dim_v):
    x = make_inputs(
        1500, 4, 300, dim, dim_v, kv_heads=kv_heads, dtype=torch.bfloat16, device="cuda"
    )
    with acting_as(card), deterministic():
        assert_matches_definition(x)
        assert_repeats(lambda: step(x))


@pytest.mark.gpu
@pytest.mark.usefixtures("path", "release_memory")
def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 55 * 2**30:
        pytest.skip("needs 55 GiB of free GPU memory")
    tokens, own = 88_000, 100
    small = make_inputs(own, 128, 40, dtype=torch.bfloat16, device="cuda")
    big = type(small)(*(t.new_zeros(tokens, *t.shape[1:]) for t in small))
    assert big.q[:-own].numel() > 2**31
    for whole, part in zip(big, small, strict=True):
        whole[-own:] = part
    ranges = torch.zeros(tokens, 2, dtype=torch.int64)
    ranges[-own:] = last_queries(own, own) + tokens - own
    results = [t[-own:] for t in step(big, key_ranges=ranges)]
    torch.testing.assert_close(results, step(small), atol=0.03, rtol=0.02)


@interpreted
def test_ragged_marks_in_several_windows(kernel_device, monkeypatch):
    from mla_topk_kernels.per_head.kernels.marks import mark

    monkeypatch.setattr("mla_topk_kernels.per_head.kernels.config.MARK_WINDOW", 2**14)
    ranges = torch.tensor([[0, 40_000], [20_001, 35_000], [5, 5]], device=kernel_device).int()
    indices = torch.randperm(41_000, device=kernel_device)[:9000].view(3, -1).int() - 500
    bits = mark(indices, ranges, range(3), range(128, 40_000), check=True)
    marked = (bits[..., None] >> torch.arange(32, device=kernel_device) & 1).flatten(1)
    for row, own, (start, end) in zip(marked, indices, ranges.tolist(), strict=True):
        keys = own[(own >= 0) & (own < end - start)] + start
        assert (128 + row.nonzero().flatten()).tolist() == sorted(keys[keys >= 128].tolist())
