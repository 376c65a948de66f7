"""Block-sparse attention for diffusers' Wan and Flux transformers, on Mosaic's kernels."""

from . import requirements  # noqa: F401 (it explains what the next import would fail on)
from .attention import sparse_attention
from .patching import patch, unpatch

__version__ = "0.2.0"

__all__ = ["patch", "sparse_attention", "unpatch"]
