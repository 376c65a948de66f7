"""What the attention kernel packages have in common.

This source is built into each of them as `_shared`, so several copies can be loaded at once.
It therefore uses relative imports, keeps no state and registers no operator.
"""

from .accuracy import assert_accurate, get_abs_err, get_err_ratio
from .offsets import (
    lengths_from_offsets,
    offsets_from_lengths,
    prepare_offsets,
    prepare_token_indices,
)

__version__ = "0.5.0"

__all__ = [
    "assert_accurate",
    "get_abs_err",
    "get_err_ratio",
    "lengths_from_offsets",
    "offsets_from_lengths",
    "prepare_offsets",
    "prepare_token_indices",
]
