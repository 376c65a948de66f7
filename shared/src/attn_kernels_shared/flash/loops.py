"""What a kernel calls. Each function runs the portable loop or Hopper's, as its tiling says.

If the tiling has a tail, q, k and their gradients are pairs of tiles. The gradients of q and k come
without the softmax's scale.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from ..tile_ops import finite, smem, zeros
from ..tile_ops.registers import product_layout
from ..triton_tools.scoring import KernelScoring
from ..triton_tools.softmax import LN_2, NO_SCORE, normalise
from . import fp8, portable
from .hopper.backward import backward
from .hopper.backward_gathered import backward_gathered
from .hopper.backward_halves import in_halves
from .hopper.backward_queries import backward_queries
from .hopper.forward import forward, lane_sums
from .hopper.stages import allocate_keys, open_keys
from .masks.gathered import GatheredWalk
from .masks.ranges import AnyWalk
from .operands import AnyKeys, GatheredKeys, KeySums, Queries
from .order import ALL_KEYS, await_turn, pass_turn
from .step import Place


@triton.jit
def attend(
    q: tl.tensor,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the fp32 output and lse, for q from `fetch`.

    v must be finite even where it is masked, unless the walk has `has_nonfinite` set.
    """
    softmax = open_softmax(TILING)
    if TILING.gluon:
        stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
    rounding: tl.tuple = ()
    if TILING.fp8:
        q, rounding = fp8.round_queries(q, keys, TILING)
    if TILING.tail_dim == 0:
        q = (q,)
    if TILING.gluon:
        if not TILING.q_in_registers:
            q = [smem.buffer_of(part) for part in q]
        smem.fence()
        softmax = forward(softmax, q, stages, keys, walk, scoring, place, TILING, rounding)
    else:
        softmax = portable.forward(softmax, q, keys, walk, scoring, place, TILING, rounding)
    total, row_max, row_sum = close_softmax(softmax, TILING)
    out, lse = normalise(total, scoring.log2_scale, row_max, row_sum)
    if TILING.fp8:
        lse -= fp8.HEADROOM * LN_2
        if not scoring.is_edited:
            lse = tl.where(row_sum == 0, lse, lse + rounding[1] * scoring.scale)
    return out, lse


@triton.jit
def accumulate(
    softmax: tl.tuple,
    q: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tuple:
    """`attend`'s loop alone: carry a softmax on over a walk, for q's parts from `hold`.

    Cutting a walk into several changes no bit of the result.
    """
    if TILING.gluon:
        stages = open_keys(allocate_keys(keys, TILING), keys, walk, TILING)
        smem.fence()
        return forward(softmax, q, stages, keys, walk, scoring, place, TILING, ())
    else:
        return portable.forward(softmax, q, keys, walk, scoring, place, TILING, ())


@triton.jit
def open_softmax(TILING: tl.constexpr) -> tl.tuple:
    """A softmax over no keys yet."""
    VALUES: tl.constexpr = TILING.values
    if TILING.gluon:
        pairs: tl.constexpr = product_layout(TILING.step, TILING.warps)
        row_max = gl.full([TILING.rows], NO_SCORE, tl.float32, gl.SliceLayout(1, pairs))
        sums = lane_sums(gl.full([TILING.rows, TILING.step], 0, tl.float32, pairs))
    else:
        row_max = tl.full([TILING.rows], NO_SCORE, tl.float32)
        sums = tl.full([TILING.rows], 0, tl.float32)
    return zeros(VALUES), row_max, sums


@triton.jit
def close_softmax(softmax: tl.tuple, TILING: tl.constexpr) -> tl.tuple:
    """Return the weighted sum of the values, `row_max` and `row_sum`."""
    total, row_max, row_sum = softmax
    if TILING.gluon:
        own_rows: tl.constexpr = gl.SliceLayout(1, total.type.layout)
        row_max = gl.convert_layout(row_max, own_rows)
        row_sum = gl.convert_layout(tl.sum(row_sum, 1), own_rows)
    return total, row_max, row_sum


@triton.jit
def differentiate(
    k: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the walk's share to the queries' sums, and return `grad_k` and `grad_v` with theirs.

    k and v come from `fetch`. What is not finite in them counts as zero, so that it reaches only
    the queries that see it, through their statistics.
    """
    if TILING.tail_dim == 0:
        k, grad_k = (k,), (grad_k,)
    if TILING.gluon and TILING.rows > 16 * TILING.warps:
        grad_k, grad_v = in_halves(k, v, grad_k, grad_v, queries, walk, scoring, place, TILING)
    elif TILING.gluon:
        grad_k, grad_v = backward(k, v, grad_k, grad_v, queries, walk, scoring, place, TILING)
    else:
        grad_k, grad_v = portable.backward(
            k, v, grad_k, grad_v, queries, walk, scoring, place, TILING
        )
    if TILING.tail_dim == 0:
        grad_k = grad_k[0]
    return grad_k, grad_v


@triton.jit
def differentiate_queries(
    q: tl.tensor,
    grad_out: tl.tensor,
    statistics: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Return grad_q, for q and `grad_out` from `fetch`, and the rows' lse and delta.

    Masked keys and values may hold anything. With a bit mask, the walk must then say so.
    """
    TAIL: tl.constexpr = TILING.tail
    grad_q: tl.tuple = (zeros(TILING),)  # [queries, width]
    if TILING.tail_dim:
        grad_q = grad_q[0], zeros(TAIL)
    else:
        q = (q,)
    if TILING.gluon:
        grad_q = backward_queries(
            q, grad_out, grad_q, statistics, keys, walk, scoring, place, TILING
        )
    else:
        grad_q = portable.backward_queries(
            q, grad_out, grad_q, statistics, keys, walk, scoring, place, TILING
        )
    if TILING.tail_dim == 0:
        grad_q = grad_q[0]
    return grad_q


@triton.jit
def differentiate_gathered(
    q: tl.tensor,
    grad_out: tl.tensor,
    statistics: tl.tuple,
    keys: GatheredKeys,
    sums: KeySums,
    walk: GatheredWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tensor:
    """`differentiate_queries` for gathered keys, which also adds their gradients to their sums.

    What is not finite in q and `grad_out` counts as zero, so such a row needs a NaN in its lse.
    """
    TAIL: tl.constexpr = TILING.tail
    grad_q: tl.tuple = (zeros(TILING),)  # [queries, width]
    if TILING.tail_dim:
        grad_q = grad_q[0], zeros(TAIL)
    else:
        q = (q,)
    q, grad_out = [finite(part) for part in q], finite(grad_out)
    if TILING.gluon:
        grad_q = backward_gathered(
            q, grad_out, grad_q, statistics, keys, sums, walk, scoring, place, TILING
        )
    else:
        grad_q = portable.backward_gathered(
            q, grad_out, grad_q, statistics, keys, sums, walk, scoring, place, TILING
        )
    await_turn(sums, ALL_KEYS)
    pass_turn(sums, ALL_KEYS)
    if TILING.tail_dim == 0:
        grad_q = grad_q[0]
    return grad_q
