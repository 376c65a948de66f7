"""Time one layer's DSA training step at DeepSeek-V3.2's sizes, through both packages, in bf16."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attn_kernels_shared.dev import bench
from attn_kernels_shared.dev.dense import dense_attention
from attn_kernels_shared.figures import Row
from attn_kernels_shared.offsets import prepare_key_ranges
from dsa_indexer_kernels import dense_indexer_kl_loss, indexer_kl_loss, indexer_topk
from dsa_indexer_kernels.testing import make_inputs
from mla_topk_kernels import attention_target, sparse_mla, topk_attn, topk_attn_target

HEADS, TOPK = 128, 2048


class Step:
    """Random inputs, and the ways to take a step on them. Each gives the five gradients."""

    def __init__(self, tokens: int, keys: int | None = None) -> None:
        """With more `keys` than `tokens`, the queries are the last of a longer sequence."""
        new, keys = partial(torch.randn, dtype=torch.bfloat16, device="cuda"), keys or tokens
        self.q, self.kv = new(tokens, HEADS, 576).requires_grad_(), new(keys, 576).requires_grad_()
        self.grad_out = new(tokens, HEADS, 512)
        index_q, weights, _ = make_inputs(tokens, 64, 128, dtype=torch.bfloat16, device="cuda")
        self.indexer = index_q, weights, new(keys, 128)
        ranges = prepare_key_ranges(keys, keys, self.q.device, None, None)[-tokens:]
        self.visible = {"key_ranges": ranges} if keys > tokens else {}
        for x in self.indexer:
            x.requires_grad_()

    def gradients(self, out: Tensor, loss: Tensor) -> tuple[Tensor, ...]:
        leaves = self.q, self.kv, *self.indexer
        return torch.autograd.grad((out, loss), leaves, (self.grad_out, None))

    def sparse(self) -> tuple[Tensor, ...]:
        indices, probs = indexer_topk(*self.indexer, TOPK, **self.visible)
        out, lse = sparse_mla(self.q, self.kv, indices, **self.visible)
        target = attention_target(self.q, self.kv, indices, lse, **self.visible)
        return self.gradients(
            out, indexer_kl_loss(*self.indexer, indices, target, probs=probs, **self.visible)
        )

    def with_probe(self) -> tuple[Tensor, ...]:
        indices, probs = indexer_topk(*self.indexer, TOPK)
        probe = torch.empty_like(probs, requires_grad=True)
        out, _ = sparse_mla(self.q, self.kv, indices, target_probe=probe)
        *grads, mass = torch.autograd.grad(out, (self.q, self.kv, probe), self.grad_out)
        loss = indexer_kl_loss(*self.indexer, indices, F.normalize(mass, p=1), probs=probs)
        return *grads, *torch.autograd.grad(loss, self.indexer)

    def stages(self) -> dict[str, float]:
        select = partial(indexer_topk, *self.indexer, TOPK, **self.visible)
        indices, probs = select()
        attend = partial(sparse_mla, self.q, self.kv, indices, **self.visible)
        out, lse = attend()
        target = partial(attention_target, self.q, self.kv, indices, lse, **self.visible)
        loss = partial(
            indexer_kl_loss, *self.indexer, indices, target(), probs=probs, **self.visible
        )
        grad = partial(torch.autograd.grad, retain_graph=True)
        calls = {
            "select": select,
            "attend": attend,
            "target": target,
            "loss": loss,
            "attention's backward": partial(grad, out, (self.q, self.kv), self.grad_out),
            "indexer's backward": partial(grad, loss(), self.indexer),
        }
        return {name: bench.median_ms(call) for name, call in calls.items()}


def steps() -> Iterator[Row]:
    for tokens in (8192, 32768):
        step = Step(tokens)
        bench.check("target_probe", step.with_probe()[1:], step.sparse()[1:])
        calls = {"sparse": step.sparse, "sparse, with target_probe": step.with_probe}
        for name, call in calls.items():
            figures = {"ms": bench.median_ms(call), "peak MiB": bench.peak_mib(call)}
            yield {"case": f"T={tokens}", "implementation": name, **figures}


def stages() -> Iterator[Row]:
    for tokens in (8192, 32768):
        yield {"case": f"T={tokens}", **Step(tokens).stages()}


def _warm_up(tokens: int, heads: int) -> Row:
    """The model is frozen in this stage, so only the indexer gets gradients."""
    half = {"dtype": torch.bfloat16, "device": "cuda"}
    q, k, v = (torch.randn(tokens, heads, dim, **half) for dim in (192, 192, 128))
    indexer = [x.requires_grad_() for x in make_inputs(tokens, 64, 128, **half)]
    attend, dense = (
        partial(topk_attn, q, k, v, None),
        partial(dense_attention, q[None], k[None], v[None]),
    )
    out, lse = attend()
    bench.check("topk_attn", [out], dense())

    def learn() -> tuple[Tensor, ...]:
        target = partial(topk_attn_target, q, k, None, lse)
        loss = dense_indexer_kl_loss(*indexer, lambda part: target(queries=part))
        return torch.autograd.grad(loss, indexer)

    columns = "attention ms", "dense ms", "target, loss and gradients ms"
    times = dict(zip(columns, bench.medians_ms(attend, dense, learn), strict=True))
    return {"case": f"T={tokens}, H={heads}", **times, "their peak MiB": bench.peak_mib(learn)}


def warm_up() -> Iterator[Row]:
    return (_warm_up(tokens, 64) for tokens in (8192, 32768))


def context_parallel() -> Iterator[Row]:
    """The last rank's share of 2^20 tokens, which is the largest, once its keys are gathered."""
    for ranks in (128, 32):
        step = Step(2**20 // ranks, keys=2**20)
        select = partial(indexer_topk, *step.indexer, TOPK, **step.visible)
        yield {
            "case": f"1 of {ranks} ranks: {len(step.q)} queries",
            "step ms": bench.median_ms(step.sparse),
            "of which selection": bench.median_ms(select),
            "inputs MiB": sum(x.nbytes for x in (step.q, step.kv, *step.indexer)) / 2**20,
            "peak MiB": bench.peak_mib(step.sparse),
        }
