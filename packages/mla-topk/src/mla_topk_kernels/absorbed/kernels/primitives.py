"""The per-head maths that the kernels share. Scores are in base 2 inside them."""

import math

import tilelang.language as T

from ..._shared.gathering.loads import CHUNK, TILE, Buffer, Expr, heads_end, padded, thread_in_group

LOG2_E = math.log2(math.e)
NO_SCORE = -1e30  # the maximum of no scores: finite, so that subtracting it from itself is no NaN


def log2_lse(lse: Buffer, token: Expr, head: Expr, end_head: Expr = None) -> Expr:
    """lse in base 2. It is +inf, which gives probabilities of 0, for an absent or empty head."""
    present = head < heads_end(lse, end_head)
    value = T.if_then_else(present, lse[T.int64(token), head], -T.infinity("float32"))
    return T.if_then_else(value == -T.infinity("float32"), T.infinity("float32"), value * LOG2_E)


def sink_of(sink: Buffer, head: Expr) -> Expr:
    """A head's sink, or -inf for a head past the last. Without sinks the buffer is empty."""
    return T.if_then_else(head < sink.shape[0], sink[head], -T.infinity("float32"))


def logaddexp(a: Expr, b: Expr) -> Expr:
    low, high = T.Select(a > b, b, a), T.Select(a > b, a, b)  # unlike `T.max`, these keep a NaN
    rest = T.log2(1 + T.exp2((low - high) * LOG2_E)) / LOG2_E
    return T.Select(low == -T.infinity("float32"), high, high + rest)


def output_scale(shift: Expr, row_sum: Expr, sink: Expr) -> Expr:
    """What turns the accumulated values into the output. The sink only joins the denominator."""
    return T.if_then_else(row_sum == 0, 0.0, 1 / (row_sum + T.exp2(sink * LOG2_E - shift)))


@T.macro
def store_statistics(
    lse: Buffer,
    keys_lse: Buffer,
    max_logits: Buffer,
    token: Expr,
    head: Expr,
    sink: Expr,
    row_max: Expr,
    shift: Expr,
    row_sum: Expr,
) -> None:
    """Write one head's results in natural log. Those without the sink are -inf for an empty row.

    `row_sum` is the sum of 2^(score - shift).
    """
    if head < lse.shape[1]:
        of_keys = (shift + T.log2(row_sum)) / LOG2_E
        lse[T.int64(token), head] = logaddexp(of_keys, sink)
        keys_lse[T.int64(token), head] = of_keys
        max_logits[T.int64(token), head] = T.if_then_else(
            row_sum == 0, -T.infinity("float32"), row_max / LOG2_E
        )


@T.macro
def compute_delta(
    delta_shared: Buffer,
    delta: Buffer,
    out: Buffer,
    grad_out: Buffer,
    grad_lse: Buffer,
    token: Expr,
    first_head: Expr,
    end_head: Expr,
    has_keys: Expr,
) -> None:
    """delta = grad_out·out - grad_lse for a block of heads, with eight lanes to a head."""
    pair = T.alloc_local((2, 8), out.dtype)
    total = T.alloc_var("float32")
    for i in T.serial(delta_shared.shape[0] // 16):
        row = 16 * i + thread_in_group() // 8
        head = T.min(first_head + row, end_head - 1)
        total = 0.0
        for chunk in T.unroll(padded(out.shape[2]) // CHUNK):
            channel = chunk * CHUNK + thread_in_group() % 8 * 8
            if channel < out.shape[2]:
                for c in T.vectorized(8):
                    pair[0, c] = out[T.int64(token), head, channel + c]
                for c in T.vectorized(8):
                    pair[1, c] = grad_out[T.int64(token), head, channel + c]
                for c in T.unroll(8):
                    total += T.float32(pair[0, c]) * T.float32(pair[1, c])
        for level in T.unroll(3):
            total += T.shfl_xor(total, 1 << level)
        total = T.if_then_else(has_keys, total, 0.0) - grad_lse[T.int64(token), head]
        if thread_in_group() % 8 == 0:
            delta_shared[row] = total
            if first_head + row < end_head:
                delta[T.int64(token), head] = total


@T.macro
def add_mass(mass: Buffer, token: Expr, tile: Expr, p: Buffer) -> None:
    """Add a `[slots, heads]` tile of probabilities, summed over its heads, to the target."""
    sums = T.alloc_fragment((TILE,), "float32")
    T.reduce_sum(p, sums, dim=1)
    for s in T.Parallel(TILE):
        if tile * TILE + s < mass.shape[1]:
            T.atomic_add(mass[T.int64(token), tile * TILE + s], sums[s])
