"""Production sizes, races and memory errors."""

from functools import partial

import pytest
import torch

from mla_topk_kernels import attention_target, sparse_mla
from mla_topk_kernels._shared.accuracy import get_err_ratio
from mla_topk_kernels._shared.dev.testing import acting_as, assert_repeats, deterministic
from mla_topk_kernels._shared.runtime.card import peak_mib
from mla_topk_kernels.absorbed.testing import assert_matches_definition, make_inputs, results_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
make = partial(make_inputs, dtype=torch.bfloat16, device="cuda")


def last_queries(tokens, keys):
    return torch.tensor([[0, end + 1] for end in range(keys - tokens, keys)], device="cuda")


def step(x, **options):
    results = results_of(lambda q, kv: sparse_mla(q, kv, x.indices, **options), x)
    return [*results, attention_target(*x[:3], results[1], **options)]


@pytest.mark.parametrize(
    ("heads", "topk", "dim", "dtype"),
    [
        *((heads, 2048, 576, torch.bfloat16) for heads in (8, 32, 64, 128)),
        *((heads, 2100, 576, torch.bfloat16) for heads in (64, 128)),  # too long to line up
        (64, 2048, 576, torch.float16),
        (128, 512, 512, torch.bfloat16),
    ],
)
def test_at_size(heads, topk, dim, dtype):
    x = make(280, heads, topk, dim, keys=4096, dtype=dtype)
    sink = torch.randn(heads, device="cuda") + 8
    assert_matches_definition(x, sink, key_ranges=last_queries(280, 4096), sm_scale=0.1352)


@pytest.mark.parametrize(
    ("heads", "dim", "dim_v"),
    [(32, 320, 256), (40, 288, 256), (70, 128, 64), (14, 448, 448), (8, 544, 512), (64, 576, 128)],
)
def test_ragged_rows_of_other_latents(heads, dim, dim_v):
    x = make(150, heads, 200, dim, dim_v, keys=900)
    x.indices[torch.rand(150, 200) < 0.2] = -1
    assert_matches_definition(x, key_ranges=last_queries(150, 900))


@pytest.mark.parametrize(("card", "heads"), [(80, 128), (86, 128), (86, 8)])
def test_other_gpus_kernels(card, heads):
    x = make(140, heads, 2048, keys=4096)
    with acting_as(card):
        assert_matches_definition(x, key_ranges=last_queries(140, 4096))


@pytest.mark.parametrize(
    ("heads", "dim", "dim_v", "dtype"),
    [
        (128, 576, 512, torch.bfloat16),
        (16, 576, 512, torch.float16),
        (70, 40, 32, torch.bfloat16),
        (40, 288, 256, torch.bfloat16),
    ],
)
def test_ragged_gradients_repeat(heads, dim, dim_v, dtype, monkeypatch):
    monkeypatch.setattr(
        "mla_topk_kernels._shared.gathering.shares.SCRATCH_BYTES", 200 * 330 * 2 * dim
    )
    x = make(401, heads, 330, dim, dim_v, dtype=dtype)
    x.indices[torch.rand(401, 330) < 0.2] = -1
    offsets, probe = torch.tensor([0, 30, 390]), x.grad_lse.new_zeros(401, 330)

    def op(q, kv, probe):
        return sparse_mla(q, kv, x.indices, offsets, dim_v=dim_v, target_probe=probe)

    with deterministic():
        mass = assert_matches_definition(x, offsets=offsets)["mass"]
        assert torch.equal(results_of(op, x, probe)[-1], mass)
    assert_repeats(lambda: results_of(op, x, probe))


@pytest.mark.parametrize(("heads", "dim", "dim_v"), [(128, 576, 512), (40, 288, 256), (4, 40, 32)])
def test_ragged_rows_swept_in_step(heads, dim, dim_v, monkeypatch):
    monkeypatch.setattr("mla_topk_kernels._shared.gathering.sweep.CACHED_BYTES", 0)
    x = make(700, heads, 330, dim, dim_v)
    x.indices[torch.rand(700, 330) < 0.2] = -1
    mass = assert_matches_definition(x)["mass"]
    probe = torch.empty_like(mass, requires_grad=True)
    sparse_mla(*x[:3], dim_v=dim_v, target_probe=probe)[0].sum().backward()
    assert get_err_ratio(probe.grad, mass) < 1e-4


