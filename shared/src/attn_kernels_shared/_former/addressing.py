"""`addressing` as in version 0.5."""

from triton.tools.tensor_descriptor import TensorDescriptor

from ..triton_tools.addressing import *  # noqa: F403

Descriptor = TensorDescriptor
