"""The decoding suite of `bench.py`: paged FP8 caches, against DeepGEMM if it is installed."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import Tensor

from dsa_indexer_kernels import indexer_topk_decode, quantize_fp8
from dsa_indexer_kernels._shared.dev import bench
from dsa_indexer_kernels._shared.figures import Row
from dsa_indexer_kernels.decode.testing import Inputs, assert_selects_best, make_inputs

LAYERS, TOPK = 8, 2048
# The requests, their length, and the draft tokens of each.
CASES = [
    (1, 32768, 1),
    (1, 131072, 1),
    (8, 32768, 1),
    (64, 32768, 1),
    (128, 32768, 1),
    (32, 32768, 2),
]


def deep_gemm_scores(x: Inputs, caches: list[Tensor], drafts: int) -> Callable[[int], Tensor]:
    """q's scales go into the weights, and its schedule is made, off the clock."""
    import deep_gemm

    (q, q_scale), lengths = quantize_fp8(x.q), x.lengths.view(-1, drafts)
    q, weights, page_size = q.unflatten(0, (-1, drafts)), x.weights * q_scale, x.cache.shape[1]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, page_size, deep_gemm.get_num_sms())
    others = weights, lengths, x.page_table, schedule, x.page_table.shape[1] * page_size
    return lambda layer: deep_gemm.fp8_paged_mqa_logits(
        q, caches[layer][:, :, None], *others, clean_logits=False
    )


def measure(count: int, length: int, drafts: int) -> Row:
    x = make_inputs([length] * count, dtype=torch.bfloat16, device="cuda")
    requests = torch.arange(count * drafts, dtype=torch.int32, device="cuda") // drafts
    x = x._replace(
        q=torch.randn_like(x.q[requests]), weights=x.weights[requests], lengths=x.lengths[requests]
    )
    caches, (q, q_scale) = [x.cache.clone() for _ in range(LAYERS)], quantize_fp8(x.q)
    indices, _ = assert_selects_best(x, TOPK, requests=requests)

    def ours(q: Tensor, q_scale: Tensor | None) -> Callable[[int], object]:
        options = {"requests": requests, "q_scale": q_scale}
        return lambda layer: indexer_topk_decode(
            q, x.weights, caches[layer], *x[3:], TOPK, **options
        )

    calls = {"ours": ours(q, q_scale), "ours, rounding q too": ours(x.q, None)}
    if find_spec("deep_gemm"):
        scores = deep_gemm_scores(x, caches, drafts)
        calls["DeepGEMM's scores alone"] = scores
        calls["with torch.topk"] = lambda layer: scores(layer).topk(TOPK, sorted=False)
        chosen = scores(0).gather(1, indices.long()).sort(descending=True).values
        bench.check("DeepGEMM", [scores(0).topk(TOPK).values], [chosen])
    case = f"{count} × {length // 1024}k keys" + f", {drafts} drafts each" * (drafts > 1)
    times = bench.replayed_us(*calls.values(), count=LAYERS)
    return {"case": case, **dict(zip(calls, times, strict=True))}


def decoding() -> Iterator[Row]:
    return (measure(*case) for case in CASES)
