"""The benchmark harness: check a call, time it, and keep the figures as JSON."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..accuracy import get_err_ratio
from ..figures import Row
from ..runtime.card import peak_mib
from .report import write_report
from .testing import capture, deterministic, output_and_gradients

_CACHE_BYTES = 256 * 2**20  # several times any GPU's L2


def medians_ms(
    *calls: Callable[[], object], budget_ms: float = 150, compiled: bool = False
) -> list[float]:
    """Time each call on the GPU with events, from a cold L2, and return the medians.

    They take turns, so that all meet the card equally warm. `budget_ms` is for each. Calls that
    exceed it are timed three times, or once if they take seconds. A first round that compiles them
    is not timed, unless they are `compiled`.
    """
    flush = torch.empty(_CACHE_BYTES, dtype=torch.int8, device="cuda")

    def run(call: Callable[[], object]) -> list[torch.cuda.Event]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        flush.zero_()
        events[0].record()
        call()
        events[1].record()
        return events

    def timed(rounds: int) -> list[float]:
        events = [[run(call) for call in calls] for _ in range(rounds)]
        torch.cuda.synchronize()
        times = [[start.elapsed_time(end) for start, end in each] for each in events]
        return [float(statistics.median(column)) for column in zip(*times, strict=True)]

    if not compiled:
        timed(1)
    estimate = statistics.mean(first := timed(1))
    return first if estimate > 500 else timed(max(3, min(200, round(budget_ms / estimate))))


def median_ms(call: Callable[[], object], budget_ms: float = 150) -> float:
    """`medians_ms` for one call."""
    return medians_ms(call, budget_ms=budget_ms)[0]


def replayed_us(*layers: Callable[[int], object], count: int = 8) -> list[float]:
    """The median µs that each takes for a layer, when a CUDA graph calls it for `count` layers."""

    def graph(layer: Callable[[int], object]) -> Callable[[], None]:
        layer(0)
        return capture(lambda: [layer(index) for index in range(count)]).replay

    return [1e3 * ms / count for ms in medians_ms(*map(graph, layers), budget_ms=20)]


@contextmanager
def repeating() -> Iterator[None]:
    """Deterministic mode, without PyTorch's filling of every new tensor."""
    settings: Any = torch.utils.deterministic
    settings.fill_uninitialized_memory = False
    with deterministic():
        yield


def check(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Refuse to time a call that computes something else. The tests judge accuracy proper."""
    for index, (x, ref) in enumerate(zip(results, expected, strict=True)):
        error = get_err_ratio(x, ref)
        if not error < 0.03:
            raise AssertionError(f"{name}: result {index} is {error:.1%} off the reference")


def measure_training(
    op: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_out: Tensor,
    flops: float,
    replayed: bool = False,
) -> dict[str, float]:
    """Time `op` forward, then forward and backward, which together do `flops` of useful work.

    `replayed` adds their time from a CUDA graph, which leaves out the host.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]

    def step() -> None:
        torch.autograd.grad(op(*leaves), leaves, grad_out)

    forward, handed_over = median_ms(lambda: op(*leaves)), median_ms(step)
    # Waking autograd's own thread for a single op can take longer than the kernels run.
    with torch.autograd.set_multithreading_enabled(False):
        both = median_ms(step)
    figures = {
        "forward ms": forward,
        "forward + backward ms": both,
        "same, with autograd's thread": handed_over,
        "TFLOP/s": flops / both / 1e9,
        "peak MiB": peak_mib(step),
    }
    if replayed:
        graph = capture(lambda: output_and_gradients(op, inputs, grad_out))
        figures["forward + backward from a CUDA graph"] = median_ms(graph.replay)
    return figures


def _environment(distributions: Sequence[str]) -> dict[str, str]:
    found = {"gpu": torch.cuda.get_device_name()}
    for name in ("torch", *distributions, "flash-attn-4"):
        for distribution in metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def main(
    script: str,
    suites: Mapping[str, Callable[[], Iterable[Row]]],
    plotted: tuple[str, str],
    distributions: Sequence[str],
    sweeps: Sequence[str] = (),
    page: str = "README.md",
) -> None:
    """Run a package's benchmark from the command line.

    Args:
        script: The benchmark's `__file__`. Its results lie beside it.
        suites: For each table, a generator of its rows.
        plotted: The suite and the column that the plot shows.
        distributions: Installed packages whose versions are recorded.
        sweeps: The suites whose plotted column is also drawn as curves.
        page: Where the tables stand, from the folder above the script's.
    """
    stored = Path(script).with_name("results.json")
    parser = argparse.ArgumentParser(description="Time the kernels and their installed peers.")
    parser.add_argument("--suite", action="append", choices=list(suites), help="default: all")
    parser.add_argument("--json", type=Path, help="default: build/<package>-results.json")
    parser.add_argument(
        "--publish",
        type=Path,
        metavar="JSON",
        help="time nothing; make these results the stored ones, with the README's tables and plot",
    )
    args = parser.parse_args()
    if args.publish:
        write_report(json.loads(args.publish.read_text()), stored, *plotted, sweeps, page)
        return
    if not torch.cuda.is_available():
        parser.exit(1, "error: the benchmark needs a CUDA GPU, and PyTorch finds none\n")

    path = args.json or Path("build", f"{stored.resolve().parents[1].name}-results.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"environment": _environment(distributions), "suites": {}}
    for name in args.suite or suites:
        for row in suites[name]():
            cells = (f"{k} {v:.4g}" if isinstance(v, float) else v for k, v in row.items())
            print(*cells, sep=" | ", flush=True)
            results["suites"].setdefault(name, []).append(row)
            path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"wrote {path}")
