"""DeltaFormer attention for PyTorch, with Triton kernels tuned for Hopper."""

from .cache import DeltaFormerCache
from .layers import DeltaFormerAttention
from .ops import deltaformer_attn, deltaformer_decode, deltaformer_values

__version__ = "0.15.0"

__all__ = [
    "DeltaFormerAttention",
    "DeltaFormerCache",
    "deltaformer_attn",
    "deltaformer_decode",
    "deltaformer_values",
]
