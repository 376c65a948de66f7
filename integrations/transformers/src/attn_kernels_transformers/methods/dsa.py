"""DeepSeek Sparse Attention on a Llama's own heads, with a new indexer in each layer."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, StaticCompressedLayer

from dsa_indexer_kernels import IndexerConfig, LightningIndexer

from ..caching import with_cached
from ..decoder import Plan, Step
from ..dsa import grouped
from ..dsa.selection import Index, Selection, token_index
from .llama import Method, check_count, check_limit, project


class Indexer(LightningIndexer):
    """It reads the hidden states, since a Llama has no query latent."""

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Any, step: Step, cache: Any, layer_idx: int
    ) -> Index:
        cos, sin = (table.expand(len(x), -1, -1).flatten(0, 1) for table in rope)
        q, weights, k = (y.unflatten(0, x.shape[:2]) for y in self.project(x, x, (cos, sin)))
        index = token_index(q, weights, k, self.index_topk, step.layout, cache, layer_idx)
        return index._replace(averages=False)


class DSA(Method):
    cache_layers = DynamicCompressedLayer, StaticCompressedLayer

    def __init__(
        self,
        config: Any,
        *,
        topk: int,
        index_n_heads: int = 4,
        stage: str = "sparse",
        indexer_loss_weight: float | None = 1.0,
    ) -> None:
        super().__init__(config)
        self.covered = check_count("topk", topk)
        self.options = {
            "topk": self.covered,
            "index_n_heads": check_count("index_n_heads", index_n_heads),
        }
        self.train_indexers(stage, indexer_loss_weight)

    def train_indexers(self, stage: str, weight: float | None) -> None:
        Plan.train_indexers(self, stage, weight)
        self.options.update(stage=stage, indexer_loss_weight=self.indexer_loss_weight)

    def extend(self, layer: Any, device: torch.device, dtype: torch.dtype) -> None:
        hidden, size, heads = self.config.hidden_size, layer.head_dim, self.options["index_n_heads"]
        sizes = IndexerConfig(hidden, hidden, heads, size, self.options["topk"], size)
        with device:
            layer.indexer = Indexer(sizes, interleaved=False).to(dtype)

    def initial_values(self, layer: Any, generator: torch.Generator) -> dict[str, Tensor]:
        """They are distributed as PyTorch's own layers start."""
        values = {}
        for name, weight in layer.indexer.named_parameters("indexer"):
            values[name] = x = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
            if x.ndim == 2:
                x.uniform_(-1, 1, generator=generator).mul_(x.shape[1] ** -0.5)
            else:
                x.fill_(name.endswith("weight"))
        return values

    def check_limits(self) -> None:
        check_limit("topk", self.options["topk"], 8192)
        check_limit("index_n_heads", self.options["index_n_heads"], 128)

    @staticmethod
    def attend(layer: Any, x: Tensor, rope: Any, step: Step, cache: Any) -> Tensor:
        q, k, v = project(layer, x, rope)
        k, v = with_cached(k, v, step.layout, cache, layer.layer_idx)
        selection = Selection(step, cache, layer.indexer, x, rope, step, cache, layer.layer_idx)
        return grouped.attend(layer, q, k, v, selection, layer.o_proj)
