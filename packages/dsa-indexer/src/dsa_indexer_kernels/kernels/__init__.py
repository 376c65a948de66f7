"""The kernels and their launchers, which mirror the functions of `reference`."""

from .._shared import gathering  # noqa: F401 (it must be the first to import TileLang)
from .backward import backward
from .dense import dense_kl_loss
from .loss import kl_loss
from .quantize import quantize
from .select import topk

__all__ = ["backward", "dense_kl_loss", "kl_loss", "quantize", "topk"]
