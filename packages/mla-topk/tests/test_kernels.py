"""The kernels without a GPU: compiled for their resources, and the Triton ones interpreted."""

import itertools
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from mla_topk_kernels import maths
from mla_topk_kernels._shared.accuracy import assert_accurate
from mla_topk_kernels._shared.dev.testing import SHARED_MEMORY_LIMIT, deterministic, subprocess_env
from mla_topk_kernels._shared.offsets import key_rows
from mla_topk_kernels._shared.runtime.dispatch import interpreting
from mla_topk_kernels._shared.scoring import Scoring
from mla_topk_kernels.absorbed import reference
from mla_topk_kernels.absorbed.testing import Inputs, make_inputs, results_of
from mla_topk_kernels.decode import testing as decode_testing
from mla_topk_kernels.per_head import testing as per_head_testing

kernels = pytest.importorskip("mla_topk_kernels.absorbed.kernels")
tilelang_tools = pytest.importorskip("mla_topk_kernels._shared.gathering.compiling")
compiling = pytest.importorskip("mla_topk_kernels._shared.dev.compiling")
per_head = pytest.importorskip("mla_topk_kernels.per_head.kernels")
decode = pytest.importorskip("mla_topk_kernels.decode.kernels")
sweep = pytest.importorskip("mla_topk_kernels._shared.gathering.sweep")

SCORING = Scoring.of(maths, 0.1, 64)
SCHEDULES = "masked", "union"


@pytest.fixture
def compiler_log(monkeypatch):
    """What TileLang logs of nvcc's commands and their output."""
    if not tilelang_tools.has_compiler():
        pytest.skip("needs nvcc")
    reports = []
    monkeypatch.setenv("TILELANG_VERBOSE", "1")
    monkeypatch.setattr("tilelang.contrib.nvcc.logger.info", lambda _, text: reports.append(text))
    return reports


def launch_all(tokens, heads, topk, dim=576, dim_v=512):
    q, kv, indices, out, lse = make_inputs(tokens, heads, topk, dim, dim_v, dtype=torch.bfloat16)
    inputs = q, kv, indices, torch.zeros(tokens, 2, dtype=torch.int32)
    kernels.forward(*inputs, None, dim_v, SCORING)
    kernels.backward(out, lse, *inputs, out, lse, SCORING, True)
    kernels.target(*inputs, lse, SCORING, True)


@pytest.mark.compiles
@pytest.mark.tilelang
@pytest.mark.parametrize(
    ("arch", "heads", "dim", "dim_v"),
    [
        (90, 128, 576, 512),
        (90, 64, 512, 512),
        (90, 32, 512, 512),
        (90, 4, 40, 32),
        (90, 32, 320, 256),
        (90, 40, 288, 256),
        (86, 64, 576, 576),
        *[(arch, 64, 576, 512) for arch in SHARED_MEMORY_LIMIT if arch != 90],
    ],
)
def test_every_kernel_compiles_and_fits(compiler_log, capfd, arch, heads, dim, dim_v):
    with (
        tilelang_tools.compile_only(arch) as shared_bytes,
        compiling.compile_only(arch) as compiled,
    ):
        launch_all(4, heads, 8, dim, dim_v)
        assert len(shared_bytes) + len(compiled) == 5 + (
            heads == 32 and SCORING.is_plain
        )  # which makes teams
        if dim == 576:
            with deterministic():
                launch_all(4, heads, 8, dim, dim_v)
    assert "Warning:" not in capfd.readouterr().err
    assert len(shared_bytes) == sum("ptxas info" in text for text in compiler_log)
    # Short of registers, ptxas makes each product wait for the last, which halves the speed.
    assert not (SCORING.is_plain and any("are serialized" in text for text in compiler_log))
    sizes = *shared_bytes.values(), *(kernel.shared_bytes for kernel in compiled)
    assert max(sizes) <= SHARED_MEMORY_LIMIT[arch]


