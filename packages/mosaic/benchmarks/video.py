"""Wan's shapes, with an eighth of the blocks and their selection, beside the peers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from mosaic_kernels import (
    attn_topk,
    block_means,
    compat,
    grid_order,
    maths,
    mosaic_sparse_attn,
    reference,
)
from mosaic_kernels._shared.accuracy import get_err_ratio
from mosaic_kernels._shared.dev import bench
from mosaic_kernels._shared.dev.dense import dense_attention
from mosaic_kernels._shared.dev.testing import output_and_gradients, sharpen
from mosaic_kernels._shared.figures import Row
from mosaic_kernels._shared.scoring import Scoring
from mosaic_kernels.testing import make_inputs

HEADS, DIM, DEVICE = 12, 128, "cuda"
GRIDS = {"480p": (21, 30, 52), "720p": (21, 45, 80)}

# The forward, the forward and backward, and the FP8 forward if there is one.
Calls = list[Callable[[], Sequence[Tensor]]]


def make(tokens: int, heads: int = HEADS) -> list[Tensor]:
    """q, k, v and the upstream gradient."""
    (*inputs, _), grad_out = make_inputs(1, tokens, heads, DIM, dtype=torch.bfloat16, device=DEVICE)
    return [*inputs, grad_out]


def choose(q: Tensor, k: Tensor, size: int, order: Tensor | None = None) -> Tensor:
    mean_q, mean_k = (block_means(x.detach(), size, order=order) for x in (q, k))
    return attn_topk(mean_q, mean_k, round(mean_k.shape[1] / 8))


def by_autograd(op: Callable[..., Tensor], *x: Tensor) -> Calls:
    return [lambda: [op(*x[:-1])], partial(output_and_gradients, op, x[:-1], x[-1])]


def ours(x: list[Tensor], size: int, order: Tensor | None = None) -> Calls:
    def op(q: Tensor, k: Tensor, v: Tensor, fp8: bool = False) -> Tensor:
        return mosaic_sparse_attn(q, k, v, choose(q, k, size, order), size, order=order, fp8=fp8)

    return [*by_autograd(op, *x), lambda: [op(*x[:3], fp8=True)]]


def cudnn(x: list[Tensor], size: int) -> Calls:
    """It gets our selection, and skips autograd. Its layout and padding are made off the clock."""
    from cudnn.block_sparse_attention import api

    padded = (F.pad(y, (0, 0, 0, 0, 0, -y.shape[1] % size)) for y in x)
    q, k, v, grad_out = (y.transpose(1, 2).contiguous() for y in padded)

    def run(kind: str) -> list[Tensor]:
        blocks = choose(q.transpose(1, 2), k.transpose(1, 2), size).transpose(1, 2).contiguous()
        op = getattr(api, f"block_sparse_attention_{'fp8_' * (kind == 'fp8')}forward")
        out, *lse = op(q, k, v, blocks, sparse_block_size=size).values()
        results = [out]
        if kind == "step":
            arguments = grad_out, q, k, v, out, *lse, blocks
            results += api.block_sparse_attention_backward(
                *arguments, sparse_block_size=size
            ).values()
        return [y.transpose(1, 2) for y in results]

    expected = ours([y.transpose(1, 2) for y in (q, k, v, grad_out)], size)[1]()
    bench.check("cuDNN", run("step"), expected)
    return [partial(run, kind) for kind in ("forward", "step", "fp8")]


def timed(case: str, calls: dict[str, Calls], backward_flops: float) -> Iterator[Row]:
    """All the calls of a case take turns."""
    times = iter(bench.medians_ms(*(call for own in calls.values() for call in own), budget_ms=60))
    for name, own in calls.items():
        forward, both, *fp8 = (next(times) for _ in own)
        row: Row = {"case": case, "implementation": name, "forward ms": forward}
        row |= {"forward + backward ms": both}
        row |= {"backward TFLOP/s": backward_flops / (both - forward) / 1e9}
        yield (row | {"FP8 forward ms": fp8[0]}) if fp8 else row


def as_fastvideo(tokens: int) -> Iterator[Row]:
    ops = {"ours": compat.video_sparse_attn}
    if find_spec("fastvideo_kernel"):
        import_module("fastvideo_kernel._C.fastvideo_kernel_ops")  # or it quietly runs on Triton
        ops["FastVideo"] = import_module("fastvideo_kernel").video_sparse_attn
    tiles = -(-tokens // 64)
    lengths = torch.full((tiles,), 64, dtype=torch.int32, device=DEVICE)
    x = torch.randn(5, 1, HEADS, 64 * tiles, DIM, dtype=torch.bfloat16, device=DEVICE)

    def calls(op: Callable[..., Tensor], count: int) -> Calls:
        return by_autograd(lambda *y: op(*y[:3], lengths, lengths, count, (4, 4, 4), y[3]), *x)

    # Rounded means choose other tiles, so the check takes them all.
    expected, *others = (calls(op, tiles)[1]() for op in ops.values())
    for results in others:
        bench.check("FastVideo", results, expected)
    some = {name: calls(op, tiles // 8) for name, op in ops.items()}
    yield from timed("480p, video_sparse_attn", some, 10 * HEADS * DIM * (64 * tiles) ** 2 / 8)


def video() -> Iterator[Row]:
    for name, grid in GRIDS.items():
        tokens = math.prod(grid)
        x, flops = make(tokens), 10 * HEADS * DIM * tokens**2
        yield from timed(
            name, {"dense": by_autograd(partial(dense_attention, causal=False), *x)}, flops
        )
        for size in (64, 128):
            order, blocks = grid_order(grid, size, device=DEVICE), -(-tokens // size)
            calls = {"ours": ours(x, size), "ours, with an order": ours(x, size, order)}
            in_place = [y[:, order] for y in calls["ours, with an order"][1]()]
            bench.check("order", in_place, ours([y[:, order] for y in x], size)[1]())
            if find_spec("cudnn"):
                calls["cuDNN"] = cudnn(x, size)
            yield from timed(f"{name}, blocks of {size}", calls, flops * round(blocks / 8) / blocks)
    yield from as_fastvideo(math.prod(GRIDS["480p"]))


def fp8_errors() -> Iterator[Row]:
    """The output's RMS error against fp32, in percent, when each query sees 4096 keys."""
    every, scoring = (
        torch.arange(64, device=DEVICE).expand(1, 64, 2, 64),
        Scoring.of(maths, DIM**-0.5, 2),
    )
    for pattern in ("Gaussian", "sink", "previous token", "late key 10", "late key 30"):
        q, k, v, _ = make(4096, 2)
        if pattern != "Gaussian":
            sharpen(q, k, pattern)
        exact = reference.forward(q.float(), k.float(), v.float(), every, 64, scoring)[0]
        results = {
            "bf16": mosaic_sparse_attn(q, k, v, every, 64),
            "FP8": mosaic_sparse_attn(q, k, v, every, 64, fp8=True),
            "the same rounding in PyTorch": reference.forward(
                q, k, v, every, 64, scoring, fp8=True
            )[0],
        }
        yield {"case": pattern} | {k: 100 * get_err_ratio(x, exact) for k, x in results.items()}
