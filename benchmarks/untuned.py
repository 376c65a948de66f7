"""Ops and layers on shapes that no kernel was tuned for, beside dense attention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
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
from attn_kernels_shared.dev.testing import capture, random_indices
from attn_kernels_shared.figures import Row
from mosaic_kernels.testing import random_blocks

Step = Callable[[], object]
TOPK, LATENT = 1500, 320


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


def _chosen(x: Shape) -> tuple[Tensor, Tensor]:
    visible = torch.arange(x.tokens, device="cuda") + 1
    indices = random_indices(visible, TOPK, overlapping=True).repeat(x.batch, 1)
    return indices, x.tokens * torch.arange(x.batch + 1)


def top_k(x: Shape) -> Step:
    chosen = _chosen(x)
    return x.step(lambda *y: mla.topk_attn(*(z.flatten(0, 1) for z in y), *chosen)[0])


def latent(x: Shape) -> Step:
    chosen, tokens = _chosen(x), x.batch * x.tokens
    inputs = [randn(tokens, x.heads, LATENT), randn(tokens, LATENT)]
    return Call(lambda *y: mla.sparse_mla(*y, *chosen, dim_v=LATENT - 64)[0], inputs, 1).whole()


def decoding(make: Callable[..., Step], x: Shape) -> Step:
    """One new token for each sequence, replayed from a CUDA graph."""
    q, k, v = (randn(*x[:2], n, x.dim) for n in (x.heads, x.kv_heads, x.kv_heads))
    step = make(q, k, v)
    step()
    graph = capture(step)
    return lambda: (graph.replay(), step)  # which keeps the tensors that the graph reads


def _slots(k: Tensor) -> Tensor:
    keys = torch.rand(k.shape[:2], device="cuda").argsort()[:, :TOPK]
    return (keys + k.shape[1] * torch.arange(len(k), device="cuda")[:, None]).int()


def delta_step(*prompt: Tensor) -> Step:
    cache = deltaformer.DeltaFormerCache(prompt[0].shape[1] + 1024)
    deltaformer.deltaformer_decode(*prompt, cache=cache)
    return partial(deltaformer.deltaformer_decode, *(x[:, :1] for x in prompt), cache=cache)


def hashed_step(*prompt: Tensor) -> Step:
    inputs = [*prompt, *(torch.randint(12, x.shape[:3], device="cuda").int() for x in prompt[:2])]
    cache = qksparse.QKSparseCache(prompt[0].shape[1] + 1024)
    qksparse.hash_sparse_attn(*inputs, cache=cache)
    return partial(qksparse.hash_sparse_attn, *(x[:, :1] for x in inputs), cache=cache)


def top_k_step(q: Tensor, k: Tensor, v: Tensor) -> Step:
    return partial(mla.topk_attn_decode, q[:, 0], k, v, _slots(k))


def latent_step(q: Tensor, k: Tensor, v: Tensor) -> Step:
    inputs = randn(len(q), q.shape[2], LATENT), randn(*k.shape[:2], LATENT), _slots(k)
    return partial(mla.sparse_mla_decode, *inputs, dim_v=LATENT - 64)


def dense_step(q: Tensor, k: Tensor, v: Tensor) -> Step:
    by_head = (x.transpose(1, 2).contiguous() for x in (q[:, :1], k, v))
    return partial(F.scaled_dot_product_attention, *by_head, enable_gqa=True)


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
    "sparse_mla, K=1500, a latent of 320/256": (latent, _causal),
    "mosaic_sparse_attn, blocks of 320": (partial(selected, 320), _full),
    "mosaic_sparse_attn, blocks of 96": (partial(selected, 96), _full),
    "mosaic_attn_func, blocks of 192": (branches, _full),
    **{
        f"the demo's {name} layer": (partial(layer, METHODS[name][0]), partial(layer, Fastest))
        for name in METHODS
        if name != "dense"
    },
    **{
        name: (partial(decoding, step), partial(decoding, dense_step))
        for name, step in {
            "deltaformer_decode": delta_step,
            "hash_sparse_attn, a cached step": hashed_step,
            "topk_attn_decode": top_k_step,
            "sparse_mla_decode": latent_step,
        }.items()
    },
}


def untuned() -> Iterator[Row]:
    for name, makers in CASES.items():
        row: Row = {"case": name}
        for shape in SHAPES:
            ours, dense = bench.medians_ms(*(make(shape) for make in makers), budget_ms=30)
            row[str(shape)] = dense / ours
        yield row
