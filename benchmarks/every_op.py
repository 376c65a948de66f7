"""Every op at ten times its length, in its other modes, at a tiny size, and when first called."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

import deltaformer_kernels as deltaformer
import dsa_indexer_kernels as indexer
import mla_topk_kernels as mla
import mosaic_kernels as mosaic
import qksparse_kernels as qksparse
from attn_kernels_shared.dev import bench
from attn_kernels_shared.dev.testing import capture
from attn_kernels_shared.figures import Row
from mosaic_kernels.testing import random_blocks

TINY, TOPK = 256, 2048
randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


class Call(NamedTuple):
    """An op on random inputs of some length."""

    op: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    work: float  # proportional to the method's FLOPs
    differentiable: bool = True

    def forward(self) -> Tensor:
        return self.op(*self.inputs)

    def whole(self) -> Callable[[], object]:
        """The forward, and the backward if there is one."""
        if not self.differentiable:
            return self.forward
        leaves = [x.detach().requires_grad_() for x in self.inputs]
        grad = torch.randn_like(self.op(*leaves))
        return lambda: torch.autograd.grad(self.op(*leaves), leaves, grad)


def delta(op: Callable[..., Tensor], tokens: int) -> Call:
    return Call(op, [*randn(3, 1, tokens, 16, 128), randn(1, tokens, 16).sigmoid()], tokens**2)


def decode(tokens: int) -> Call:
    """Each call appends a token, of which there are too few to change the length much."""
    cache = deltaformer.DeltaFormerCache(tokens + 1024)
    deltaformer.deltaformer_decode(*randn(3, 4, tokens, 16, 128), cache=cache)
    return Call(
        partial(deltaformer.deltaformer_decode, cache=cache),
        list(randn(3, 4, 1, 16, 128)),
        tokens,
        False,
    )


def grouped(op: Callable[..., Tensor], labels: int, tokens: int) -> Call:
    ids = torch.randint(labels, (2, 1, tokens, 48), dtype=torch.int32, device="cuda").unbind()
    return Call(lambda *x: op(*x, *ids), list(randn(3, 1, tokens, 48, 64)), tokens**2)


def hashed_step(tokens: int) -> Call:
    q_bucket, k_bucket = (torch.randint(16, (4, n, 48), device="cuda").int() for n in (1, tokens))
    cache, keys = qksparse.QKSparseCache(tokens + 1024), randn(4, tokens, 48, 64)
    qksparse.hash_sparse_attn(keys, keys, keys, k_bucket, k_bucket, cache=cache)
    op = partial(qksparse.hash_sparse_attn, q_bucket=q_bucket, k_bucket=q_bucket, cache=cache)
    return Call(op, list(randn(3, 4, 1, 48, 64)), tokens, False)


def paged(name: str, tokens: int) -> Call:
    """64 queries, each on a request of its own in an FP8 cache."""
    table = torch.randperm(tokens, device="cuda").int().view(64, -1)  # of pages of 64
    every = torch.arange(64 * tokens, device="cuda")
    cache = every.new_empty(tokens, 64, 656 if name == "attend" else 132, dtype=torch.uint8)
    if name == "attend":
        mla.write_latents(cache, randn(len(every), 576), every)
        slots = torch.randint(len(every), (64, TOPK), device="cuda").int()
        return Call(
            lambda q: mla.sparse_mla_decode(q, cache, slots)[0], [randn(64, 64, 576)], 1, False
        )
    indexer.write_keys(cache, randn(len(every), 128), every)
    inputs = [randn(64, 64, 128), randn(64, 64), cache, table, table.new_full((64,), tokens)]
    return Call(lambda *x: indexer.indexer_topk_decode(*x, TOPK)[0], inputs, tokens, False)


def lsh(tokens: int) -> Call:
    op = partial(qksparse.lsh_buckets, n_buckets=16, rotations=randn(48, 64, 8).float())
    return Call(op, [randn(4, tokens, 48, 64)], tokens, False)


def blocks(mixed: bool, tokens: int) -> Call:
    inputs = [randn(2, tokens, heads, 64) for heads in (12, 3, 3)]
    if mixed:
        weights = randn(3, 2, tokens, 12, 1).sigmoid()
        work = tokens * (24 * 128 + 1024) + (tokens / 128) ** 2
        return Call(
            lambda *x: mosaic.mosaic_attn_func(*x, 1024, 128, 24, False), [*inputs, weights], work
        )
    indices = random_blocks(inputs[1], 128, 24)
    return Call(lambda *x: mosaic.mosaic_sparse_attn(*x, indices, 128), inputs, tokens)


def block_choice(tokens: int) -> Call:
    pooled = [randn(2, tokens // 128, heads, 64).float() for heads in (12, 3)]
    return Call(partial(mosaic.attn_topk, block_count=24), pooled, tokens**2, False)


def spread_indices(tokens: int) -> tuple[Tensor, int]:
    """One random earlier key from each of `TOPK` equal stretches, and how many there are in all."""
    visible = torch.arange(1, tokens + 1, device="cuda")[:, None].clamp(min=TOPK)
    edges = torch.arange(TOPK + 1, device="cuda") * visible // TOPK
    indices = edges[:, :-1] + torch.randint_like(edges[:, 1:], 2**20) % edges.diff()
    return indices.int(), sum(min(t + 1, TOPK) for t in range(tokens))


def latent(name: str, tokens: int) -> Call:
    (indices, pairs), inputs = spread_indices(tokens), [randn(tokens, 64, 576), randn(tokens, 576)]
    if name == "attend":
        return Call(lambda *x: mla.sparse_mla(*x, indices)[0], inputs, pairs)
    if name == "target":
        return Call(
            mla.attention_target, [*inputs, indices, randn(tokens, 64).float()], pairs, False
        )
    last = slice(max(tokens - 1024, 0), tokens)
    return Call(partial(mla.dense_attention_target, queries=last), inputs, tokens - 512, False)


def per_head(name: str, tokens: int) -> Call:
    indices, inputs = spread_indices(tokens)[0], [randn(tokens, 16, d) for d in (192, 192, 128)]
    if name == "attend":
        return Call(lambda *x: mla.topk_attn(*x, indices)[0], inputs, tokens**2)
    lse = randn(tokens, 16).float()
    return Call(mla.topk_attn_target, [*inputs[:2], indices, lse], tokens**2, False)


def index(name: str, tokens: int) -> Call:
    inputs = [randn(tokens, 64, 128), randn(tokens, 64) / 8, randn(tokens, 128)]
    if name == "topk":
        return Call(lambda *x: indexer.indexer_topk(*x, TOPK)[0], inputs, tokens**2, False)
    if name == "quantize":
        return Call(lambda x: indexer.quantize_fp8(x)[0], inputs[:1], tokens, False)
    if name == "loss":
        (indices, pairs), target = spread_indices(tokens), randn(tokens, TOPK).float().softmax(1)
        return Call(lambda *x: indexer.indexer_kl_loss(*x, indices, target), inputs, pairs)
    rows = randn(1024, tokens).float().softmax(1)
    op = partial(indexer.dense_indexer_kl_loss, target=lambda part: rows[: part.stop - part.start])
    return Call(op, inputs, tokens**2)


OPS: dict[str, tuple[Callable[[int], Call], int]] = {
    "deltaformer_attn": (partial(delta, deltaformer.deltaformer_attn), 8192),
    "deltaformer_values": (partial(delta, deltaformer.deltaformer_values), 8192),
    "deltaformer_decode": (decode, 8192),
    "qk_sparse_attn": (partial(grouped, qksparse.qk_sparse_attn, 2), 16384),
    "hash_sparse_attn": (partial(grouped, qksparse.hash_sparse_attn, 16), 16384),
    "hash_sparse_attn, a cached step": (hashed_step, 16384),
    "lsh_buckets": (lsh, 16384),
    "mosaic_sparse_attn": (partial(blocks, False), 49152),
    "mosaic_attn_func": (partial(blocks, True), 49152),
    "attn_topk": (block_choice, 49152),
    "sparse_mla": (partial(latent, "attend"), 8192),
    "attention_target": (partial(latent, "target"), 8192),
    "dense_attention_target": (partial(latent, "dense"), 8192),
    "topk_attn": (partial(per_head, "attend"), 8192),
    "topk_attn_target": (partial(per_head, "target"), 8192),
    "sparse_mla_decode": (partial(paged, "attend"), 8192),
    "indexer_topk_decode": (partial(paged, "select"), 8192),
    "indexer_topk": (partial(index, "topk"), 8192),
    "quantize_fp8": (partial(index, "quantize"), 8192),
    "indexer_kl_loss": (partial(index, "loss"), 8192),
    "dense_indexer_kl_loss": (partial(index, "dense"), 4096),
}


def _measure(call: Call) -> tuple[float, float, float]:
    whole = call.whole()
    return bench.median_ms(whole, budget_ms=30), bench.peak_mib(whole), call.work


def scaling() -> Iterator[Row]:
    for name, (make, tokens) in OPS.items():
        if name.startswith("topk_attn"):  # its FLOPs depend on how much the indices overlap
            continue
        (ms, mib, work), (long_ms, long_mib, long_work) = (
            _measure(make(n * tokens)) for n in (1, 10)
        )
        yield {
            "case": name,
            "T": str(tokens),
            "ms": ms,
            "ms at 10·T": long_ms,
            "FLOPs predict": ms * long_work / work,
            "peak MiB": mib,
            "peak MiB at 10·T": long_mib,
        }


def modes() -> Iterator[Row]:
    """The time in deterministic mode and with a 99 KiB card's tiles, over the usual time."""
    settings = {"deterministic": bench.repeating, "as sm_86": _as_sm_86}
    for name, (make, tokens) in OPS.items():
        row: Row = {"case": name}
        whole = make(tokens).whole()
        usual = bench.median_ms(whole, budget_ms=30)
        for column, setting in settings.items():
            with setting():
                row[column] = bench.median_ms(whole, budget_ms=30) / usual
        yield row


