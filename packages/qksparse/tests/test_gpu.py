"""What only a GPU shows: every config, production sizes, huge tensors, races and bounds."""

import subprocess
import sys

import pytest
import torch

from qksparse_kernels import hash_sparse_attn, maths, qk_sparse_attn, reference
from qksparse_kernels._shared.dev.testing import (
    SHARP,
    acting_as,
    assert_repeats,
    assert_same_but_for_rounding,
    deterministic,
    output_and_gradients,
    sharpen,
    subprocess_env,
)
from qksparse_kernels._shared.scoring import Scoring
from qksparse_kernels.testing import (
    assert_matches_definition,
    make_inputs,
    random_buckets,
    random_masks,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("release_memory")]
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


@pytest.mark.parametrize("kv_heads", [1, 3])
@pytest.mark.parametrize(
    ("dim", "card"),
    [
        *[(dim, 90) for dim in (16, 64, 80, 104, 128, 160, 256)],
        *[(dim, 86) for dim in (64, 128, 256)],
    ],
)
def test_every_config(dim, card, kv_heads):
    dtype = torch.float16 if dim == 104 else torch.bfloat16
    inputs, grad_out = make_inputs(1, 3001, 3, dim, kv_heads=kv_heads, dtype=dtype, device="cuda")
    with acting_as(card):
        assert_matches_definition(inputs, grad_out, random_masks(inputs, 0.3))
        assert_matches_definition(inputs, grad_out, random_buckets(inputs, 5), allow_self=False)


@pytest.mark.parametrize("card", [86, 90])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gradients_repeat(dim, card):
    inputs, grad_out = make_inputs(2, 3001, 4, dim, kv_heads=1, **BF16)
    masks = random_masks(inputs, 0.3)
    with acting_as(card), deterministic():
        assert_matches_definition(inputs, grad_out, masks)
        assert_repeats(
            lambda: output_and_gradients(lambda *x: qk_sparse_attn(*x, *masks), inputs, grad_out)
        )


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_softcap_in_every_width(dim):
    inputs, grad_out = make_inputs(1, 3001, 3, dim, **BF16)
    assert_matches_definition(inputs, grad_out, random_masks(inputs, 0.3), softcap=1.5)


@pytest.mark.parametrize("pattern", SHARP)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.original_maths
def test_sharp_heads(dim, pattern):
    inputs, grad_out = make_inputs(1, 1100, 3, dim, **BF16)
    sharpen(*inputs[:2], pattern)
    assert_matches_definition(inputs, grad_out, random_masks(inputs, 0))
    assert_matches_definition(inputs, grad_out, random_buckets(inputs, 1))


def test_many_packed_sequences():
    offsets = torch.nn.functional.pad(torch.randint(0, 60, (150,)).cumsum(0), (1, 0))
    inputs, grad_out = make_inputs(1, int(offsets[-1]) + 9, 3, 64, **BF16)
    assert_matches_definition(
        inputs, grad_out, random_buckets(inputs, 2), cu_seqlens=offsets.cuda()
    )


def test_the_papers_size_repeats_and_matches_the_chunked_reference():
    inputs, grad_out = make_inputs(1, 16384, 6, 64, **BF16)
    buckets = random_buckets(inputs, 16)
    grouping = reference.Grouping(*reference.sort(*buckets, None, False))
    options = grouping, Scoring.of(maths, 0.125, inputs[0].shape[2])
    saved = reference.forward(*inputs, *options)
    expected = [saved[0], *reference.backward(grad_out, *inputs, *saved, *options)]
    op = lambda *x: hash_sparse_attn(*x, *buckets)  # noqa: E731
    first = output_and_gradients(op, inputs, grad_out)
    assert_same_but_for_rounding(first, expected)
    for _ in range(20):
        again = output_and_gradients(op, inputs, grad_out)
        assert all(map(torch.equal, again, first))


@pytest.mark.parametrize("card", [86, 90])
@pytest.mark.parametrize("kv_heads", [4, 24])
@pytest.mark.original_maths
def test_the_forward_waits_for_the_keys_that_it_copies(kv_heads, card):
    """New inputs in each turn, or else a stale copy would hold the right keys."""
    group = 24 // kv_heads
    for turn in range(10):
        inputs, _ = make_inputs(2, 8000, 24, 64, kv_heads=kv_heads, **BF16)
        op, labels = hash_sparse_attn, random_buckets(inputs, 64)
        if turn % 2:
            op, labels = qk_sparse_attn, random_masks(inputs, 0.9)
        every = *inputs, *labels
        with acting_as(card):
            out = op(*every)
            alone = [op(*part) for part in zip(*(x.chunk(kv_heads, 2) for x in every), strict=True)]
        assert all(map(torch.equal, out.split(group, 2), alone))


def test_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 44 * 2**30:
        pytest.skip("needs 44 GiB of free GPU memory")
    x = torch.randn(1026, 512, 64, 64, **BF16)
    keep, _ = random_masks([x, x], 0.3)
    assert x[:-1].numel() > 2**31
    results = output_and_gradients(lambda *y: qk_sparse_attn(*y, keep, keep), [x] * 3, x)
    last, keep = x[-1:], keep[-1:]
    alone = output_and_gradients(lambda *y: qk_sparse_attn(*y, keep, keep), [last] * 3, last)
    assert_same_but_for_rounding([result[-1:] for result in results], alone)


def test_too_large_an_id_trips_a_device_assertion():
    program = (
        "import torch, qksparse_kernels as m; x = torch.ones(1, 8, 1, 64).cuda().bfloat16();"
        "ids = torch.full((1, 8, 1), 2**32).cuda(); m.hash_sparse_attn(x, x, x, ids, ids).cpu()"
    )
    child = subprocess.run(
        [sys.executable, "-c", program], env=subprocess_env(), capture_output=True, text=True
    )
    assert child.returncode != 0
    assert "must be below 2^31" in child.stderr


def test_under_compute_sanitizer(sanitize):
    names = "forward|backward.*|sort|ranges|compact_.*|scatter|lsh|append|decode|merge"
    assert "ERROR SUMMARY: 0 errors" in sanitize(f"^({names})_kernel")
