"""The pytest set-up of every package. Each `conftest.py` imports all of this module."""

import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest
import torch
from hypothesis import HealthCheck, is_hypothesis_test, settings

from ..runtime.card import SHARED_MEMORY_LIMIT
from ..runtime.dispatch import interpreting
from ..scoring import Scoring
from .testing import subprocess_env

__all__ = [
    "arch",
    "device",
    "dtype",
    "interpret",
    "kernel_device",
    "pytest_collection_modifyitems",
    "pytest_configure",
    "pytest_make_collect_report",
    "pytest_runtest_makereport",
    "pytest_runtest_setup",
    "release_memory",
    "run_pytest",
    "sanitize",
]

_MARKERS = (
    "gpu: needs a CUDA GPU",
    "interpreted: is also run through the Triton kernels, under TRITON_INTERPRET=1",
    "compiles: compiles kernels for GPUs that need not be there",
    "tilelang: what it compiles is TileLang's, so it is not repeated for each Triton",
    "original_maths: holds the op to the method as published, so a fork of maths.py skips it",
    "release: is slow, so `nox` leaves it to `nox -s release` unless it is a GPU test",
)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=8 if interpreting() else 25,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # for children, whose threads would spin


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Leave the full matrices to `nox -s release`.

    On every run, a compile test takes its first case for Hopper and for one card with the least
    shared memory. The interpreter takes each test's last case, and no Hypothesis search.
    """
    cases: dict[tuple[Path, str, int], list[pytest.Item]] = {}
    for item in items:
        arch = item.callspec.params.get("arch", 90) if hasattr(item, "callspec") else 90
        if not item.get_closest_marker("gpu"):
            cases.setdefault((item.path, item.name.split("[")[0], arch), []).append(item)
    for (_, _, arch), group in cases.items():
        if arch not in (86, 90):
            left = group
        elif interpreting():
            left = group if is_hypothesis_test(getattr(group[0], "obj", None)) else group[:-1]
        else:
            left = group[1:] if group[0].get_closest_marker("compiles") else []
        for item in left:
            item.add_marker("release")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and (interpreting() or not torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("original_maths"):
        maths = import_module("...maths", __package__)
        if not Scoring.of(maths, 1.0, 1).is_plain:
            pytest.skip("maths.py is edited")
    if isinstance(item, pytest.Function) and "fullgraph" in inspect.getsource(item.function):
        torch.compiler.reset()  # Dynamo goes on skipping a function that raised in an earlier test
    torch.manual_seed(0)


def _refusing_a_skip(report: Any, compiles: bool) -> Any:
    if report.skipped and compiles and os.environ.get("ATTN_KERNELS_MUST_COMPILE") == "1":
        report.outcome, report.longrepr = "failed", f"a compile test was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    markers = {marker.name for marker in item.iter_markers()}
    return _refusing_a_skip((yield), "compiles" in markers and "original_maths" not in markers)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """A module that is skipped while it is imported has no tests yet to ask for their markers."""
    source = collector.path.read_text("utf-8") if isinstance(collector, pytest.Module) else ""
    return _refusing_a_skip((yield), "mark.compiles" in source)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    """Each device in turn."""
    return str(request.param)


@pytest.fixture(params=list(SHARED_MEMORY_LIMIT))
def arch(request: pytest.FixtureRequest) -> int:
    """Each architecture that the kernels are compiled for."""
    return int(request.param)


@pytest.fixture
def kernel_device(device: str) -> str:
    """Each device that runs Triton kernels: the CPU does only in the interpreter."""
    if device == "cpu" and not interpreting():
        pytest.skip("runs in the interpreter")
    return device


@pytest.fixture
def dtype(device: str) -> torch.dtype:
    """The half precision that the device is usually run in. The interpreter has no bf16."""
    return torch.float16 if interpreting() else torch.bfloat16


@pytest.fixture
def run_pytest(request: pytest.FixtureRequest) -> Callable[..., str]:
    """Run tests of the calling test's folder in a child process, and require them to pass."""

    def run(*args: str, launcher: tuple[str, ...] = (), **env: str) -> str:
        folder = str(Path(request.path).parent)
        command = [*launcher, sys.executable, "-m", "pytest", "-q", "-o", "pythonpath=", folder]
        # Alone, a long child would leave the other workers' cores idle at the end of a run.
        if (workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT")) and not launcher:
            command += [f"--numprocesses={min(int(workers), 2)}", "--dist=worksteal"]
        child = subprocess.run(
            [*command, *args], env=subprocess_env(**env), capture_output=True, text=True
        )
        assert child.returncode == 0, child.stdout[-6000:] + child.stderr[-2000:]
        return child.stdout

    return run


@pytest.fixture(params=["not release", pytest.param("release", marks=pytest.mark.release)])
def interpret(request: pytest.FixtureRequest, run_pytest: Callable[..., str]) -> Callable[[], str]:
    """Run the folder's `interpreted` tests in Triton's interpreter: a sample, and then the rest."""
    selection = f"interpreted and not gpu and {request.param}"
    return lambda: run_pytest("-m", selection, TRITON_INTERPRET="1")


@pytest.fixture
def sanitize(run_pytest: Callable[..., str]) -> Callable[[str], str]:
    """Run the GPU tests named "ragged" under compute-sanitizer, on the kernels matching a regex."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")

    def run(kernels: str) -> str:
        launcher = (
            "compute-sanitizer",
            "--error-exitcode=1",
            # Triton 3.9 tries an attribute that older drivers refuse. A call that matters raises.
            "--report-api-errors=no",
            "--kernel-name",
            f"regex={kernels}",
        )
        # Without the caching allocator, each tensor has bounds of its own.
        env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return run_pytest("-m", "gpu", "-k", "ragged", launcher=launcher, **env)

    return run


@pytest.fixture
def release_memory() -> Iterator[None]:
    """Hand a large test's GPU memory back, for the tests in other processes."""
    yield
    torch.cuda.empty_cache()
