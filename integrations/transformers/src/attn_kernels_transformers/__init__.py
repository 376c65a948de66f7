"""Run transformers models on the attention kernels: `patch` a DSA model, or `convert` another."""

from .converting import convert, from_pretrained
from .patching import indexer_parameters, is_patched, patch, unpatch
from .trainer import log_indexer_loss, scale_indexer_loss

__version__ = "0.4.0"

__all__ = [
    "convert",
    "from_pretrained",
    "indexer_parameters",
    "is_patched",
    "log_indexer_loss",
    "patch",
    "scale_indexer_loss",
    "unpatch",
]
