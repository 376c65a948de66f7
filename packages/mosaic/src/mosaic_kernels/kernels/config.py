"""Sizes of the kernels around the attention. Those of the attention are in `_shared.flash`."""

from torch import Tensor

from .._shared import tile_ops
from .._shared.runtime.sizes import ceil_div, padded_dim

INVERT_CHUNK = 4096  # the indices that `invert` files at once
INVERT_WARPS = 16
LEAST_PART = 8  # of a list of choosers: the backward splits none that is this short
STRETCH_BYTES = 40 * 2**20  # of one head's queries, upstream gradient and sums, to stay in L2
LEAST_STRETCH = 128  # the mean list's choosers in a stretch, to pay for adding its keys' gradients
SCORE_TILE = 64  # the query blocks, key blocks and channels that `select` scores at once
UNEVEN_SLOTS = 32  # wider rows of indices may differ enough that the long ones must start first
SLAB_PAIRS = 2**31  # of queries and keys in a launch of the backward: enough to hide its ragged end


def streaming_rows(dim: int, block_size: int | None = None) -> int:
    """The tokens that a memory-bound kernel handles at once. They lie in one block."""
    return min(tile_ops.streaming_rows(dim), tile_ops.largest_tile(block_size))


def stretches(q: Tensor) -> int:
    """The parts into which the backward would cut one head's queries."""
    return ceil_div(8 * q.shape[1] * padded_dim(q.shape[3]), STRETCH_BYTES)
