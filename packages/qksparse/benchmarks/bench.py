"""Time QK-sparse and hash attention against dense causal attention and FlexAttention, in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from qksparse_kernels import hash_sparse_attn, maths, qk_sparse_attn, reference
from qksparse_kernels._shared.dev import bench
from qksparse_kernels._shared.dev.dense import dense_attention
from qksparse_kernels._shared.dev.testing import output_and_gradients
from qksparse_kernels._shared.figures import Row
from qksparse_kernels._shared.scoring import Scoring
from qksparse_kernels.testing import make_inputs, random_buckets, random_masks

BATCH, HEADS, SWEEP_TOKENS = 4, 48, 8192

Labels = list[Tensor]  # for q and for k: bool masks, or buckets
Pattern = Callable[[list[Tensor]], Labels]


def dropped(rate: float) -> Pattern:
    return partial(random_masks, drop_rate=rate)


def hashed(count: int) -> Pattern:
    return partial(random_buckets, count=count)


def uneven(inputs: list[Tensor]) -> Labels:
    return random_masks(inputs, torch.linspace(0, 0.98, HEADS, device="cuda"))


CASES: list[tuple[str, int, int, Pattern]] = [
    ("half dropped", 4096, 64, dropped(0.5)),
    ("half dropped", 16384, 64, dropped(0.5)),
    ("16 buckets", 16384, 64, hashed(16)),
    ("none dropped", 4096, 64, dropped(0)),
    ("none dropped", 16384, 64, dropped(0)),
    ("heads drop 0 to 98%", 16384, 64, uneven),
    ("half dropped", 16384, 128, dropped(0.5)),
    ("16 buckets", 16384, 128, hashed(16)),
]


def as_buckets(labels: Labels) -> Labels:
    return [x.int() - 1 if x.dtype == torch.bool else x for x in labels]


def ours(labels: Labels) -> Callable[..., Tensor]:
    op = qk_sparse_attn if labels[0].dtype == torch.bool else hash_sparse_attn
    return lambda q, k, v: op(q, k, v, *labels)


@torch.compile(fullgraph=True, dynamic=False)
def sorted_flex(q: Tensor, k: Tensor, v: Tensor, q_bucket: Tensor, k_bucket: Tensor) -> Tensor:
    """FlexAttention at its best: on tokens sorted by bucket, so that it can skip blocks."""
    (q_bucket, i), (k_bucket, j) = (
        x.transpose(1, 2).sort(stable=True) for x in (q_bucket, k_bucket)
    )

    def sees(b: Tensor, h: Tensor, m: Tensor, n: Tensor) -> Tensor:
        own = q_bucket[b, h, m]
        return (own == k_bucket[b, h, n]) & (own >= 0) & (j[b, h, n] <= i[b, h, m])

    mask = create_block_mask(sees, *i.shape, j.shape[2], device=q.device)
    rows = [order[..., None].expand(-1, -1, -1, q.shape[3]) for order in (i, j, j)]
    by_slot = (x.transpose(1, 2).gather(2, row) for x, row in zip((q, k, v), rows, strict=True))
    out = flex_attention(*by_slot, block_mask=mask)
    return torch.empty_like(out).scatter(2, rows[0], out).transpose(1, 2)


def flex(labels: Labels) -> Callable[..., Tensor]:
    return lambda q, k, v: sorted_flex(q, k, v, *as_buckets(labels))


def check(
    name: str, op: Callable[..., Tensor], inputs: list[Tensor], grad_out: Tensor, labels: Labels
) -> None:
    """Check the first head against the chunked reference."""
    *own, grad, q_bucket, k_bucket = (
        x[:1, :, :1] for x in (*inputs, grad_out, *as_buckets(labels))
    )
    grouping = reference.Grouping(*reference.sort(q_bucket, k_bucket, None, False))
    options = grouping, Scoring.of(maths, grad.shape[-1] ** -0.5, 1)
    saved = reference.forward(*own, *options)
    expected = [saved[0], *reference.backward(grad, *own, *saved, *options)]
    bench.check(name, [x[:1, :, :1] for x in output_and_gradients(op, inputs, grad_out)], expected)


def flops(labels: Labels, dim: int) -> float:
    """Seven products over the pairs that count, of which there are half of those in one bucket."""
    q_bucket, k_bucket = as_buckets(labels)
    same = sum(
        (q_bucket == b).sum(1) * (k_bucket == b).sum(1) for b in range(int(q_bucket.max()) + 1)
    )
    return 7 * dim * int(same.sum())


def make(tokens: int, dim: int) -> tuple[list[Tensor], Tensor]:
    return make_inputs(BATCH, tokens, HEADS, dim, dtype=torch.bfloat16, device="cuda")


def training() -> Iterator[Row]:
    dense: dict[tuple[int, int], dict[str, float]] = {}
    for name, tokens, dim, pattern in CASES:
        inputs, grad_out = make(tokens, dim)
        labels, case = pattern(inputs), f"T={tokens}, D={dim}, {name}"
        check("ours", ours(labels), inputs, grad_out, labels)
        figures = bench.measure_training(ours(labels), inputs, grad_out, flops(labels, dim))
        yield {"case": case, "implementation": "ours", **figures}
        if (tokens, dim) not in dense:
            labels = random_masks(inputs, 0)
            check("dense", dense_attention, inputs, grad_out, labels)
            dense[tokens, dim] = bench.measure_training(
                dense_attention, inputs, grad_out, flops(labels, dim)
            )
        yield {"case": case, "implementation": "dense", **dense[tokens, dim]}


def step_ms(op: Callable[..., Tensor], inputs: list[Tensor], grad_out: Tensor) -> float:
    with torch.autograd.set_multithreading_enabled(False):
        return bench.median_ms(partial(output_and_gradients, op, inputs, grad_out))


def sweep(patterns: dict[str, Pattern]) -> Iterator[Row]:
    inputs, grad_out = make(SWEEP_TOKENS, 64)
    dense_ms = step_ms(dense_attention, inputs, grad_out)
    for case, pattern in patterns.items():
        labels = pattern(inputs)
        for name, op in (("ours", ours(labels)), ("Flex", flex(labels))):
            check(name, op, inputs, grad_out, labels)
            ms = step_ms(op, inputs, grad_out)
            yield {"case": case, "implementation": name, "forward + backward ms": ms}
        yield {"case": case, "implementation": "dense", "forward + backward ms": dense_ms}


if __name__ == "__main__":
    sweeps = {
        "drop rate": partial(sweep, {f"{p}%": dropped(p / 100) for p in (0, 10, 30, 50, 70, 90)}),
        "buckets": partial(sweep, {str(n): hashed(n) for n in (1, 2, 4, 8, 16, 64)}),
    }
    plotted = "training", "forward + backward ms"
    bench.main(__file__, {"training": training, **sweeps}, plotted, ["triton"], list(sweeps))
