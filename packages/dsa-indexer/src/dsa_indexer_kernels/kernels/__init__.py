"""The kernels and their launchers, which mirror the functions of `reference`."""

from .backward import backward
from .dense import dense_kl_loss
from .loss import kl_loss
from .quantize import quantize
from .select import topk

__all__ = ["backward", "dense_kl_loss", "kl_loss", "quantize", "topk"]