@pytest.mark.compiles
@pytest.mark.tilelang
@pytest.mark.usefixtures("compiler_log")
@pytest.mark.parametrize(
    ("heads", "dim", "topk"),
    [(16, 576, 8), (64, 576, 8), (32, 576, 4096), (128, 576, 4096), (256, 512, 8)],
)
def test_the_other_targets_fit(heads, dim, topk):
    q, kv, indices, _, lse = make_inputs(4, heads, topk, dim, dtype=torch.bfloat16)
    with tilelang_tools.compile_only(90) as shared_bytes:
        kernels.target(q, kv, indices, torch.zeros(4, 2, dtype=torch.int32), lse, SCORING, True)
    assert 0 < max(shared_bytes.values()) <= SHARED_MEMORY_LIMIT[90]


def test_new_lengths_compile_nothing():
    with tilelang_tools.compile_only(90, compile=False) as variants:
        for tokens, heads, topk in ((1, 33, 1), (77, 64, 50), (256, 48, 2048)):
            launch_all(tokens, heads, topk)
    assert len(variants) == 5


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("with_mass", [False, True])
def test_the_backward_needs_only_what_was_started_early(heads, in_order, with_mass, monkeypatch):
    monkeypatch.setattr(sweep, "CACHED_BYTES", 0)
    monkeypatch.setattr(torch.Tensor, "scatter_", lambda x, *_: x)  # by slots that nothing wrote
    q, kv, indices, out, lse = make_inputs(4, heads, 8, 576, 512, dtype=torch.bfloat16)
    inputs = q, kv, indices, torch.zeros(4, 2, dtype=torch.int32)
    with (
        tilelang_tools.compile_only(90, compile=False) as variants,
        compiling.compile_only(90),
        deterministic() if in_order else nullcontext(),
    ):
        kernels.forward(*inputs, None, 512, SCORING)
        kernels.build_backward(q, kv, indices, 512, SCORING, with_mass)
        early = set(variants)
        kernels.backward(out, lse, *inputs, out, lse, SCORING, with_mass)
    assert set(variants) == early


@pytest.mark.release
@pytest.mark.compiles
@pytest.mark.tilelang
@pytest.mark.usefixtures("compiler_log")
def test_compiling_prints_one_line_and_the_cache_none(tmp_path):
    program = (
        "from mla_topk_kernels._shared.gathering import compiling as t, plan, sweep;"
        "plan.build_plan(t.Gpu(90, True, 1)); sweep.build_sort(t.Gpu(90, True, 1));"
        "t._THREADS.shutdown()"
    )
    env = subprocess_env(TILELANG_CACHE_DIR=str(tmp_path), TILELANG_VERBOSE="0")
    run = partial(subprocess.check_output, stderr=subprocess.STDOUT, env=env, text=True)
    (line,) = run([sys.executable, "-c", program]).splitlines()
    assert "is compiling GPU kernels" in line
    assert str(tmp_path) in line
    assert not run([sys.executable, "-c", program])


def launch_per_head(schedule, tokens, heads, kv_heads, dim, dim_v):
    sizes = {"kv_heads": kv_heads, "dtype": torch.bfloat16}
    q, k, v, indices, out, lse = per_head_testing.make_inputs(tokens, heads, 8, dim, dim_v, **sizes)
    chosen = indices, torch.zeros(tokens, 2, dtype=torch.int32)
    own = per_head.masked if schedule == "masked" else per_head.schedule(indices, 33, dim)
    with patch.object(per_head.config, "group_size", lambda programs, most: most):
        own.forward(q, k, v, *chosen, None, SCORING)
        own.backward(out, lse, q, k, v, *chosen, out, lse, SCORING)
    own.target(q, k, *chosen, lse, SCORING, True)
    positions = None if SCORING.is_plain else F.pad(indices, (0, 1))
    per_head.decode(q, k[None], v[None], indices, None, SCORING, tokens, positions)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("kv_heads", "dim", "dim_v"), [(2, 192, 128), (1, 256, 256), (2, 128, 128), (1, 64, 64)]
)
def test_the_per_head_kernels_compile_and_fit(arch, kv_heads, dim, dim_v):
    with compiling.compile_only(arch) as compiled:
        for schedule, mode in itertools.product(SCHEDULES, (nullcontext, deterministic)):
            with mode():
                launch_per_head(schedule, 64, 2, kv_heads, dim, dim_v)
    assert len({kernel.name for kernel in compiled}) == 18 + (dim_v == 128)
    for kernel in compiled:
        assert kernel.shared_bytes <= SHARED_MEMORY_LIMIT[arch], kernel.name
        if arch == 90 and kernel.name.startswith(("topk", "union")) and SCORING.is_plain:
            assert kernel.registers_and_stack()[1] <= 128, f"{kernel.name} spills more than scalars"


