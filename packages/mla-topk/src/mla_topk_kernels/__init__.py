"""The attention side of DeepSeek Sparse Attention for PyTorch, tuned for Hopper."""

from ._shared.offsets import causal_key_ranges
from .absorbed.ops import attention_target, dense_attention_target, sparse_mla
from .compat import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    get_mla_metadata,
    sparse_mla_topk_reducesum_interface,
)
from .decode.ops import sparse_mla_decode, write_latents
from .latent import latent_attn
from .layers import MLAConfig, SparseMLA
from .per_head.ops import topk_attn, topk_attn_decode, topk_attn_target

__version__ = "0.16.0"

__all__ = [
    "FlashMLASchedMeta",
    "MLAConfig",
    "SparseMLA",
    "attention_target",
    "causal_key_ranges",
    "dense_attention_target",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "latent_attn",
    "sparse_mla",
    "sparse_mla_decode",
    "sparse_mla_topk_reducesum_interface",
    "topk_attn",
    "topk_attn_decode",
    "topk_attn_target",
    "write_latents",
]
