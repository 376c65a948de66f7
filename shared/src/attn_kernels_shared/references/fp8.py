"""The scales of FP8 caches, in plain PyTorch."""

import torch
from torch import Tensor

E4M3_MAX = 448.0


def up_to_power_of_two(x: Tensor) -> Tensor:
    """Round positive fp32 values up. NaN and infinity stay as they are."""
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((2 * mantissa).ceil() / 2, exponent)
