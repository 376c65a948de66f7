"""Time a whole training step of a model of GPT-2's size, with each kind of attention."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from methods import METHODS, Dense, Hash, QKSparse
from torch import Tensor

from attn_kernels_shared.demo.model import LanguageModel, Method
from attn_kernels_shared.dev import bench
from attn_kernels_shared.dev.dense import dense_attention
from attn_kernels_shared.figures import Row

LAYERS, WIDTH, HEADS, VOCABULARY, STEP_TOKENS = 12, 768, 12, 50304, 32768


class Fastest(Dense):
    """On the fastest dense kernels, whatever PyTorch's default is."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return dense_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


class WithoutAttention(Dense):
    """The projections alone: what the step would take if attention were free."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return q + k + v


COMPARED: dict[str, Method] = {
    "dense": Fastest,
    "QK-sparse, 30% dropped": partial(QKSparse, drop_rate=0.3),
    "QK-sparse, 70% dropped": partial(QKSparse, drop_rate=0.7),
    "hash, 16 buckets": partial(Hash, n_buckets=16),
    "DeltaFormer": METHODS["deltaformer"][0],
    "no attention": WithoutAttention,
}


def measure(method: Method, tokens: int) -> dict[str, float]:
    with torch.device("cuda"):
        mixers = [method(WIDTH, HEADS, tokens) for _ in range(LAYERS)]
        model = LanguageModel(mixers, WIDTH, vocabulary=VOCABULARY)
        text = torch.randint(VOCABULARY, (STEP_TOKENS // tokens, tokens + 1))
    model.head.weight = model.embedding.weight
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits, _ = model(text[:, :-1])
        F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    return {"ms": bench.median_ms(step), "M weights": millions, "peak MiB": bench.peak_mib(step)}


def training_steps() -> Iterator[Row]:
    for tokens in (8192, 16384):
        figures = {name: measure(method, tokens) for name, method in COMPARED.items()}
        for name, own in figures.items():
            speed = {"times dense's speed": figures["dense"]["ms"] / own["ms"]}
            yield {"case": f"T={tokens}", "implementation": name, **speed, **own}
