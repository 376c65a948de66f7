"""Sizes of the kernels around the attention. Those of the attention are in `_shared.flash`."""

SORT_CHUNK = 4096  # the tokens that `sort` ranks at once. A rank must fit 16 bits.
SORT_WARPS = 8
RANGE_ROWS = 512  # the tokens that a program of `ranges` searches for
HASH_COLUMNS = 16  # the columns of R that `lsh` takes at once


def block_size(dim: int) -> int:
    """The largest tile. Small ones waste less at the ends of a run, and at D=64 are as fast."""
    return 64 if dim <= 64 else 128


def heads_at_once(tokens: int, width: int) -> int:
    """How many heads advance together, tile by tile, so that all their long tiles start early.

    What more of them stream would no longer share the L2 cache.
    """
    return max(1, 2**21 // (tokens * width))
