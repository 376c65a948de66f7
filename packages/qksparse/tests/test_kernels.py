"""The kernels without a GPU: interpreted for their numbers, compiled for their resources."""

import subprocess
import sys

import pytest
import torch

from qksparse_kernels import maths
from qksparse_kernels._shared.dev.testing import SHARED_MEMORY_LIMIT, deterministic, subprocess_env
from qksparse_kernels._shared.scoring import Scoring, pack_parameters
from qksparse_kernels.cache import LayerCache
from qksparse_kernels.reference import Grouping
from qksparse_kernels.testing import make_inputs, random_buckets

kernels = pytest.importorskip("qksparse_kernels.kernels")
compiling = pytest.importorskip("qksparse_kernels._shared.dev.compiling")
tables = pytest.importorskip("qksparse_kernels._shared.flash.config")


def launch_all(tokens, heads, kv_heads, dim, offsets=None, long_runs=False, softcap=None):
    inputs, grad_out = make_inputs(1, tokens, heads, dim, kv_heads=kv_heads, dtype=torch.bfloat16)
    order = kernels.sort(*random_buckets(inputs, 4), offsets, False)
    scoring = Scoring.of(maths, 0.1, heads, pack_parameters(maths, {"softcap": softcap}))
    options = Grouping(*order, offsets, True, long_runs), scoring
    out, lse, *by_slot, runs = kernels.forward_and_keys(*inputs, *options)
    keys = inputs[1:] if long_runs else by_slot
    kernels.backward(grad_out, inputs[0], *keys, out, lse, *options, None if long_runs else runs)
    kernels.lsh(inputs[0], torch.ones(heads, dim, 2))
    buckets = random_buckets(inputs, 4)
    kernels.decode(*inputs, *buckets, buckets[1], scoring)
    layer = LayerCache.empty(inputs[1], tokens)
    kernels.append(
        *inputs[1:], buckets[1], buckets[1], layer.lengths, layer.k, layer.v, layer.labels
    )


def test_in_the_interpreter(interpret):
    assert " passed" in interpret()


@pytest.mark.compiles
@pytest.mark.parametrize("dim", tables.PORTABLE)
def test_every_config_compiles_and_fits(arch, dim):
    kv_heads = 1 if dim == 128 else 2
    with compiling.compile_only(arch) as compiled:
        launch_all(256, 2, kv_heads, dim, long_runs=True)
        if arch == 90:
            launch_all(256, 2, kv_heads, dim, torch.tensor([0, 256], dtype=torch.int32))
        with deterministic():
            launch_all(256, 2, kv_heads, dim, long_runs=True)
    assert len({kernel.name for kernel in compiled}) == 12
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch], kernel.name
        if arch == 90 and kernel.name.startswith(("forward", "backward")):
            assert "wgmma" in kernel.asm["ptx"], kernel.name
            may_spill = dim > 128 or not Scoring.of(maths, 1.0, 1).is_plain
            assert kernel.registers_and_stack()[1] <= 64 or may_spill, f"{kernel.name} spills"


@pytest.mark.compiles
@pytest.mark.original_maths
def test_a_softcap_compiles_and_is_absent_when_unused():
    with compiling.compile_only(90) as compiled:
        for softcap in (None, 30.0):
            launch_all(256, 2, 2, 64, long_runs=True, softcap=softcap)
    for name in ("forward_kernel", "backward_kernel"):
        plain, capped = (k.asm["ttgir"] for k in compiled if k.name == name)
        assert "maths.py" in capped  # among the source locations of its instructions
        assert "maths.py" not in plain


@pytest.mark.compiles
def test_new_lengths_and_head_counts_compile_nothing():
    with compiling.compile_only(90) as compiled:
        launch_all(256, 2, 2, 64, torch.tensor([0, 256], dtype=torch.int32))
        first = {kernel.key for kernel in compiled}
        for tokens, heads in ((1, 1), (77, 3), (1024, 16)):
            launch_all(tokens, heads, heads, 64, torch.tensor([0, 1, tokens], dtype=torch.int32))
    assert {kernel.key for kernel in compiled} == first


def test_the_cpu_path_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import torch, qksparse_kernels as s;"
        "x = torch.ones(1, 1, 1, 8); b = s.lsh_buckets(x, 2);"
        "print(s.hash_sparse_attn(x, x, x, b, b).sum().item())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], env=subprocess_env())
    assert float(output) == 8
