"""`patch_dsa`, a thin call of `attn_kernels_transformers.patch`, which has more options."""

import sys
from importlib import import_module
from pathlib import Path

from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "integrations/transformers/src"))

from attn_kernels_transformers import is_patched, patch


def patch_dsa(model: nn.Module, indexer_loss_weight: float = 1.0) -> nn.Module:
    """Patch a transformers DSA model, or a peft model around one, in place, and return it."""
    if is_patched(model):
        raise ValueError("model is already patched")
    return patch(model, indexer_loss_weight=indexer_loss_weight)


def __getattr__(name: str) -> type:
    """Released programs import these two from here. A copy of this file works without them."""
    if name not in ("IndexerLosses", "PatchedAttention"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("patched_attention"), name)
