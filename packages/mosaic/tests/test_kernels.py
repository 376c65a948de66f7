"""The kernels without a GPU: interpreted for their numbers, compiled for their resources."""

import subprocess
import sys

import pytest
import torch

from mosaic_kernels._shared.testing import SHARED_MEMORY_LIMIT, subprocess_env
from mosaic_kernels.testing import make_inputs, random_blocks

kernels = pytest.importorskip("mosaic_kernels.kernels")
compiling = pytest.importorskip("mosaic_kernels._shared.compiling")


def launch_mixture(tokens, heads, dim, block_size):
    inputs, grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    _, *saved = kernels.mixed_forward(*inputs, 256, block_size, 2, True, False, True)
    kernels.mixed_backward(grad_out, *inputs, saved, 256, block_size)


def launch_selected(tokens, heads, dim, block_size):
    (q, k, v, _), grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    results = kernels.forward(q, k, v, random_blocks(k, block_size, 2), block_size, 0.1)
    kernels.backward(grad_out, None, q, k, v, *results, block_size, 0.1)


def test_in_the_interpreter(run_pytest):
    assert " passed" in run_pytest("-m", "interpreted and not gpu", TRITON_INTERPRET="1")


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("launch", "arch", "dim", "block_size"),
    [
        (launch_mixture, 90, 64, 128),
        (launch_mixture, 80, 256, 128),
        (launch_selected, 100, 128, 128),
        (launch_selected, 90, 64, 48),
        (launch_selected, 90, 64, 64),
        *[(launch_selected, 90, dim, size) for dim in (128, 256) for size in (64, 128)],
    ],
)
def test_every_config_compiles_and_fits(launch, arch, dim, block_size):
    with compiling.compile_only(arch) as compiled:
        launch(256, 2, dim, block_size)
    assert {"forward_kernel", "backward_kernel"} < {kernel.name for kernel in compiled}
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch], kernel.name
        if (arch, dim, kernel.name) == (90, 64, "backward_kernel") and block_size >= 64:
            assert "wgmma" in kernel.asm["ptx"]
            assert ".v4.f32" in kernel.asm["ptx"], "grad_q is added 16 bytes at a time"


@pytest.mark.compiles
def test_new_lengths_and_head_counts_compile_nothing():
    with compiling.compile_only(90) as compiled:
        launch_mixture(256, 2, 64, 128)
        first = {kernel.key for kernel in compiled}
        for tokens, heads in ((1, 1), (77, 3), (2048, 16)):
            launch_mixture(tokens, heads, 64, 128)
    assert {kernel.key for kernel in compiled} == first


@pytest.mark.parametrize("launch", [launch_mixture, launch_selected])
def test_the_sums_hold_all_of_a_part_filled_block(launch, monkeypatch):
    """The backward adds zeros for the tiles of a listed block that lie past the last token."""
    rows = []
    monkeypatch.setattr(
        "mosaic_kernels._shared.launching.Launcher.__call__",
        lambda *args, **named: rows.append(
            named.get("padded") if named.get("inverse_length") else None
        ),
    )
    with compiling.compile_only(90):
        launch(100, 1, 64, 1024)
    assert [padded for padded in rows if padded] == [1024]


def test_the_cpu_path_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, mosaic_kernels as m;"
        "x = torch.ones(1, 1, 1, 8); w = torch.ones(3, 1, 1, 1, 1);"
        "print(m.mosaic_attn_func(x, x, x, w, 4, 16, 1, False).sum().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=subprocess_env())
    assert float(output) == 24