@pytest.mark.compiles
@pytest.mark.parametrize("dim", [128, 64, 192, 256])
def test_the_unions_target_fits_for_any_ratio_of_heads(arch, dim):
    with compiling.compile_only(arch) as compiled:
        for heads in (1, 16):  # between them, a tile's result only shrinks
            q, k, _, indices, _, lse = per_head_testing.make_inputs(
                8, heads, 8, dim, kv_heads=1, dtype=torch.bfloat16
            )
            per_head.union.target(q, k, indices, indices[:, :2], lse, SCORING, True)
    assert max(kernel.shared_bytes for kernel in compiled) <= SHARED_MEMORY_LIMIT[arch]


@pytest.mark.compiles
def test_new_lengths_and_head_counts_compile_no_per_head_kernel():
    with compiling.compile_only(90) as compiled:
        for schedule in SCHEDULES:
            launch_per_head(schedule, 64, 2, 2, 192, 128)
        first = {kernel.key for kernel in compiled}
        for schedule, (tokens, heads) in itertools.product(
            SCHEDULES, ((1, 1), (77, 3), (1024, 16))
        ):
            launch_per_head(schedule, tokens, heads, heads, 192, 128)
    assert {kernel.key for kernel in compiled} == first


def test_only_long_rows_are_gathered():
    indices = torch.empty(1, 2048)
    assert (
        per_head.schedule(indices, 8192, 128)
        is per_head.schedule(None, 2**20, 128)
        is per_head.masked
    )
    assert per_head.schedule(indices, 8193, 128).target is per_head.union.target


def launch_decode(tokens, heads, topk, splits, fp8=True, with_gaps=False):
    q, cache, slots, indices, _ = decode_testing.make_inputs(
        tokens, heads, topk, fp8=fp8, dtype=torch.bfloat16
    )
    cache = torch.stack([cache, cache], 1)[:, 0] if with_gaps else cache
    decode.write(cache, q[:, 0], slots[:, 0])
    positions = None if SCORING.is_plain else F.pad(indices.int(), (0, 1))
    decode.decode(q, cache, slots, None, 512, SCORING, splits, positions)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("arch", "fp8"),
    [
        pytest.param(90, True, marks=pytest.mark.tilelang),
        *[(x, x != 100) for x in SHARED_MEMORY_LIMIT if x != 90],
        (86, False),
    ],
)
def test_the_decoding_kernels_compile_and_fit(compiler_log, arch, fp8):
    with tilelang_tools.compile_only(arch) as sizes, compiling.compile_only(arch) as compiled:
        launch_decode(2, 64, 128, 2, fp8)
    assert len(sizes) + len(compiled) == 3
    assert max(*sizes.values(), *(c.shared_bytes for c in compiled)) <= SHARED_MEMORY_LIMIT[arch]
    reports = [text for text in compiler_log if "ptxas info" in text]
    if SCORING.is_plain:  # a fork's maths may need more registers
        assert all(" 0 bytes stack frame" in text and "serialized" not in text for text in reports)


@pytest.mark.release
@pytest.mark.compiles
@pytest.mark.tilelang
@pytest.mark.parametrize("fp8", [False, True])
def test_decoding_compiles_for_pages_with_gaps(compiler_log, fp8):
    with tilelang_tools.compile_only(90), compiling.compile_only(90):
        launch_decode(2, 64, 128, 2, fp8, with_gaps=True)
    assert not (SCORING.is_plain and any("serialized" in text for text in compiler_log))


@pytest.mark.parametrize("arch", [80, 90])
def test_new_batches_compile_no_decoding_kernel(arch):
    with (
        tilelang_tools.compile_only(arch, False) as sizes,
        compiling.compile_only(arch) as compiled,
    ):
        for batch in ((1, 1, 65, 2), (16, 16, 2048, 32), (7, 128, 333, 5)):
            launch_decode(*batch)
    assert len(sizes) + len({kernel.key for kernel in compiled}) == 3


