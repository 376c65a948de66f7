"""The kernels without a GPU: interpreted for their numbers, compiled for their resources."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from mosaic_kernels import maths
from mosaic_kernels._shared.dev.testing import SHARED_MEMORY_LIMIT, deterministic, subprocess_env
from mosaic_kernels._shared.scoring import Scoring
from mosaic_kernels.grids import Orders
from mosaic_kernels.testing import make_inputs, random_blocks

kernels = pytest.importorskip("mosaic_kernels.kernels")
compiling = pytest.importorskip("mosaic_kernels._shared.dev.compiling")
tables = pytest.importorskip("mosaic_kernels._shared.flash.config")

SCORING = Scoring.of(maths, 0.1, 2)


def launch_mixture(tokens, heads, dim, block_size):
    inputs, grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    _, *saved = kernels.mixed_forward(*inputs, 256, block_size, 2, True, False, True, SCORING)
    kernels.mixed_backward(grad_out, *inputs, saved, 256, block_size, SCORING)


def launch_selected(tokens, heads, dim, block_size, keep=None):
    (q, k, v, _), grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    results = kernels.forward(q, k, v, random_blocks(k, block_size, 2), block_size, SCORING, keep)
    kernels.backward(grad_out, None, q, k, v, *results, block_size, SCORING, keep)


def launch_fp8(dim, block_size):
    (q, k, v, _), _ = make_inputs(1, 256, 2, dim, dtype=torch.bfloat16)
    kernels.forward(q, k, v, random_blocks(k, block_size, 2), block_size, SCORING, fp8=True)


def launch_in_an_order(tokens, heads, dim, block_size):
    """With a mask too, and for the selected branch with wide lists of more keys."""
    (q, k, v, weights), grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    keep, order = torch.ones(1, tokens, dtype=torch.bool), torch.arange(tokens)
    options = 256, block_size, 2, True, False, True, SCORING, keep, order
    _, *saved = kernels.mixed_forward(q, k, v, weights, *options)
    kernels.mixed_backward(grad_out, q, k, v, weights, saved, 256, block_size, *options[-3:])
    means = kernels.pool(q, block_size, keep, order)
    kernels.unpool(means, tokens, q.dtype, block_size, keep, order)
    kernels.blend(q, k, means.to(q.dtype), keep)
    kernels.unblend(q, k, means.to(q.dtype), keep)
    q, grad_out, orders = q[:, :9], grad_out[:, :9], Orders(order[:9], order)
    indices = torch.zeros(1, 1, heads, 40, dtype=torch.int32)
    results = kernels.forward(q, k, v, indices, block_size, SCORING, None, orders)
    kernels.backward(grad_out, None, q, k, v, *results, block_size, SCORING, None, orders)


def test_in_the_interpreter(interpret):
    assert " passed" in interpret()


@pytest.mark.compiles
@pytest.mark.parametrize("dim", tables.PORTABLE)
def test_every_card_fits_every_kernel(arch, dim):
    (q, k, *_), _ = make_inputs(1, 4, 2, dim)
    with compiling.compile_only(arch) as compiled:
        launch_selected(256, 2, dim, 128)
        kernels.topk(q, k, 2, False)
        if dim == 256:
            launch_mixture(256, 2, dim, 128)
            launch_in_an_order(256, 2, dim, 128)
        with deterministic():
            launch_selected(256, 2, dim, 128, torch.ones(1, 256, dtype=torch.bool))
    assert {"forward_kernel", "backward_kernel", "queries_kernel"} < {x.name for x in compiled}
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch], kernel.name


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("launch", "dim", "block_size"),
    [
        (launch_mixture, 64, 128),
        (launch_in_an_order, 128, 64),
        (launch_in_an_order, 128, 128),
        *[(launch_selected, dim, 3 * tile) for dim, tile in tables.HOPPER_NARROW],
        *[(launch_selected, dim, size) for dim, size in tables.HOPPER],
    ],
)
def test_hoppers_configs_compile_and_fit(launch, dim, block_size):
    with compiling.compile_only(90) as compiled:
        launch(256, 2, dim, block_size)
    assert {"forward_kernel", "backward_kernel"} < {kernel.name for kernel in compiled}
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[90], kernel.name
        if (dim, block_size, kernel.name) == (64, 128, "forward_kernel"):
            spilled = kernel.registers_and_stack()[1]
            assert spilled <= 32 or not SCORING.is_plain, "96 bytes of spills cost a third"
        if (dim, kernel.name) == (64, "backward_kernel") and block_size % 64 == 0:
            assert "wgmma" in kernel.asm["ptx"]
            assert ".v4.f32" in kernel.asm["ptx"], "grad_q is added 16 bytes at a time"


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("dim", "block_size"), [*sorted(tables.HOPPER_FP8)[::-1], (64, 48), (64, 96)]
)
def test_fp8_compiles_and_fits(arch, dim, block_size):
    with compiling.compile_only(arch) as compiled:
        launch_fp8(dim, block_size)
    assert all(kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch] for kernel in compiled)
    assert ("e4m3" in compiled[-1].asm["ptx"]) == (arch >= 89 and block_size % 32 == 0)


@pytest.mark.compiles
def test_new_lengths_and_head_counts_compile_nothing():
    with compiling.compile_only(90) as compiled:
        launch_mixture(256, 2, 64, 128)
        first = {kernel.key for kernel in compiled}
        for tokens, heads in ((1, 1), (77, 3), (2048, 16)):
            launch_mixture(tokens, heads, 64, 128)
    assert {kernel.key for kernel in compiled} == first


@pytest.mark.parametrize("launch", [launch_mixture, launch_selected])
def test_the_sums_hold_all_of_a_part_filled_block(launch):
    """The backward adds zeros for the tiles of a listed block that lie past the last token."""
    with compiling.compile_only(90), mock.patch("triton.runtime.JITFunction.run") as run:
        launch(100, 1, 64, 1024)
    listed = [call.kwargs for call in run.call_args_list if call.kwargs.get("inverse_length")]
    assert {arguments["padded"] for arguments in listed if "padded" in arguments} == {1024}


def test_the_cpu_path_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, mosaic_kernels as m;"
        "x = torch.ones(1, 1, 1, 8); w = torch.ones(3, 1, 1, 1, 1);"
        "print(m.mosaic_attn_func(x, x, x, w, 4, 16, 1, False).sum().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=subprocess_env())
    assert float(output) == 24
