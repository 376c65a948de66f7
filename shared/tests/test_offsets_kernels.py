"""The kernels for offsets against their definitions, which CPU tensors get."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from attn_kernels_shared.dev.testing import subprocess_env
from attn_kernels_shared.offsets import offsets_from_lengths, prepare_key_ranges
from attn_kernels_shared.runtime.dispatch import interpreting, is_plain_eager

kernels = pytest.importorskip("attn_kernels_shared.offsets.kernels")
compiling = pytest.importorskip("attn_kernels_shared.dev.compiling")

CPU = torch.device("cpu")
BAD = [[1, 4], [-1, 4], [0, 3, 2], [0, 7], [0, 2**32 + 1], [0, -1], [0] * 255 + [3, 2]]


@pytest.mark.interpreted
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@given(lengths=st.lists(st.integers(0, 200), max_size=9), tail=st.integers(0, 3))
@example(lengths=[], tail=0)
@example(lengths=[0] * 600 + [2], tail=1)
@example(lengths=[1, 0, 2] * 341, tail=0)
def test_any_offsets(kernel_device, index_dtype, lengths, tail):
    offsets = offsets_from_lengths(torch.tensor(lengths, dtype=torch.int64))
    tokens = sum(lengths) + tail
    strided = offsets.to(kernel_device, index_dtype).repeat_interleave(2)[1::2]
    assert_close(kernels.checked_offsets(strided, tokens, "").cpu(), offsets)
    for ours, theirs in ((strided, offsets), (None, None)):
        ranges = kernels.causal_ranges(ours, tokens, strided.device, "")
        assert_close(ranges.cpu(), prepare_key_ranges(tokens, tokens, CPU, theirs, None))


@pytest.mark.interpreted
@pytest.mark.skipif(not interpreting(), reason="runs in the interpreter")
@pytest.mark.parametrize("values", BAD)
def test_bad_offsets_fail_the_assertion(monkeypatch, values):
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", replace(builder.options, debug=True))
    kernels.checked_offsets(torch.tensor([0, 0, 6]), 6, "out of order")
    with pytest.raises(Exception, match="out of order"):
        kernels.checked_offsets(torch.tensor(values), 6, "out of order")
    with pytest.raises(Exception, match="out of order"):
        kernels.causal_ranges(torch.tensor(values), 6, CPU, "out of order")


@pytest.mark.compiles
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_each_compiles_once_with_its_assertion(arch):
    with compiling.compile_only(arch) as compiled:
        for tokens, first in ((1, 0), (16, 1), (1000, 2)):
            offsets = torch.zeros(tokens + first, dtype=torch.int32)[first:]
            kernels.checked_offsets(offsets, tokens, "")
            kernels.causal_ranges(offsets, tokens, CPU, "")
    assert len({kernel.key for kernel in compiled}) == 2
    assert all("__assertfail" in kernel.asm["ptx"] for kernel in compiled)


@pytest.mark.gpu
def test_bad_offsets_trip_a_device_assertion():
    def stderr_of(call):
        program = (
            "import torch; from attn_kernels_shared.offsets import *;"
            f"x = torch.tensor([0, 3, 2]).cuda(); {call}; torch.cuda.synchronize()"
        )
        command = [sys.executable, "-c", program]
        child = subprocess.run(command, env=subprocess_env(), capture_output=True, text=True)
        assert child.returncode != 0
        return child.stderr

    calls = "prepare_offsets(x, 6, x.device)", "prepare_key_ranges(6, 6, x.device, x, None)"
    with ThreadPoolExecutor() as pool:
        assert all("offsets must start at 0" in text for text in pool.map(stderr_of, calls))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["real", "fake"])
@pytest.mark.parametrize("with_offsets", [False, True])
def test_a_tracer_gets_pytorchs_calls(mode, with_offsets):
    def ranges(x):
        assert not is_plain_eager(x if with_offsets else None)
        return prepare_key_ranges(3, 3, x.device, x if with_offsets else None, None)

    x = torch.tensor([0, 1, 3], device="cuda")
    assert is_plain_eager(x)
    traced = make_fx(ranges, tracing_mode=mode)(x)
    assert traced(x).tolist() == [[0, 1], [with_offsets, 2], [with_offsets, 3]]


def test_in_the_interpreter(interpret):
    assert " passed" in interpret()


def test_tracing_is_noticed():
    seen = []
    make_fx(lambda x: seen.append(is_plain_eager(x)))(torch.zeros(1))
    assert [is_plain_eager(torch.zeros(1)), is_plain_eager(None), *seen] == [True, True, False]
