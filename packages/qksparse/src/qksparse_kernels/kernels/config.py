"""Sizes of the kernels around the attention. Those of the attention are in `_shared.flash`."""

SORT_WARPS = 8
SORT_REGISTERS = 80  # so that three programs share a multiprocessor
SORT_CHUNK = 2048  # the tokens that `sort` ranks at once. A rank must fit 16 bits
RANGE_ROWS = 512  # the tokens that a program of `ranges` searches for
COPY_SLACK = 512  # about the programs that run at once, so that the forward seldom waits for a copy
HASH_COLUMNS = 16  # the columns of R that `lsh` takes at once
DECODING_CHUNK = 1024  # the buckets that a program of `decode` reads at once
MOST_SPLITS = 32  # the programs that share one query's keys
DECODING_PROGRAMS = 2048  # as many as fill a card twice


def decoded_keys(dim: int) -> int:
    """The keys that a program of `decode` gathers at once."""
    return 64 if dim <= 64 else 32 if dim <= 128 else 16


def forward_tile(dim: int, long_runs: bool) -> int:
    """The largest tile. A small one wastes less at the ends of a run, but is slower within it."""
    return 64 if dim <= 64 and not long_runs else 128


def backward_tile(dim: int, long_runs: bool) -> int:
    """Likewise."""
    return 64 if dim <= 128 and not long_runs else 128


def heads_at_once(tokens: int, width: int) -> int:
    """How many heads advance together, tile by tile, so that all their long tiles start early.

    What more of them stream would no longer share the L2 cache.
    """
    return max(1, 2**21 // (tokens * width))
