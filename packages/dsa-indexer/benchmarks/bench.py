"""Time the indexer's selection and loss against NVIDIA's cuDNN frontend, in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from decoding import decoding

from dsa_indexer_kernels import (
    indexer_bwd_interface,
    indexer_kl_loss,
    indexer_topk,
    quantize_fp8,
    reference,
)
from dsa_indexer_kernels._shared.dev import bench
from dsa_indexer_kernels._shared.dev.testing import random_indices
from dsa_indexer_kernels._shared.figures import Row
from dsa_indexer_kernels._shared.offsets import prepare_key_ranges
from dsa_indexer_kernels.testing import make_inputs, random_target

TOPK, DIM = 2048, 128
SCALE = DIM**-0.5
LAST = slice(-32, None)  # the queries that are checked
HAS_CUDNN = find_spec("cudnn") is not None


def make(tokens: int, heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, weights, k = make_inputs(tokens, heads, DIM, dtype=torch.bfloat16, device="cuda")
    return q, weights.to(q.dtype), k, prepare_key_ranges(tokens, tokens, q.device, None, None)


def cudnn_topk(q: Tensor, weights: Tensor, k: Tensor, lengths: Tensor, fp8: bool) -> tuple[Tensor]:
    """It takes FP8 ready-made, so that comes from our `quantize_fp8`, on the clock."""
    from cudnn.deepseek_sparse_attention import DSA

    q, k, options = q[None], k[None, :, None], {}
    if fp8:
        (q, q_scale), (k, k_scale) = quantize_fp8(q), quantize_fp8(k)
        options = {"precision": "fp8", "q_scale": q_scale, "k_scale": k_scale}
    scores = DSA.indexer_forward_wrapper(q, k, weights[None], ratio=1, **options)["scores"]
    return (DSA.indexer_top_k_wrapper(scores[0], lengths, TOPK)["indices"],)


def selection() -> Iterator[Row]:
    for tokens, heads in [(8192, 64), (32768, 64), (8192, 32), (32768, 32), (131072, 64)]:
        q, weights, k, ranges = make(tokens, heads)
        best = reference.topk(q[LAST], weights[LAST], k, None, ranges[LAST], TOPK, SCALE)[0]
        calls: dict[str, Callable[[], tuple[Tensor, ...]]] = {
            "ours": partial(indexer_topk, q, weights, k, TOPK),
            "ours, FP8": partial(indexer_topk, q, weights, k, TOPK, fp8=True),
        }
        if HAS_CUDNN and heads == 64 and tokens <= 32768:  # it holds all T² scores
            peer = partial(cudnn_topk, q, weights, k, ranges[:, 1].contiguous())
            calls |= {"cuDNN": partial(peer, False), "cuDNN, FP8": partial(peer, True)}
        for name, call in calls.items():
            overlap = (call()[0][LAST, :, None] == best[:, None]).any(2).float().mean().item()
            if overlap < (0.9 if "FP8" in name else 0.999):
                raise AssertionError(f"{name} chose only {overlap:.1%} of the best keys")
            ms = bench.median_ms(call)
            yield {
                "case": f"T={tokens}, H={heads}",
                "implementation": name,
                "ms": ms,
                "TFLOP/s": tokens**2 * heads * DIM / ms / 1e9,
                "peak MiB": bench.peak_mib(call),
                "% of bf16's choice": 100 * overlap,
            }


def cudnn_backward(*tensors: Tensor) -> list[Tensor]:
    """It overwrites the target, so the time includes a copy of that."""
    from cudnn.deepseek_sparse_attention import DSA

    q, weights, k, target, probs, indices = (x[None] for x in tensors)
    one = torch.ones(1, device="cuda")
    grads = DSA.indexer_backward_wrapper(
        q, weights, k, target.clone(), probs, indices, one, SCALE, float(q.shape[1])
    )
    return [grads[name][0] for name in ("d_index_q", "d_weights", "d_index_k")]


def time_training(tokens: int, heads: int, overlapping: bool) -> Iterator[Row]:
    q, weights, k, ranges = make(tokens, heads)
    indices = random_indices(ranges[:, 1], TOPK, overlapping)
    target, ones = random_target(indices), torch.ones(tokens, device="cuda")
    loss, grad_scores = reference.kl_loss(q, weights, k, indices, ranges, target, None, SCALE)
    probs = (grad_scores + target).clamp_min(1e-12) * (indices >= 0)
    expected = reference.backward(grad_scores, ones, q, weights, k, indices, ranges, SCALE)
    inputs, offsets = (q, weights, k, target, probs, indices), ranges.new_tensor([0, tokens])
    case = f"T={tokens}, H={heads}" + ", overlapping" * overlapping

    row: Row = {"case": case, "implementation": "ours"}
    bench.check("ours", indexer_bwd_interface(*inputs, offsets), expected)
    row["backward ms"] = bench.median_ms(lambda: indexer_bwd_interface(*inputs, offsets))
    for column, given in (("loss ms", None), ("loss from probs ms", probs)):
        call = partial(indexer_kl_loss, q, weights, k, indices, target, probs=given)
        bench.check("loss", [call()], [loss.sum()])
        row[column] = bench.median_ms(call)
    yield row
    if HAS_CUDNN and heads == 64:
        bench.check("cuDNN", cudnn_backward(*inputs), expected)
        ms = bench.median_ms(lambda: cudnn_backward(*inputs))
        yield {"case": case, "implementation": "cuDNN", "backward ms": ms}


def training() -> Iterator[Row]:
    for heads in (32, 64):
        for overlapping in (False, True):
            yield from time_training(8192, heads, overlapping)


if __name__ == "__main__":
    suites = {"selection": selection, "training": training, "decoding": decoding}
    bench.main(
        __file__,
        suites,
        ("selection", "ms"),
        ["triton", "tilelang", "nvidia-cudnn-frontend", "tokenspeed-deepgemm"],
    )
