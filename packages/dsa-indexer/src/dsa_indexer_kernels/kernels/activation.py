"""The package's `maths.py` inside its kernels."""

from types import SimpleNamespace

import tilelang.language as T
import triton.language as tl

from .. import maths, reference
from .._shared.triton_tools.scoring import in_kernel

activation, times_slope = in_kernel(maths.activation), in_kernel(maths.times_slope)
TILELANG_OPS = SimpleNamespace(relu=lambda x: T.max(x, 0.0), abs=T.abs, where=T.Select)
IS_RELU = tl.constexpr(reference.SLOPES == [0, 1])  # which has a faster form on Hopper