@pytest.mark.parametrize("heads", [16, 64])
def test_scores_that_keep_rising(heads):
    """Each tile raises the maximum, by steps on both sides of the forward's slack."""
    x = make(4, heads, 1024, keys=1024)
    x.q[..., -1] = torch.linspace(0, 8, heads)
    x.kv[:, -1] = torch.arange(1024) * 0.7
    indices = torch.arange(1024, device="cuda").expand(4, -1)
    assert_matches_definition(x._replace(indices=indices), key_ranges=last_queries(4, 1024))


@pytest.mark.parametrize("heads", [16, 32, 64])
def test_ragged_neighbours_that_share_keys(heads):
    """The target scores a pair's common rows once. Rows 8192 apart contest a place in its table."""
    x, first = make(15, heads, 400, keys=9000), torch.randperm(400, device="cuda")
    indices, ranges = first.repeat(15, 1), torch.tensor([[0, 9000]] * 15, device="cuda")
    indices[1] = first.flip(0)
    indices[3] += 400
    indices[5] += 8192
    indices[6:8] = first // 2 + first % 2 * 8192
    indices[9, 129:] = -1
    indices[10] = -1
    ranges[13, 0] = 77  # the same indices, for other rows
    assert_matches_definition(x._replace(indices=indices), key_ranges=ranges)


@pytest.mark.parametrize(("heads", "swept"), [(3, False), (16, True), (20, False), (32, True)])
def test_ragged_teams(heads, swept, monkeypatch):
    """Neighbours share the backward's tiles, unless a sequence ends or one of them has no key."""
    if swept:
        monkeypatch.setattr("mla_topk_kernels._shared.gathering.sweep.CACHED_BYTES", 0)
    x, ranges = make(47, heads, 300, keys=70000), last_queries(47, 70000)
    x.indices[12:24] = x.indices[12]
    x.indices[torch.rand(47, 300) < 0.2] = -1
    x.indices[5] = -1
    ranges[9, 1], ranges[30:] = 33000, ranges[30:] + torch.tensor([77, 0], device="cuda")
    ranges[26] = 0
    clean = assert_matches_definition(x, key_ranges=ranges)
    x.q[26] = x.grad_out[26] = x.grad_out[5] = torch.nan
    assert torch.equal(step(x, key_ranges=ranges)[2], clean["grad_q"])

    probe = torch.empty_like(clean["mass"], requires_grad=True)
    sparse_mla(*x[:3], key_ranges=ranges, target_probe=probe)[0].sum().backward()
    assert torch.equal(probe.grad, clean["mass"])


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_repeats_agree(heads):
    x = make(1500, heads, 700)
    x.indices[torch.rand(1500) < 0.2] = -1
    expected = step(x)
    for _ in range(20):
        results = step(x)
        assert get_err_ratio(results[3], expected[3]) < 5e-4  # grad_kv's sums are in any order
        assert all(torch.equal(results[i], expected[i]) for i in (0, 1, 2, 4))


def test_memory():
    x = make(2048, 64, 1024)
    results = sum(t.nbytes for t in (x.q, x.kv, x.grad_out, x.indices))
    assert peak_mib(lambda: step(x)) * 2**20 < results + 2 * x.kv.nbytes + 10 * x.grad_lse.nbytes


def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 25 * 2**30:
        pytest.skip("needs 25 GiB of free GPU memory")
    tokens, keys, own = 33000, 3_750_000, 100
    small = make(4, 128, 80, keys=own)
    big = type(small)(
        *(t.new_zeros(keys if t is small.kv else tokens, *t.shape[1:]) for t in small)
    )
    assert min(big.grad_out[:-4].numel(), big.kv[:-own].numel()) > 2**31
    for whole, part in zip(big, small, strict=True):
        whole[-len(part) :] = part
    ranges = torch.zeros(tokens, 2, dtype=torch.int64, device="cuda")
    ranges[-4:] = last_queries(4, own) + keys - own
    expected = step(small, key_ranges=last_queries(4, own))
    results = step(big, key_ranges=ranges)
    torch.testing.assert_close(
        [x[-len(y) :] for x, y in zip(results, expected, strict=True)], expected
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one():
    assert_matches_definition(make(100, 64, 70, device="cuda:1"))


def test_sanitizer_finds_no_bad_access(sanitize):
    assert "ERROR SUMMARY: 0 errors" in sanitize(
        "mla_|plan_tiles|(sort|unite|distinct)_indices|topk_|union_|write_latents|(mark|arrange|"
        "list|prepare|round|round_keys|mass|pick|unite|leave|pack|decode|merge|backward|add_shares)"
        "_kernel"
    )
