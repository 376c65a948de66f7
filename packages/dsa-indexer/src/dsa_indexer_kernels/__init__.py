"""The lightning indexer of DeepSeek Sparse Attention for PyTorch, tuned for Hopper."""

from ._shared.offsets import causal_key_ranges
from .compat import indexer_bwd_interface
from .decode.ops import indexer_topk_decode, write_keys
from .layers import IndexerConfig, LightningIndexer
from .ops import indexer_kl_loss, indexer_topk, quantize_fp8
from .warmup import dense_indexer_kl_loss

__version__ = "0.15.0"

__all__ = [
    "IndexerConfig",
    "LightningIndexer",
    "causal_key_ranges",
    "dense_indexer_kl_loss",
    "indexer_bwd_interface",
    "indexer_kl_loss",
    "indexer_topk",
    "indexer_topk_decode",
    "quantize_fp8",
    "write_keys",
]
