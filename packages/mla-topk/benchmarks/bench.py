"""Time sparse MLA and its target against NVIDIA's cuDNN frontend, in bf16."""

import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from mla_topk_kernels import attention_target, reference, sparse_mla
from mla_topk_kernels._shared.dev import bench
from mla_topk_kernels._shared.dev.testing import capture, random_indices
from mla_topk_kernels._shared.figures import Row
from mla_topk_kernels._shared.offsets import prepare_key_ranges
from mla_topk_kernels.testing import Inputs, make_inputs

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
    out, lse = reference.forward(*inputs, None, DIM_V, SCALE)[:2]
    grads = reference.backward(x.grad_out[last], 0 * lse, *inputs, out, lse, SCALE, False)[:2]
    expected = [out, lse, *grads, reference.target(*inputs, lse, SCALE, True)]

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
    for tokens, heads in [(8192, 64), (8192, 128), (8192, 16), (65536, 64)]:
        x = make_inputs(tokens, heads, TOPK, dtype=torch.bfloat16, device="cuda")
        with_peer = heads >= 64 and find_spec("cudnn") is not None
        for name, calls in [("ours", ours), *[("cuDNN", cudnn)] * with_peer]:
            yield {"case": f"T={tokens}, H={heads}", **measure(name, calls(x), x)}


def time_decode(queries: int, cache: int, heads: int) -> float:
    """Time one graph-replayed step, in which each query has a cache of its own."""
    q = torch.randn(queries, heads, DIM, dtype=torch.bfloat16, device="cuda")
    kv = q.new_empty(queries * cache, DIM).normal_()
    indices = random_indices(torch.full((queries,), cache, device="cuda"), TOPK)
    ranges = (torch.arange(queries + 1, device="cuda").unfold(0, 2, 1) * cache).int().contiguous()
    expected = reference.forward(q, kv, indices, ranges, None, DIM_V, SCALE)[:2]
    bench.check("decode", sparse_mla(q, kv, indices, key_ranges=ranges), expected)
    return bench.median_ms(capture(lambda: sparse_mla(q, kv, indices, key_ranges=ranges)).replay)


def decoding() -> Iterator[Row]:
    for heads in (16, 64, 128):
        ms = time_decode(64, 32768, heads)
        yield {"case": f"H={heads}", "step µs": ms * 1e3, "GB/s": 64 * TOPK * DIM * 2 / ms / 1e6}


if __name__ == "__main__":
    suites = {"training": training, "decoding": decoding}
    plotted = ("training", "forward + backward ms")
    bench.main(__file__, suites, plotted, ["tilelang", "nvidia-cudnn-frontend"])
