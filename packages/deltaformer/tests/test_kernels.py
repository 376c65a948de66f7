"""The kernels without a GPU: interpreted for their numbers, compiled for their resources."""

import subprocess
import sys

import pytest
import torch

from deltaformer_kernels import maths
from deltaformer_kernels._shared.dev.testing import SHARED_MEMORY_LIMIT, subprocess_env
from deltaformer_kernels._shared.scoring import Scoring
from deltaformer_kernels.testing import make_inputs

kernels = pytest.importorskip("deltaformer_kernels.kernels")
compiling = pytest.importorskip("deltaformer_kernels._shared.dev.compiling")

SCORING = Scoring.of(maths, 0.1, 2)


def launch_all(tokens, heads, dim, offsets=None):
    inputs, grad_out = make_inputs(1, tokens, heads, dim, dtype=torch.bfloat16)
    q, k, _, beta = inputs
    _, u, *saved = kernels.forward(*inputs, offsets, None, SCORING, True, True)
    kernels.backward(grad_out, q, k, beta, u, *saved, offsets, None, SCORING)
    for new in (1, 64):
        step = [x[:, :new] for x in inputs]
        kernels.decode(*step, None, k, u, torch.zeros(1, dtype=torch.int32), SCORING)


def test_in_the_interpreter(interpret):
    assert " passed" in interpret()


@pytest.mark.compiles
@pytest.mark.parametrize("dim", [128, 24, 256])
def test_every_config_compiles_and_fits(arch, dim):
    with compiling.compile_only(arch) as compiled:
        launch_all(256, 2, dim, torch.tensor([0, 256], dtype=torch.int32))
    assert len({kernel.name for kernel in compiled}) == 6
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch], kernel.name
        if arch == 90 and kernel.name.startswith(("forward", "backward")):
            assert "wgmma" in kernel.asm["ptx"], kernel.name


@pytest.mark.compiles
def test_hopper_skips_the_channels_that_only_pad():
    """80 channels are 64 and 16. The inverse has products of 16 columns at any head size."""
    offsets = torch.tensor([0, 256], dtype=torch.int32)  # as above, so 128 is compiled once
    with compiling.compile_only(90) as compiled:
        for dim in (80, 128):
            inputs, _ = make_inputs(1, 256, 2, dim, dtype=torch.bfloat16)
            kernels.forward(*inputs, offsets, None, SCORING, True, True)
    cut, whole = (x.asm["ptx"].count("m64n16k16") for x in compiled if x.name == "forward_kernel")
    assert cut > whole


@pytest.mark.compiles
def test_new_lengths_and_head_counts_compile_nothing():
    with compiling.compile_only(90) as compiled:
        launch_all(256, 16, 64)
        first = {kernel.key for kernel in compiled}
        for tokens, heads in ((1, 1), (77, 3), (1025, 2)):
            launch_all(tokens, heads, 64)
    assert {kernel.key for kernel in compiled} == first


def test_the_cpu_path_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, deltaformer_kernels as d;"
        "x = torch.ones(1, 1, 1, 8); print(d.deltaformer_attn(x, x, x).sum().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=subprocess_env())
    assert float(output) == 8
