"""Train a byte-level language model with DeltaFormerAttention, then sample from it."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from deltaformer_kernels import DeltaFormerAttention, DeltaFormerCache, reference
from deltaformer_kernels.demo import Mixer, make_parser, run_demo


class DeltaFormer(Mixer):
    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.layer = DeltaFormerAttention(width, heads)

    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        return self.layer(x, past_key_values=cache)[0], 0.0

    def new_cache(self) -> DeltaFormerCache:
        return DeltaFormerCache()


class DeltaFormerByDefinition(DeltaFormer):
    def forward(self, x: Tensor, cache: Any) -> tuple[Tensor, float]:
        inputs = self.layer.project(x, torch.arange(x.shape[1], device=x.device)[None])
        out = reference.dense_attn(*inputs, self.layer.head_dim**-0.5)
        return self.layer.o_proj(out.flatten(2)), 0.0


METHODS = {"deltaformer": (DeltaFormer, DeltaFormerByDefinition)}

if __name__ == "__main__":
    run_demo(METHODS, make_parser(list(METHODS)).parse_args())
