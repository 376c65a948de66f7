"""Rounding sizes up to what tiles need."""


def ceil_div(size: int, unit: int) -> int:
    """How many units cover `size`."""
    return -(-size // unit)


def power_of_two(size: int, least: int) -> int:
    """Round up to a power of two, and to `least`."""
    return max(least, 1 << (size - 1).bit_length())


def padded_dim(dim: int) -> int:
    """The channels of a Triton tile: a power of two, and at least 64.

    Triton 3.6 compiles attention's backward wrongly on Hopper for narrower tiles, whose rows are
    shorter than the 128-byte swizzle.
    """
    return max(64, 1 << (dim - 1).bit_length())  # a Triton constexpr function can call no other