@contextmanager
def _as_sm_86() -> Iterator[None]:
    with ExitStack() as stack:
        for package in (deltaformer, indexer, mla, mosaic, qksparse):
            own = import_module(f"{package.__name__}._shared.dev.testing")
            stack.enter_context(own.acting_as(86))
        yield


def _burst_us(call: Callable[[], object]) -> float:
    """The time of one call among several in a row, in the quickest of a few bursts."""
    bursts = []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            call()
        torch.cuda.synchronize()
        bursts.append((time.perf_counter() - start) / 10)
    return 1e6 * min(bursts)


def _eager_and_replayed(name: str, call: Callable[[], object]) -> Row:
    return {f"{name} µs": _burst_us(call), f"{name}, replayed": _burst_us(capture(call).replay)}


def first_call_seconds(name: str) -> float:
    """Time a tiny call from its inputs to its result, compiling included."""
    x = randn(1, requires_grad=True)
    torch.autograd.grad(-x, x, x)  # PyTorch's first backward imports SymPy, whatever the op
    start = time.perf_counter()
    OPS[name][0](TINY).whole()()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _cold_seconds(name: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TRITON_CACHE_DIR": f"{empty}/triton", "TILELANG_CACHE_DIR": f"{empty}/tilelang"}
        env = {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path)}
        program = f"import every_op; print(every_op.first_call_seconds({name!r}))"
        return float(subprocess.check_output([sys.executable, "-c", program], env=env).split()[-1])


def host_times() -> Iterator[Row]:
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:  # so that none waits
        cold = dict(zip(OPS, pool.map(_cold_seconds, OPS), strict=True))
    for name, (make, _) in OPS.items():
        call = make(TINY)
        row: Row = {"case": name, "first call s": cold[name]}
        row |= _eager_and_replayed("forward", call.forward)
        if call.differentiable:
            with torch.autograd.set_multithreading_enabled(False):
                row |= _eager_and_replayed("forward + backward", call.whole())
        yield row
