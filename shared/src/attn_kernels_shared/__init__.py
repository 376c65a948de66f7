"""What the attention kernel packages have in common.

Each of them has the parts that it uses built in as `_shared`, so several copies can be loaded at
once. The parts therefore use relative imports, keep no state and register no operator.
"""

from .accuracy import assert_accurate, get_abs_err, get_err_ratio
from .offsets import (
    lengths_from_offsets,
    offsets_from_lengths,
    prepare_offsets,
    prepare_token_indices,
)

__version__ = "0.15.0"

__all__ = [
    "assert_accurate",
    "get_abs_err",
    "get_err_ratio",
    "lengths_from_offsets",
    "offsets_from_lengths",
    "prepare_offsets",
    "prepare_token_indices",
]
