"""Helpers for tests and benchmarks. Nothing here needs pytest."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accuracy import assert_accurate, get_err_ratio
from ..runtime import card

SHARED_MEMORY_LIMIT = card.SHARED_MEMORY_LIMIT


@contextmanager
def acting_as(arch: int) -> Iterator[None]:
    """Make the launchers choose what they would for `sm_<arch>`, and run it on the GPU at hand."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(card, "_architecture_of", return_value=arch))
        if find_spec("..gathering", __package__):
            tools = import_module("..gathering.compiling", __package__)
            real = tools.gpu_of(torch.empty(0, device="cuda"))
            gpu = real._replace(wgmma=arch == 90, shared_bytes=SHARED_MEMORY_LIMIT[arch])
            patches.enter_context(mock.patch.object(tools, "gpu_of", return_value=gpu))
        yield


def assert_repeats(step: Callable[[], Sequence[Tensor]], times: int = 3) -> None:
    """Require that `step` gives the same bits each time, under deterministic algorithms."""
    with deterministic():
        first = step()
        for _ in range(times):
            torch.testing.assert_close(step(), first, rtol=0, atol=0)


@contextmanager
def deterministic(warn_only: bool = False) -> Iterator[None]:
    """Require deterministic algorithms for a while."""
    enabled = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=only_warned)


def _poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def poisoned(*args: Any, **kwargs: Any) -> Tensor:
        x = allocate(*args, **kwargs)
        if x.dtype != torch.bool:
            x.detach().fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)
        return x

    return poisoned


@contextmanager
def nan_filled_buffers() -> Iterator[None]:
    """Make `torch.empty` and its kin give NaN, or the largest integer, to show what is not written.

    Deterministic mode would fill them too, but an op may take another path in it.
    """
    torch.compiler.disable(lambda: None)  # Dynamo lists torch's functions once: not the patches
    owners = {"empty": torch, "empty_like": torch, "new_empty": Tensor, "new_empty_strided": Tensor}
    with ExitStack() as patches:
        for name, owner in owners.items():
            patches.enter_context(mock.patch.object(owner, name, _poisoning(getattr(owner, name))))
        yield


@contextmanager
def no_host_sync() -> Iterator[None]:
    """Make any PyTorch call that waits for the GPU raise."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def output_and_gradients(
    op: Callable[..., Tensor], inputs: Sequence[Tensor], grad_out: Tensor
) -> list[Tensor]:
    """Return `op(*inputs)`, then its gradient for each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves)
    gradients = torch.autograd.grad(out, leaves, grad_out.to(out.dtype), materialize_grads=True)
    return [out.detach(), *gradients]


def assert_op_accurate(
    op: Callable[..., Tensor],
    definition: Callable[..., Tensor],
    inputs: Mapping[str, Tensor],
    grad_out: Tensor,
    atol: float = 0.0,
) -> list[Tensor]:
    """Hold an op's output and gradients to the accuracy rule, and return them."""
    tensors = list(inputs.values())
    with nan_filled_buffers():
        results = output_and_gradients(op, tensors, grad_out)
    exact = output_and_gradients(definition, [x.double() for x in tensors], grad_out)
    baseline = output_and_gradients(definition, tensors, grad_out)
    names = ["out", *(f"grad_{name}" for name in inputs)]
    for name, x, ref, low in zip(names, results, exact, baseline, strict=True):
        assert_accurate(x, ref, low, name, atol)
    return results


