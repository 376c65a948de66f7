"""The attention side of DeepSeek Sparse Attention for PyTorch, tuned for Hopper."""

from ._shared.offsets import causal_key_ranges
from .compat import flash_mla_sparse_fwd, sparse_mla_topk_reducesum_interface
from .layers import MLAConfig, SparseMLA
from .ops import attention_target, dense_attention_target, sparse_mla
from .per_head.ops import topk_attn, topk_attn_target

__version__ = "0.6.0"

__all__ = [
    "MLAConfig",
    "SparseMLA",
    "attention_target",
    "causal_key_ranges",
    "dense_attention_target",
    "flash_mla_sparse_fwd",
    "sparse_mla",
    "sparse_mla_topk_reducesum_interface",
    "topk_attn",
    "topk_attn_target",
]
