"""Ops and layers on shapes that no kernel was tuned for, beside dense attention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from every_op import Call, randn
from methods import METHODS
from torch import Tensor
from whole_model import Fastest

import deltaformer_kernels as deltaformer
import mla_topk_kernels as mla
import mosaic_kernels as mosaic
import qksparse_kernels as qksparse
from attn_kernels_shared.demo.model import Method
from attn_kernels_shared.dev import bench
from attn_kernels_shared.dev.dense import dense_attention
from attn_kernels_shared.dev.testing import random_indices
from attn_kernels_shared.figures import Row
from mosaic_kernels.testing import random_blocks

Step = Callable[[], object]


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    dim: int

    def __str__(self) -> str:
        return f"{self.batch} × {self.tokens}, {self.heads} on {self.kv_heads} of {self.dim}"

    def step(self, op: Callable[..., Tensor], *others: Tensor) -> Step:
        heads = self.heads, self.kv_heads, self.kv_heads
        return Call(op, [*(randn(*self[:2], n, self.dim) for n in heads), *others], 1).whole()


SHAPES = [Shape(8, 3000, 14, 2, 80), Shape(2, 12000, 10, 10, 48), Shape(1, 50000, 12, 4, 160)]


def labelled(op: Callable[..., Tensor], labels: int, x: Shape) -> Step:
    ids = [torch.randint(labels, (*x[:2], n), device="cuda").int() for n in (x.heads, x.kv_heads)]
    return x.step(lambda *qkv: op(*qkv, *ids))


def selected(size: int, x: Shape) -> Step:
    blocks = random_blocks(randn(*x[:2], x.kv_heads), size, x.tokens // size // 8)
    return x.step(lambda *qkv: mosaic.mosaic_sparse_attn(*qkv, blocks, size))


def branches(x: Shape) -> Step:
    options = 600, 192, x.tokens // 192 // 8, False
    return x.step(lambda *y: mosaic.mosaic_attn_func(*y, *options), randn(3, *x[:3], 1))


def top_k(x: Shape) -> Step:
    visible = torch.arange(x.tokens, device="cuda") + 1
    indices = random_indices(visible, 1500, overlapping=True).repeat(x.batch, 1)
    offsets = x.tokens * torch.arange(x.batch + 1)
    return x.step(lambda *y: mla.topk_attn(*(z.flatten(0, 1) for z in y), indices, offsets)[0])


def layer(method: Method, x: Shape) -> Step:
    with torch.device("cuda"):
        mixer = method(x.heads * x.dim, x.heads, x.tokens).bfloat16()
    hidden = randn(*x[:2], x.heads * x.dim, requires_grad=True)

    def step() -> object:
        out, loss = mixer(hidden, None)
        return torch.autograd.grad(
            out.sum() + loss, [hidden, *mixer.parameters()], allow_unused=True
        )

    return step


def _causal(x: Shape) -> Step:
    return x.step(dense_attention)


def _full(x: Shape) -> Step:
    return x.step(partial(dense_attention, causal=False))


# Each with the dense attention that it would replace.
CASES: dict[str, tuple[Callable[[Shape], Step], Callable[[Shape], Step]]] = {
    "deltaformer_attn": (
        lambda x: x.step(deltaformer.deltaformer_attn, randn(*x[:3]).sigmoid()),
        _causal,
    ),
    "qk_sparse_attn, half dropped": (partial(labelled, qksparse.qk_sparse_attn, 2), _causal),
    "hash_sparse_attn, 12 buckets": (partial(labelled, qksparse.hash_sparse_attn, 12), _causal),
    "topk_attn, K=1500": (top_k, _causal),
    "mosaic_sparse_attn, blocks of 320": (partial(selected, 320), _full),
    "mosaic_sparse_attn, blocks of 96": (partial(selected, 96), _full),
    "mosaic_attn_func, blocks of 192": (branches, _full),
    **{
        f"the demo's {name} layer": (partial(layer, METHODS[name][0]), partial(layer, Fastest))
        for name in METHODS
        if name != "dense"
    },
}


def untuned() -> Iterator[Row]:
    for name, makers in CASES.items():
        row: Row = {"case": name}
        for shape in SHAPES:
            ours, dense = bench.medians_ms(*(make(shape) for make in makers), budget_ms=30)
            row[str(shape)] = dense / ours
        yield row