def assert_same_but_for_rounding(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Require agreement to a unit in the last place, for sums that are taken in another order."""
    for index, (x, ref) in enumerate(zip(results, expected, strict=True)):
        assert x.dtype == ref.dtype, f"result {index} is {x.dtype}, not {ref.dtype}"
        error = get_err_ratio(x, ref)
        assert error <= torch.finfo(x.dtype).eps, f"result {index} is off by {error:.3g}"


HUGE = [256.0, -256.0, 9984.0, 99840.0]
"""Values for every channel of q and k, the last two being 1e4 and 1e5 in bf16.

From 1e4 on, fp32 cannot hold the scaled score's last units. With 8 bits each, the products still
sum exactly in any order: a CPU's BLAS may sum each key's in another, and round equal scores apart.
"""


def huge_like(x: Tensor, size: float) -> Tensor:
    """One of `HUGE` in every place or, past fp16's range, its largest value of 8 bits."""
    return torch.full_like(x, min(size, 65280.0) if x.dtype == torch.float16 else size)


def assert_is_mean(out: Tensor, values: Tensor, visible: Tensor) -> None:
    """Require `[T,D]` to be the mean of the `values` `[S,D]` that each row sees, to a rounding."""
    weights = visible.to(values.device).double()
    expected = weights / weights.sum(1, keepdim=True) @ values.double()
    error = get_err_ratio(out, expected)
    assert error <= torch.finfo(out.dtype).eps, f"it is {error:.3g} off the mean of the values"


SHARP = ["sink", "previous token", *(f"late key {lead}" for lead in (10, 15, 20, 30, 60))]
"""The patterns of `sharpen`. Trained heads have them, and Gaussian inputs do not."""


def sharpen(q: Tensor, k: Tensor, pattern: str) -> None:
    """Let one key dominate each query's row, in place, at the default scale.

    q is `[...,T,H,D]` and k is `[...,T,Hkv,D]`, with D at least 64. Sinks stand first and lead by
    10. Late keys start three fifths of the way along, and lead by the number in their name. Query t
    takes the (t % 32)-th of them: with one for all, a single number would decide grad_k's error.
    """
    (tokens, _, dim), ratio = q.shape[-3:], q.shape[-2] // k.shape[-2]
    if pattern == "previous token":
        q += 12 * dim**-0.5 * k.roll(1, -3).repeat_interleave(ratio, -2)
        return
    first, lead = (0, 10) if pattern == "sink" else (tokens * 3 // 5, int(pattern.split()[-1]))
    own = torch.eye(32, device=q.device)[:, None]
    q[..., :32], k[..., :32] = dim**0.5 * own[torch.arange(tokens) % 32], 0
    k[..., first : first + 32, :, :32] = lead * own


def sdpa_gradients(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, grad_out: Tensor, scale: float
) -> list[Tensor]:
    """The gradients from PyTorch's fused attention, for `[T,H,D]` and a bool `[T,S]`.

    They are the baseline for sharp heads. Like every FlashAttention backward, SDPA takes
    grad_out·out from the rounded output. Where one key dominates, that error is all that is left of
    the score's gradient, and unfused attention does not make it.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        wide = F.pad(v, (0, q.shape[2] - v.shape[2]))  # or the CPU would not fuse it
        heads = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, wide))
        query, key, value = (x.transpose(0, 1)[None] for x in heads)
        out = F.scaled_dot_product_attention(query, key, value, visible, scale=scale)
        return out[0, ..., : v.shape[2]].transpose(0, 1)

    return output_and_gradients(attend, (q, k, v), grad_out)[1:]


GARBAGE = ["nan", "inf", "largest", "random bits"]
"""What `fill_with_garbage` writes. Padding may hold any of it, as `torch.empty` does."""


def fill_with_garbage(x: Tensor, where: Any, kind: str) -> None:
    """Overwrite `x[where]`."""
    if kind == "random bits":
        bits = torch.randint(256, (x.numel() * x.itemsize,), dtype=torch.uint8, device=x.device)
        x[where] = bits.view(x.dtype).view(x.shape)[where]
    else:
        x[where] = torch.finfo(x.dtype).max / 2 if kind == "largest" else float(kind)


def capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Capture `step` in a CUDA graph. Its kernels must have run, and so compiled, before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def assert_replays(
    step: Callable[[], Sequence[Tensor]],
    changing: Tensor,
    compare: Callable[[Sequence[Tensor], Sequence[Tensor]], None] = assert_same_but_for_rounding,
) -> None:
    """Require that `step` never waits for the GPU, and that its graph follows a changing input."""
    results: list[Tensor] = []
    with no_host_sync():
        step()
    graph = capture(lambda: results.extend(step()))
    for _ in range(2):
        changing.normal_()
        graph.replay()
        compare(results, step())


def subprocess_env(**overrides: str) -> dict[str, str]:
    """The environment for a child Python that should import the same copy of this package."""
    root = os.path.abspath(__file__)  # not resolved: `_shared` is a symlink in a checkout
    for _ in __name__.split("."):
        root = os.path.dirname(root)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    return {**os.environ, "PYTHONPATH": path, **overrides}


def random_qkv(
    shape: tuple[int, int, int, int],
    kv_heads: int | None,
    dtype: torch.dtype,
    generator: torch.Generator,
) -> list[Tensor]:
    """Gaussian q of this shape, k, v and an upstream gradient, on the generator's device."""
    batch, tokens, heads, dim = shape
    return [
        torch.randn(
            batch, tokens, h, dim, generator=generator, device=generator.device, dtype=dtype
        )
        for h in (heads, kv_heads or heads, kv_heads or heads, heads)
    ]


def random_indices(visible: Tensor, topk: int, overlapping: bool = False) -> Tensor:
    """For each query, up to `topk` distinct indices below `visible`, in random order, then -1.

    `overlapping` makes neighbours choose alike, as a trained indexer's do. They then take the best
    of a + b/2 − log(distance)/2, where a is Gaussian for each key, and b for each pair.
    """
    slots = torch.arange(
        max(topk, int(visible.max()) if len(visible) else 0), device=visible.device
    )
    rows, appeal = [], torch.randn(len(slots), device=visible.device) if overlapping else 0
    for part in visible.split(2048):
        distance = part[:, None] - slots
        hidden, keys = distance <= 0, torch.rand(distance.shape, device=visible.device)
        if overlapping:
            scores = appeal + (torch.randn_like(keys) - distance.log()) / 2
            best = scores.masked_fill(hidden, -torch.inf).topk(topk).indices
            hidden |= torch.ones_like(hidden).scatter_(1, best, False)
        keys, chosen = keys.masked_fill(hidden, -1).topk(topk)
        rows.append(chosen.masked_fill(keys < 0, -1).int())
    return torch.cat(rows)
