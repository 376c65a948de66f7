"""Calls into `fragments.cuh`, the CUDA helpers of the Hopper kernels."""

import tilelang.language as T
from torch import Tensor

from .loads import Buffer, Expr, heads_end, thread_in_group


def store(
    x: Buffer, token: Expr, first_head: Expr, channel: int, values: Buffer, end_head: Expr = None
) -> Expr:
    """Store a `[64 heads, channels]` accumulator into `[T,H,channels]`, from `channel` on."""
    name = f"fragments::store<{values.shape[1]}, {x.shape[2]}>"
    corner = T.access_ptr(x[T.int64(token), first_head, channel], "w")
    return T.call_extern("void", name, corner, values.data, heads_end(x, end_head) - first_head)


def rescale(values: Buffer, factors: Buffer) -> Expr:
    """Multiply an accumulator by a factor for each row. A warp whose factors are all 1 skips it."""
    return T.call_extern(
        "void", f"fragments::rescale<{values.shape[1]}>", values.data, factors.data
    )


def within_lane(results: Buffer, values: Buffer, summed: bool) -> Expr:
    """Each row's sum or maximum, over only the columns that this lane holds."""
    name = f"fragments::within_lane<{values.shape[1]}, {int(summed)}>"
    return T.call_extern("void", name, results.data, values.data)


def across_lanes(results: Buffer, summed: bool) -> Expr:
    """Turn what `within_lane` gave into the whole row's."""
    return T.call_extern("void", f"fragments::across_lanes<{int(summed)}>", results.data)


def any_positive(by_row: Buffer) -> Expr:
    """Whether any lane of the warp holds a positive value for one of its rows."""
    return T.call_extern("bool", "fragments::any_positive", by_row.data)


def row_of(half: Expr) -> Expr:
    """The first or second of the accumulator rows that this thread holds."""
    return thread_in_group() // 32 * 16 + thread_in_group() % 32 // 4 + 8 * half


def scatter_row(target: Expr) -> Expr:
    """Which slot of a tile this thread's `target`-th reduction (of four) goes to."""
    return T.call_pure_extern("int32", "fragments::scatter_row", target)


def scatter(
    grad_kv: Buffer, channel: Expr, values: Buffer, targets: Buffer, add: bool = True
) -> Expr:
    """Add a `[64 slots, channels]` accumulator into `grad_kv` or store it, shuffled."""
    name = f"fragments::scatter<{values.shape[1]}, {grad_kv.shape[1]}, {int(add)}>"
    corner = grad_kv[0, channel]
    return T.call_extern("void", name, T.access_ptr(corner, "rw"), values.data, targets.data)


def prefetch(x: Buffer, token: Expr, first_head: Expr) -> Expr:
    """Bring up to 64 heads of `[T,H,channels]` into L2."""
    size = T.min(64, x.shape[1] - first_head) * x.shape[2] * 2
    corner = T.access_ptr(x[T.int64(token), first_head, 0], "r")
    return T.call_extern("void", "fragments::prefetch", corner, size)


def unshuffle(sums: Tensor) -> Tensor:
    """A view whose elements, in order, are those of `sums` before `scatter` shuffled them."""
    return sums.view(-1, 4, 2, 2).transpose(1, 2)
