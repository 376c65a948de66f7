"""Time Mosaic against FlexAttention and, if installed, NVIDIA's cuDNN frontend, in bf16."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from video import fp8_errors, video

from mosaic_kernels import attn_topk, maths, mosaic_attn_func, mosaic_sparse_attn, reference
from mosaic_kernels._shared.dev import bench
from mosaic_kernels._shared.dev.testing import output_and_gradients
from mosaic_kernels._shared.figures import Row
from mosaic_kernels._shared.scoring import Scoring
from mosaic_kernels.testing import make_inputs, random_blocks

BATCH, RATIO, WINDOW = 2, 4, 1024


class Case(NamedTuple):
    name: str
    tokens: int
    heads: int
    count: int
    dim: int = 64
    block_size: int = 128
    popular: int = 0

    def inputs(self) -> tuple[list[Tensor], Tensor]:
        sizes = BATCH, self.tokens, self.heads, self.dim
        return make_inputs(
            *sizes, kv_heads=self.heads // RATIO, dtype=torch.bfloat16, device="cuda"
        )

    def flops(self, window: int = 0) -> float:
        """Two products forward and five backward."""
        keys = self.count * self.block_size + window
        return 14 * BATCH * self.tokens * self.heads * self.dim * keys


STAGES = [
    Case("T=49152, 12/3 heads, n=24", 49152, 12, 24),
    Case("T=12288, 16/4 heads, n=12", 12288, 16, 12),
    Case("T=3072, 20/5 heads, n=4", 3072, 20, 4),
]
VARIANTS = [
    Case("T=49152, all choose 3 blocks", 49152, 12, 24, popular=3),
    Case("T=49152, D=128", 49152, 12, 24, dim=128),
    Case("T=49152, blocks of 64, n=48", 49152, 12, 48, block_size=64),
]


def by_query_head(indices: Tensor) -> Tensor:
    return indices.transpose(1, 2).repeat_interleave(RATIO, 1).contiguous()


def flex(indices: Tensor) -> Callable[..., Tensor]:
    """FlexAttention on blocks of 128, uncompiled, with its mask built off the clock."""
    blocks, slots = indices.shape[1], indices.shape[3]
    order = F.pad(by_query_head(indices), (0, blocks - slots))
    counts = torch.full_like(order[..., 0], slots)
    mask = BlockMask.from_kv_blocks(0 * counts, order, counts, order, BLOCK_SIZE=128)

    def attend(*qkv: Tensor) -> Tensor:
        by_head = (x.transpose(1, 2) for x in qkv)
        return flex_attention(*by_head, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return attend


def composed(indices: Tensor) -> Callable[..., Tensor]:
    """The three branches from SDPA and FlexAttention. Selection too is off the clock."""
    selected = flex(indices)

    def dense(*qkv: Tensor) -> Tensor:
        by_head = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(*by_head, enable_gqa=True).transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, weights: Tensor) -> Tensor:
        local = dense(*(x.view(-1, WINDOW, *x.shape[2:]) for x in (q, k, v))).reshape(q.shape)
        compressed = dense(*(x.unflatten(1, (-1, 128)).mean(2) for x in (q, k, v)))
        compressed = compressed.repeat_interleave(128, 1)
        return weights[0] * local + weights[1] * compressed + weights[2] * selected(q, k, v)

    return attend


def compiled(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(op, fullgraph=True, dynamic=False)


def time_cudnn(case: Case, inputs: list[Tensor], indices: Tensor, out: Tensor) -> float:
    """Its forward, with k, v and the indices repeated for each query head off the clock."""
    from cudnn.block_sparse_attention import api

    q, k, v = (x.transpose(1, 2).repeat_interleave(case.heads // x.shape[2], 1) for x in inputs)
    arguments = q.contiguous(), k, v, by_query_head(indices)
    call = partial(
        api.block_sparse_attention_forward, *arguments, sparse_block_size=case.block_size
    )
    bench.check("cuDNN", [call()["o_tensor"].transpose(1, 2)], [out])
    return bench.median_ms(call)


def selected() -> Iterator[Row]:
    for case in STAGES + VARIANTS:
        (*inputs, _), grad_out = case.inputs()
        indices = random_blocks(inputs[1], case.block_size, case.count, case.popular)
        options = case.block_size, Scoring.of(maths, case.dim**-0.5, inputs[0].shape[2])
        saved = reference.forward(*inputs, indices, *options)
        expected = [saved[0], *reference.backward(grad_out, None, *inputs, *saved, *options)]
        ours = partial(mosaic_sparse_attn, block_indices=indices, block_size=case.block_size)
        peers = {"Flex": compiled(flex(indices))} if case.block_size == 128 else {}
        for name, op in {"ours": ours, **peers}.items():
            bench.check(name, output_and_gradients(op, inputs, grad_out), expected)
            figures = bench.measure_training(op, inputs, grad_out, case.flops(), replayed=True)
            yield {"case": case.name, "implementation": name, **figures}
        if find_spec("cudnn"):
            forward_ms = time_cudnn(case, inputs, indices, expected[0])
            yield {"case": case.name, "implementation": "cuDNN", "forward ms": forward_ms}


def three_branches() -> Iterator[Row]:
    for case in STAGES:
        inputs, grad_out = case.inputs()
        peer = compiled(
            composed(attn_topk(*(reference.pool(x, 128) for x in inputs[:2]), case.count))
        )
        sizes = {"block_attn_size": WINDOW, "sparse_block_size": 128}
        ours = partial(
            mosaic_attn_func, **sizes, sparse_block_count=case.count, block_attn_only=False
        )
        bench.check("ours", *(output_and_gradients(op, inputs, grad_out) for op in (ours, peer)))
        for name, op in (("ours", ours), ("SDPA and Flex", peer)):
            figures = bench.measure_training(
                op, inputs, grad_out, case.flops(WINDOW), replayed=True
            )
            yield {"case": case.name, "implementation": name, **figures}


if __name__ == "__main__":
    suites = {"selected": selected, "branches": three_branches, "video": video, "fp8": fp8_errors}
    peers = ["triton", "nvidia-cudnn-frontend", "fastvideo-kernel"]
    bench.main(__file__, suites, ("selected", "forward + backward ms"), peers)
