"""Production sizes, races, memory errors and device assertions."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from deltaformer_kernels import DeltaFormerCache, deltaformer_attn, deltaformer_decode, reference
from deltaformer_kernels._shared.accuracy import assert_accurate
from deltaformer_kernels._shared.dev.testing import (
    SHARP,
    acting_as,
    output_and_gradients,
    sharpen,
    subprocess_env,
)
from deltaformer_kernels.testing import assert_matches_definition, make_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
make = partial(make_inputs, dtype=torch.bfloat16, device="cuda")
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(
    ("card", "dtype"), [(90, torch.bfloat16), (90, torch.float16), (86, torch.bfloat16)]
)
def test_every_config_at_size(dim, card, dtype):
    (inputs, grad_out), cache = make(1, 4100, 2, dim, dtype=dtype), DeltaFormerCache()
    steps = zip(*(x.split([4059, 1, 40], 1) for x in inputs), strict=True)
    with acting_as(card):
        assert_matches_definition(inputs, grad_out)
        out = torch.cat([deltaformer_decode(*step, cache=cache) for step in steps], 1)
    exact = reference.dense_attn(*(x.double() for x in inputs), dim**-0.5)
    baseline = reference.dense_attn(*inputs, dim**-0.5)
    assert_accurate(*(x[:, 4059:] for x in (out, exact, baseline)))


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_head_size(dim):
    """Each is compiled separately, and the compiler has got single shapes wrong."""
    assert_matches_definition(*make(2, 330, 2, dim))


@pytest.mark.parametrize(
    "shape", [(8, 2048, 16, 64), (2, 8192, 16, 128), (1, 16384, 1, 64), (3, 3001, 8, 256)]
)
def test_repeats_are_identical_and_heads_independent(shape):
    """Inputs alternate, so a tile read before it is published holds the other run's values."""
    cases = [make(*shape, seed=seed) for seed in range(2)]
    expected = [output_and_gradients(deltaformer_attn, *case) for case in cases]
    for repeat in range(30):
        results = output_and_gradients(deltaformer_attn, *cases[repeat % 2])
        assert all(map(torch.equal, results, expected[repeat % 2]))
    inputs, grad_out = cases[0]
    last = (slice(-1, None), slice(None), slice(-1, None))
    alone = output_and_gradients(deltaformer_attn, [x[last] for x in inputs], grad_out[last])
    assert_identical([x[last] for x in expected[0]], alone)


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize("dim", [64, 96, 128])
@pytest.mark.original_maths
def test_sharp_heads(dim, pattern):
    inputs, grad_out = make(1, 1100, 2, dim)
    sharpen(*inputs[:2], pattern)
    assert_matches_definition(inputs, grad_out)


def test_many_packed_sequences():
    lengths = torch.randint(0, 200, (150,))
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    assert_matches_definition(*make(1, int(offsets[-1]) + 9, 3, 64), cu_seqlens=offsets.cuda())


def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 46 * 2**30:
        pytest.skip("needs 46 GiB of free GPU memory")
    (x, _, _, beta), _ = make(1, 256, 32, 128)
    x, beta = x.new_empty(2050, *x.shape[1:]).normal_(), beta.expand(2050, -1, -1)
    assert x[:-1].numel() > 2**31
    results = output_and_gradients(deltaformer_attn, [x, x, x, beta], x)
    alone = output_and_gradients(deltaformer_attn, [x[-1:], x[-1:], x[-1:], beta[-1:]], x[-1:])
    assert_identical([result[-1:] for result in results], alone)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one():
    assert_matches_definition(*make(1, 200, 2, 64, device="cuda:1"))


@pytest.mark.parametrize(
    "call",
    [
        "d.deltaformer_attn(x, x, x, cu_seqlens=torch.tensor([0, 5, 3]).cuda())",
        "c = d.DeltaFormerCache(9); [d.deltaformer_decode(x, x, x, cache=c) for _ in range(2)]",
    ],
)
def test_bad_values_trip_a_device_assertion(call):
    program = (
        "import torch, deltaformer_kernels as d; x = torch.ones(1, 8, 1, 64).cuda().bfloat16();"
        f"{call}; torch.cuda.synchronize()"
    )
    child = subprocess.run(
        [sys.executable, "-c", program], env=subprocess_env(), capture_output=True, text=True
    )
    assert child.returncode != 0
    assert "cu_seqlens must start" in child.stderr or "lengths must fit" in child.stderr


def test_sanitizer_finds_no_bad_access(sanitize):
    kernels = "(forward|backward_keys|backward_queries|decode_split|decode_finish|_tiles)_kernel"
    assert "ERROR SUMMARY: 0 errors" in sanitize(kernels)
