"""QK-sparse and hash attention for PyTorch, with Triton kernels tuned for Hopper."""

from . import compat
from .cache import QKSparseCache
from .layers import HashAttention, QKSparseAttention
from .ops import hash_sparse_attn, lsh_buckets, qk_sparse_attn

__version__ = "0.15.0"

__all__ = [
    "HashAttention",
    "QKSparseAttention",
    "QKSparseCache",
    "compat",
    "hash_sparse_attn",
    "lsh_buckets",
    "qk_sparse_attn",
]
