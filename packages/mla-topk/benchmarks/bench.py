"""Time sparse MLA and its target against NVIDIA's cuDNN frontend and dense attention, in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decoding import decoding

from mla_topk_kernels import attention_target, maths, sparse_mla, topk_attn
from mla_topk_kernels._shared.dev import bench
from mla_topk_kernels._shared.dev.testing import random_indices
from mla_topk_kernels._shared.figures import Row
from mla_topk_kernels._shared.offsets import prepare_key_ranges
from mla_topk_kernels._shared.scoring import Scoring
from mla_topk_kernels.absorbed import reference
from mla_topk_kernels.absorbed.testing import Inputs, make_inputs
from mla_topk_kernels.per_head import reference as per_head_reference

TOPK, DIM, DIM_V = 2048, 576, 512
SCALE = DIM**-0.5
CHECKED = 64  # queries; the upstream gradient is zero for the others while grad_kv is checked

# The forward, a training step given the upstream gradient, and the target given lse.
Calls = tuple[Callable[[], list[Tensor]], Callable[..., list[Tensor]], Callable[..., Tensor]]


def ours(x: Inputs) -> Calls:
    leaves = [t.detach().requires_grad_() for t in (x.q, x.kv)]
    return (
        lambda: list(sparse_mla(*leaves, x.indices)),
        lambda grad: list(torch.autograd.grad(sparse_mla(*leaves, x.indices)[0], leaves, grad)),
        lambda lse: attention_target(x.q, x.kv, x.indices, lse),
    )


def cudnn(x: Inputs) -> Calls:
    """It is told each row's length, which is worked out off the clock, and skips autograd."""
    from cudnn.deepseek_sparse_attention import DSA

    length, no_sink = (x.indices >= 0).sum(-1).int(), torch.full_like(x.grad_lse[0], -1e30)

    def forward() -> list[Tensor]:
        result = DSA.sparse_attention_forward_wrapper(*x[:3], topk_length=length)
        return [result["out"], result["lse"]]

    def step(grad: Tensor) -> list[Tensor]:
        out, lse = forward()
        result = DSA.sparse_attention_backward_wrapper(
            x.q, x.kv, out, grad, lse, no_sink, x.indices, topk_length=length
        )
        return [result["dq"], result["dkv"]]

    def target(lse: Tensor) -> Tensor:
        batch = (t[None] for t in (x.q, x.kv, lse, x.indices))
        result = DSA.sparse_attn_score_recompute_wrapper(*batch, SCALE, topk_length=length[None])
        return result["target"][0]

    return forward, step, target


def check(name: str, calls: Calls, x: Inputs) -> Tensor:
    """Check the last queries against the fp32 reference, and return lse."""
    forward, step, target = calls
    last = slice(-CHECKED, None)
    ranges = prepare_key_ranges(len(x.q), len(x.kv), x.q.device, None, None)
    inputs = x.q[last].float(), x.kv.float(), x.indices[last], ranges[last]
    scoring = Scoring.of(maths, SCALE, x.q.shape[1])
    out, lse = reference.forward(*inputs, None, DIM_V, scoring)[:2]
    grads = reference.backward(x.grad_out[last], 0 * lse, *inputs, out, lse, scoring, False)[:2]
    expected = [out, lse, *grads, reference.target(*inputs, lse, scoring, True)]

    grad_out = torch.zeros_like(x.grad_out)
    grad_out[last] = x.grad_out[last]
    results = [t.detach() for t in forward()]
    results += [*step(grad_out), target(results[1])]
    bench.check(name, [r[-len(e) :] for r, e in zip(results, expected, strict=True)], expected)
    return results[1]


