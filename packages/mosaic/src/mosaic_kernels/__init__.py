"""Mosaic's block-sparse attention for PyTorch, with Triton kernels tuned for Hopper."""

from .branches import mosaic_attn_func
from .grids import grid_order
from .layers import MosaicAttention, MosaicConfig
from .ops import attn_topk, block_means, mosaic_sparse_attn

__version__ = "0.15.0"

__all__ = [
    "MosaicAttention",
    "MosaicConfig",
    "attn_topk",
    "block_means",
    "grid_order",
    "mosaic_attn_func",
    "mosaic_sparse_attn",
]
