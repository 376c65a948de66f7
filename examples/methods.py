"""Each causal method as a `Mixer` of the demo's model, beside the same on its dense definition."""

import runpy
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from dsa import DSA, DSAByDefinition
from torch import Tensor, nn

from attn_kernels_shared.demo.model import Mixer
from attn_kernels_shared.layers import rope_tables, rotate
from qksparse_kernels import HashAttention, QKSparseAttention, lsh_buckets, reference
from qksparse_kernels.ops import random_keep, unit_keys

PACKAGES = Path(__file__).resolve().parents[1] / "packages"
DROP_RATE, BUCKETS = 0.3, 4


def with_rope(x: Tensor) -> Tensor:
    """Give `[B,T,H,D]` its positions, as DeltaFormer's and DSA's layers do for themselves."""
    positions = torch.arange(x.shape[1], device=x.device)[:, None]
    return rotate(x, *rope_tables(positions, x.shape[3], 10000.0, x.dtype), interleaved=False)


class Dense(Mixer):
    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        out = self.attend(*(y.transpose(1, 2) for y in (with_rope(q), with_rope(k), v)))
        return self.out(out.transpose(1, 2).flatten(2)), 0.0


class DenseByDefinition(Dense):
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        causal = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()
        scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~causal, -torch.inf)
        return scores.softmax(-1).to(v.dtype) @ v


class _Rotary:
    """Adds RoPE to the layers of `qksparse_kernels`."""

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, v = self.c_attn(x).unflatten(-1, (2, self.num_heads, -1)).unbind(2)
        q = with_rope(q)
        return q, unit_keys(q), v


class _RotaryQKSparse(_Rotary, QKSparseAttention):
    pass


class _RotaryHash(_Rotary, HashAttention):
    pass


class QKSparse(Mixer):
    def __init__(self, width: int, heads: int, context: int, drop_rate: float = DROP_RATE) -> None:
        super().__init__()
        self.layer = _RotaryQKSparse(width, heads, drop_rate)

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        return self.layer(x), 0.0


class QKSparseByDefinition(QKSparse):
    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        q, k, v = self.layer.project(x)
        buckets = [random_keep(y, self.layer.drop_rate).int() - 1 for y in (q, k)]
        out = reference.dense_attn(q, k, v, *buckets, None, True, q.shape[3] ** -0.5)
        return self.layer.c_proj(out.flatten(2)), 0.0


class Hash(Mixer):
    def __init__(self, width: int, heads: int, context: int, n_buckets: int = BUCKETS) -> None:
        super().__init__()
        self.layer = _RotaryHash(width, heads, n_buckets)

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        return self.layer(x), 0.0


class HashByDefinition(Hash):
    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        q, k, v = self.layer.project(x)
        bucket = lsh_buckets(q, self.layer.n_buckets)
        out = reference.dense_attn(q, k, v, bucket, bucket, None, False, q.shape[3] ** -0.5)
        return self.layer.c_proj(out.flatten(2)), 0.0


METHODS = {
    **runpy.run_path(str(PACKAGES / "deltaformer/examples/demo.py"))["METHODS"],
    "qksparse": (QKSparse, QKSparseByDefinition),
    "hash": (Hash, HashByDefinition),
    "dsa": (DSA, DSAByDefinition),
    "dense": (Dense, DenseByDefinition),
}
