"""Time sparse MLA and its target against NVIDIA's cuDNN frontend and dense attention, in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decoding import decoding, decoding_heads
from heads import choice, on_heads

from mla_topk_kernels import MLAConfig, SparseMLA, attention_target, maths, sparse_mla
from mla_topk_kernels._shared.dev import bench
from mla_topk_kernels._shared.figures import Row
from mla_topk_kernels._shared.layers import rope_tables
from mla_topk_kernels._shared.offsets import prepare_key_ranges
from mla_topk_kernels._shared.scoring import Scoring
from mla_topk_kernels.absorbed import reference
from mla_topk_kernels.absorbed.testing import Inputs, make_inputs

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
        in_order = torch.are_deterministic_algorithms_enabled()
        result = DSA.sparse_attention_backward_wrapper(
            x.q,
            x.kv,
            out,
            grad,
            lse,
            no_sink,
            x.indices,
            topk_length=length,
            deterministic=in_order,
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
    with bench.repeating():
        check(name, calls, x)
        repeating_ms = bench.median_ms(lambda: step(x.grad_out))
    return {
        "implementation": name,
        "forward ms": forward_ms,
        "forward + backward ms": both_ms,
        "same, deterministic": repeating_ms,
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


def compare_forms(tokens: int, heads: int) -> Row:
    """The layer's training step and target in each form, on overlapping indices."""
    with torch.device("cuda"):
        layer = SparseMLA(MLAConfig(num_attention_heads=heads)).bfloat16()
        x, grad_out = torch.randn(2, tokens, layer.hidden_size, dtype=torch.bfloat16)
        rope = tuple(y.repeat(1, 2) for y in rope_tables(torch.arange(tokens), 64, 1e4, x.dtype))
    indices, leaves = choice(tokens, TOPK, 1, True), [x.requires_grad_(), *layer.parameters()]

    def step(form: str) -> tuple[Tensor, ...]:
        out, _, _ = layer(x, rope, indices, return_target=True, form=form)
        return torch.autograd.grad(out, leaves, grad_out)

    calls = {form: partial(step, form) for form in ("per_head", "absorbed")}
    bench.check("the two forms", *(call() for call in calls.values()))
    times = bench.medians_ms(*calls.values(), budget_ms=50, compiled=True)
    return {"case": f"T={tokens}, H={heads}", **dict(zip(calls, times, strict=True))}


def forms() -> Iterator[Row]:
    for heads, lengths in {128: (13, 14), 64: (14, 15), 32: (14, 15, 16), 16: (15, 16)}.items():
        yield from (compare_forms(2**n, heads) for n in lengths)


if __name__ == "__main__":
    suites = {
        "forms": forms,
        "heads": on_heads,
        "training": training,
        "decoding": decoding,
        "decoding heads": decoding_heads,
    }
    plotted = ("training", "forward + backward ms")
    bench.main(
        __file__,
        suites,
        plotted,
        ["triton", "tilelang", "nvidia-cudnn-frontend", "tokenspeed-flashmla"],
    )