def measure(name: str, calls: Calls, x: Inputs) -> Row:
    (forward, step, target), lse = calls, check(name, calls, x)
    flops = 2 * int((x.indices >= 0).sum()) * x.q.shape[1] * (4 * DIM + 3 * DIM_V)
    forward_ms, both_ms = bench.median_ms(forward), bench.median_ms(lambda: step(x.grad_out))
    return {
        "implementation": name,
        "forward ms": forward_ms,
        "forward + backward ms": both_ms,
        "target ms": bench.median_ms(lambda: target(lse)),
        "TFLOP/s": flops / both_ms / 1e9,
        "peak MiB": bench.peak_mib(lambda: step(x.grad_out)),
    }


def training() -> Iterator[Row]:
    for tokens, heads in [(8192, 64), (8192, 128), (8192, 16)]:
        x = make_inputs(tokens, heads, TOPK, dtype=torch.bfloat16, device="cuda")
        with_peer = heads >= 64 and find_spec("cudnn") is not None
        for name, calls in [("ours", ours), *[("cuDNN", cudnn)] * with_peer]:
            yield {"case": f"T={tokens}, H={heads}", **measure(name, calls(x), x)}


def training_step(op: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    grad_out = torch.randn_like(op(*inputs))
    return lambda: torch.autograd.grad(op(*leaves), leaves, grad_out)


def compare_forms(tokens: int, heads: int, kv_heads: int, dim: int, dim_v: int) -> Row:
    """A step in each form that suits the sizes, on random and on overlapping indices."""
    new = partial(torch.randn, tokens, dtype=torch.bfloat16, device="cuda")
    ranges, last = (
        prepare_key_ranges(tokens, tokens, torch.device("cuda"), None, None),
        slice(-8, None),
    )
    calls = {}
    if tokens * heads <= 2**21:
        q, k, v = new(heads, dim), new(kv_heads, dim), new(kv_heads, dim_v)
        every_head = (x.repeat_interleave(heads // kv_heads, 1)[None] for x in (k, v))
        calls["dense"] = training_step(bench.sdpa, q[None], *every_head)
    latent = (new(heads, DIM), new(DIM)) if (dim, kv_heads) == (192, heads) else None
    for suffix in ("", ", overlapping"):
        indices = random_indices(ranges[:, 1], TOPK, overlapping=bool(suffix))
        chosen = indices[last], ranges[last], None
        if "dense" in calls:
            op = partial(lambda i, *x: topk_attn(*x, i)[0], indices)
            expected = per_head_reference.forward(
                q[last], k, v, *chosen, Scoring.of(maths, dim**-0.5, q.shape[1])
            )
            bench.check("topk_attn", [op(q, k, v)[last]], expected[:1])
            calls[f"topk_attn{suffix}"] = training_step(op, q, k, v)
        if latent:
            op = partial(lambda i, *x: sparse_mla(*x, i)[0], indices)
            expected = reference.forward(
                latent[0][last], latent[1], *chosen, DIM_V, Scoring.of(maths, SCALE, q.shape[1])
            )
            bench.check("sparse_mla", [op(*latent)[last]], expected[:1])
            calls[f"sparse_mla{suffix}"] = training_step(op, *latent)
    case = f"T={tokens}, H={heads}" + ("" if latent else f" on {kv_heads}, {dim}/{dim_v}")
    return {"case": case, **dict(zip(calls, bench.medians_ms(*calls.values()), strict=True))}


def forms() -> Iterator[Row]:
    for tokens, heads in [(4096, 128), (8192, 128), (8192, 16), (32768, 16)]:
        yield compare_forms(tokens, heads, heads, 192, 128)
    for tokens in (32768, 65536, 131072):
        yield compare_forms(tokens, 64, 64, 192, 128)
    for dim in (128, 256):
        yield compare_forms(8192, 32, 8, dim, dim)


if __name__ == "__main__":
    suites = {"forms": forms, "training": training, "decoding": decoding}
    plotted = ("training", "forward + backward ms")
    bench.main(
        __file__,
        suites,
        plotted,
        ["triton", "tilelang", "nvidia-cudnn-frontend", "tokenspeed-flashmla"],
    )