def test_in_the_interpreter(interpret):
    assert " passed" in interpret()


@pytest.mark.compiles
@pytest.mark.tilelang
@pytest.mark.usefixtures("compiler_log")
def test_the_sort_compiles():
    with tilelang_tools.compile_only(90) as shared_bytes:
        sweep.sort_rows(*torch.zeros(2, 4, 2, dtype=torch.int32), True)
    assert 0 < max(shared_bytes.values()) < 20 * 1024


@pytest.mark.gpu
def test_sorting_ragged_rows():
    indices = torch.rand(3, 400, device="cuda").argsort().int()[:, :300] - 50
    ranges = torch.tensor([[0, 110], [20, 120], [7, 0]], dtype=torch.int32, device="cuda")
    result, slots = sweep.sort_rows(indices, ranges, True)
    given, found = (x.masked_fill((x < 0) | (x >= ranges.diff()), 1000) for x in (indices, result))
    assert torch.equal(found, given.sort().values)
    assert torch.equal(result, indices.gather(1, slots))
    assert torch.equal(slots.sort().values, torch.arange(300).to(slots).expand(3, -1))


def test_the_cpu_path_needs_no_tilelang_or_triton():
    program = (
        "import sys; sys.modules.update(tilelang=None, triton=None);"
        "import torch, mla_topk_kernels as m;"
        "x, i = torch.ones(1, 1, 8), torch.tensor([[0]]);"
        "print(m.sparse_mla(x, x[0], i, dim_v=8)[0].sum().item())"
    )
    assert (
        float(subprocess.check_output([sys.executable, "-c", program], env=subprocess_env())) == 8
    )


def test_without_nvcc_the_first_call_names_the_command(tmp_path):
    program = (
        "from mla_topk_kernels._shared.gathering import compiling as t;"
        "from mla_topk_kernels._shared.gathering.plan import plan_kernel;"
        "t.build(plan_kernel, t.Gpu(90, True, 1))()"
    )
    env = subprocess_env(CUDA_HOME=str(tmp_path), TILELANG_CACHE_DIR=str(tmp_path))
    child = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "need a working nvcc" in child.stderr
    assert 'pip install "cuda-toolkit[cccl,nvcc]>=13"' in child.stderr


@pytest.mark.interpreted
@pytest.mark.skipif(not interpreting(), reason="runs in the interpreter")
@pytest.mark.parametrize(("in_order", "dim_v"), [(False, 512), (True, 520)])
def test_the_portable_backward(in_order, dim_v, monkeypatch):
    q, kv, indices, grad_out, grad_lse = make_inputs(
        9, 20, 40, 520, dim_v, keys=50, dtype=torch.float16
    )
    ranges = torch.tensor([[3, 48]] * 8 + [[0, 0]], dtype=torch.int32)
    inputs = grad_out, grad_lse, q, kv, indices, ranges
    scoring = Scoring.of(maths, 0.05, 20)
    out, lse, *_ = reference.forward(*inputs[2:], None, dim_v, scoring)
    arguments = *inputs, out, lse, scoring, not in_order
    plan = torch.tensor([[3, 45, 0, 1]] * 8 + [[0, 0, 0, 0]], dtype=torch.int32)
    monkeypatch.setattr(sys.modules[kernels.backward.__module__], "make_plan", lambda *_: plan)
    monkeypatch.setattr("mla_topk_kernels._shared.gathering.shares.SCRATCH_BYTES", 1)
    with tilelang_tools.compile_only(86), deterministic() if in_order else nullcontext():
        results = kernels.backward(*arguments)
    rows, sink = key_rows(indices, ranges, 50), torch.full((20,), -torch.inf)

    def definition(q, kv):
        return reference.masked_attention(q, kv, rows, sink, dim_v, 0.05, ranges[:, 1])

    exact, baseline = (
        results_of(definition, Inputs(q.to(x), kv.to(x), indices, grad_out, grad_lse))[2:]
        for x in (torch.float64, torch.float16)
    )
    for result, ref, low in zip(results, exact, baseline, strict=False):
        assert_accurate(result, ref, low)
    torch.testing.assert_close(results[3], reference.backward(*arguments)[3])
