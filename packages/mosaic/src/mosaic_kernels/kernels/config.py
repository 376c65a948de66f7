"""Sizes of the kernels around the attention. Those of the attention are in `_shared.flash`."""

from .._shared import tile_ops

LIST_CHUNK = 32  # the indices of a row that `lists` compares at once
INVERT_CHUNK = 4096  # the indices that `invert` files at once
INVERT_WARPS = 16
DIRECT = True
LEAST_PART = 8  # of a list of choosers: the backward splits none that is this short
UNEVEN_SLOTS = 32  # wider rows of indices may differ enough that the long ones must start first
SLAB_PAIRS = 2**29  # of queries and keys in a launch of the backward: enough to hide its ragged end


def streaming_rows(dim: int, block_size: int | None = None) -> int:
    """The tokens that a memory-bound kernel handles at once. They lie in one block."""
    return min(tile_ops.streaming_rows(dim), tile_ops.largest_tile(block_size))


def score_tile(dim: int) -> int:
    """The query blocks, and the key blocks, that one program of `select` scores."""
    return 64 if dim <= 64 else 32
