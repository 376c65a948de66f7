"""DeepSeek Sparse Attention on a Llama's own heads, with a new indexer in each layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, StaticCompressedLayer

from dsa_indexer_kernels import IndexerConfig, LightningIndexer

from ..caching import with_cached
from ..decoder import Plan, Step
from ..dsa import grouped
from ..dsa.selection import Index, Selection, token_index
from .llama import Method, check_count, project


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

    @staticmethod
    def attend(layer: Any, x: Tensor, rope: Any, step: Step, cache: Any) -> Tensor:
        q, k, v = project(layer, x, rope)
        k, v = with_cached(k, v, step.layout, cache, layer.layer_idx)
        run_indexer = partial(layer.indexer, x, rope, step, cache, layer.layer_idx)
        return grouped.attend(layer, q, k, v, Selection(step, cache, run_indexer), layer.o_proj)
