"""Modules that several packages' layers are built from."""

import torch.nn.functional as F
from torch import Tensor, nn

from .dispatch import precise_dtype


class RMSNorm(nn.RMSNorm):
    """RMSNorm in at least fp32, whatever the dtypes of its input and weight."""

    def forward(self, x: Tensor) -> Tensor:
        precise = precise_dtype(x.dtype)
        weight = self.weight.to(precise)
        return F.rms_norm(x.to(precise), self.normalized_shape, weight, self.eps).to(x.dtype)
