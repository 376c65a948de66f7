"""Time `topk_attn` against dense attention, on ordinary and grouped heads."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla_topk_kernels import maths, topk_attn, topk_attn_target
from mla_topk_kernels._shared.dev import bench
from mla_topk_kernels._shared.dev.dense import dense_attention
from mla_topk_kernels._shared.dev.testing import random_indices
from mla_topk_kernels._shared.figures import Row
from mla_topk_kernels._shared.scoring import Scoring
from mla_topk_kernels.per_head import reference


class Case(NamedTuple):
    tokens: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dim_v: int = 128
    topk: int = 2048
    sequences: int = 1
    run: int = 1  # the neighbouring keys that a pooled indexer chooses together

    def __str__(self) -> str:
        length = f"{self.sequences} × " * (self.sequences > 1) + f"{self.tokens // 1024}k"
        size = f"{self.dim}" + f"/{self.dim_v}" * (self.dim != self.dim_v)
        others = f", K={self.topk}" * (self.topk != 2048) + f", runs of {self.run}" * (self.run > 1)
        return f"{length}, {self.heads} on {self.kv_heads} of {size}{others}"


CASES = [
    *(Case(tokens) for tokens in (2**13, 2**14, 2**15, 2**17)),
    Case(2**15, dim=64, dim_v=64),
    *(Case(tokens, 24, 2, 256, 256) for tokens in (2**15, 2**17)),
    Case(2**15, 16, 16, 192, 128),
    Case(2**15, 16, 8),
    Case(2**15, 28, 4),
    Case(2**15, 64, 4),
    Case(2**15, dim=96, dim_v=96),
    *(Case(2**15, topk=topk) for topk in (512, 4096)),
    Case(2**15, run=4),
    Case(2**12, sequences=8),
    Case(2**14, sequences=4),
]


def training_step(op: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    grad_out = torch.randn_like(op(*inputs))
    return lambda: torch.autograd.grad(op(*leaves), leaves, grad_out)


@cache
def choice(tokens: int, topk: int, run: int, overlapping: bool) -> Tensor:
    visible = torch.arange(tokens, device="cuda") // run + 1
    runs = random_indices(visible, topk // run, overlapping)
    return (runs[..., None] * run + torch.arange(run).to(runs)).flatten(1)


def measure(case: Case) -> Row:
    new = partial(torch.randn, case.sequences * case.tokens, dtype=torch.bfloat16, device="cuda")
    q, k, v = (
        new(case.heads, case.dim),
        new(case.kv_heads, case.dim),
        new(case.kv_heads, case.dim_v),
    )
    offsets = case.tokens * torch.arange(case.sequences + 1, device="cuda")
    options: dict[str, Any] = {"offsets": offsets, "max_seqlen": case.tokens}
    overlapping, random = (
        choice(case.tokens, case.topk, case.run, x).repeat(case.sequences, 1) for x in (True, False)
    )
    out, lse = topk_attn(q, k, v, overlapping, **options)
    ranges = torch.tensor([[len(q) - case.tokens, len(q)]], dtype=torch.int32, device="cuda")
    scoring = Scoring.of(maths, case.dim**-0.5, case.heads)
    expected = reference.forward(q[-1:], k, v, overlapping[-1:], ranges, None, scoring)
    bench.check("topk_attn", [out[-1:], lse[-1:]], expected)

    def ours(indices: Tensor, *inputs: Tensor) -> Tensor:
        return topk_attn(*inputs, indices, **options)[0]

    batch = (x.unflatten(0, (case.sequences, -1)) for x in (q, k, v))
    calls = {
        "dense": training_step(dense_attention, *batch),
        "overlapping": training_step(partial(ours, overlapping), q, k, v),
        "random": training_step(partial(ours, random), q, k, v),
        "forward alone": partial(ours, overlapping, q, k, v),
        "target": partial(topk_attn_target, q, k, overlapping, lse, **options),
    }
    dense, *times = bench.medians_ms(*calls.values(), budget_ms=50)
    row = {"case": str(case), "times dense's speed": dense / times[0]}
    return row | dict(zip(calls, [dense, *times], strict=True))


def on_heads() -> Iterator[Row]:
    yield from map(measure, CASES)
    choice.cache_clear()
