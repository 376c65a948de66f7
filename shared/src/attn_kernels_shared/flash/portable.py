"""FlashAttention's loops in plain Triton. Read these first.

They run on every GPU but Hopper, and in the interpreter. q and k come as tuples: one tile, and a
second for the tail of a head size such as 192. The gradients of q and k lack the softmax's scale.
"""

import triton
import triton.language as tl

from ..tile_ops import add_to_sums, finite, shuffled
from ..tile_ops.scatter import add_to_rows, by_line
from ..triton_tools.addressing import load_rows, load_tile, row_pointers
from ..triton_tools.fp8 import for_product
from ..triton_tools.scoring import KernelScoring, probabilities, score_gradients
from . import fp8
from .masks import fetch_mask, zero_masked
from .masks.gathered import GatheredWalk, listed_keys
from .masks.ranges import AnyWalk, position
from .operands import AnyKeys, GatheredKeys, KeySums, Queries
from .order import await_turn, pass_turn, tile_end
from .step import (
    Place,
    keys_probabilities,
    locate,
    masked_gradients,
    move_nan_to_keys,
    queries_gradients,
    weights,
)


@triton.jit
def load_keys(
    keys: AnyKeys, walk: AnyWalk, step: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """A step's tiles of k's parts and of v."""
    if TILING.gathered:
        key = listed_keys(walk, step, tl.arange(0, TILING.step), TILING)
        k_ptrs, every = row_pointers(keys.k, 0 * keys.head, key, keys.head), key >= 0
        k: tl.tuple = (load_rows(k_ptrs, every, TILING.dim),)
        if TILING.tail_dim:
            k = k[0], load_rows(k_ptrs + TILING.dim, every, TILING.tail_dim)
        v_ptrs = row_pointers(keys.v, 0 * keys.head, key, keys.head)
        return k, load_rows(v_ptrs, every, TILING.values.dim)
    else:
        first = position(walk, step, TILING)
        k = (load_tile(keys.k_descs[0], keys.batch, keys.k_head, first, 0),)
        if TILING.tail_dim:
            k = k[0], load_tile(keys.k_descs[1], keys.batch, keys.k_head, first, TILING.width)
        if TILING.fp8:
            v = load_tile(keys.v_desc, keys.batch, keys.v_head, fp8.values_at(first, TILING), 0)
            return (for_product(k[0]),), for_product(v).T
        else:
            return k, load_tile(keys.v_desc, keys.batch, keys.v_head, first, 0)


@triton.jit
def load_queries(queries: Queries, first: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """The tiles of q's parts and of grad_out from token `first` on, lse and delta."""
    q: tl.tuple = (load_tile(queries.q_descs[0], queries.batch, queries.head, first, 0),)
    if TILING.tail_dim:
        q = q[0], load_tile(queries.q_descs[1], queries.batch, queries.head, first, TILING.width)
    grad_out = load_tile(queries.grad_out_desc, queries.grad_out_batch, queries.head, first, 0)
    if TILING.bit_mask:
        q, grad_out = [finite(part) for part in q], finite(grad_out)
    lse = queries.statistics_desc.load([queries.lse_at + first])
    return q, grad_out, lse, queries.statistics_desc.load([queries.delta_at + first])


@triton.jit
def forward(
    softmax: tl.tuple,
    q: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
    rounding: tl.tuple,  # in FP8, from `round_queries`
) -> tl.tuple:
    """A block of queries attends to the walk's key tiles, in one pass with a running maximum."""
    total, row_max, row_sum = softmax  # [queries, value width], [queries], [queries]
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        parts, v = load_keys(keys, walk, step, TILING)
        k = parts[0]  # [keys, width]
        if TILING.bit_mask:
            k, v = move_nan_to_keys(k, v)
        products = tl.dot(q[0], k.T)  # [queries, keys]
        if TILING.tail_dim:
            products = tl.dot(q[1], parts[1].T, products)
        own: tl.tuple = ()
        if TILING.fp8:
            k_scale, v_scale = fp8.load_scales(keys, first, TILING)
            own = rounding[0] * k_scale, rounding[1]
        p, decay, row_max = weights(products, row_max, own, scoring, place, first, mask, TILING)
        row_sum = row_sum * decay + tl.sum(p, 1)
        if TILING.fp8:
            part = tl.dot(fp8.rounded(shuffled(p), keys.v_desc.dtype), v)
            total = total * decay[:, None] + part * v_scale
        else:
            total = tl.dot(p.to(v.dtype), v, total * decay[:, None])
    return total, row_max, row_sum


@triton.jit
def backward(
    k: tl.tuple,
    v: tl.tensor,
    grad_k: tl.tuple,
    grad_v: tl.tensor,
    queries: Queries,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """A block of keys meets the walk's query tiles, in five products.

    Scores are held as [keys, queries], so that p and grad_scores feed grad_v and grad_k from the
    registers. grad_q is added to fp32 sums atomically, unless the backward is split.
    """
    k, v = [finite(part) for part in k], finite(v)
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        q, grad_out, lse, delta = load_queries(queries, first, TILING)  # q: [queries, width]
        products, grad_p = tl.dot(k[0], q[0].T), tl.dot(v, grad_out.T)  # [keys, queries]
        if TILING.tail_dim:
            products = tl.dot(k[1], q[1].T, products)
        at = locate(products, scoring, place, first, True, TILING)
        p = keys_probabilities(products, lse, scoring, at, mask, TILING)
        grad_scores = score_gradients(p, grad_p, delta[None, :], products, scoring, at)
        p, grad_scores = masked_gradients(p, grad_scores, mask, v.dtype, TILING)
        grad_scores, row = grad_scores.to(v.dtype), first.to(tl.int64)
        grad_v = tl.dot(p.to(v.dtype), grad_out, grad_v)
        if not TILING.split:
            add_to_sums(queries.sums_ptr + row * TILING.width, tl.dot(grad_scores.T, k[0]), TILING)
        if TILING.tail_dim:
            grad_k = tl.dot(grad_scores, q[0], grad_k[0]), tl.dot(grad_scores, q[1], grad_k[1])
            if not TILING.split:
                grad_q_tail = tl.dot(grad_scores.T, k[1])
                add_to_sums(queries.tail_sums_ptr + row * TILING.tail_width, grad_q_tail, TILING)
        else:
            grad_k = (tl.dot(grad_scores, q[0], grad_k[0]),)  # [keys, width]
    return grad_k, grad_v


@triton.jit
def backward_queries(
    q: tl.tuple,
    grad_out: tl.tensor,
    grad_q: tl.tuple,
    statistics: tl.tuple,
    keys: AnyKeys,
    walk: AnyWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The other half of a split backward: a block of queries meets key tiles, for grad_q.

    Two of its three products repeat the first half's. In return no program adds to another's rows,
    so the result is deterministic.
    """
    lse, delta = statistics
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        k, v = load_keys(keys, walk, step, TILING)
        products, grad_p = tl.dot(q[0], k[0].T), tl.dot(grad_out, v.T)  # [queries, keys]
        if TILING.tail_dim:
            products = tl.dot(q[1], k[1].T, products)
        at = locate(products, scoring, place, first, False, TILING)
        p = probabilities(products, lse[:, None], scoring, at)
        grad_scores = score_gradients(p, grad_p, delta[:, None], products, scoring, at)
        grad_scores = zero_masked(grad_scores, mask, TILING).to(v.dtype)
        head = tl.dot(grad_scores, finite(k[0]), grad_q[0])
        if TILING.tail_dim:
            grad_q = head, tl.dot(grad_scores, finite(k[1]), grad_q[1])
        else:
            grad_q = (head,)
    return grad_q


@triton.jit
def backward_gathered(
    q: tl.tuple,
    grad_out: tl.tensor,
    grad_q: tl.tuple,
    statistics: tl.tuple,
    keys: GatheredKeys,
    sums: KeySums,
    walk: GatheredWalk,
    scoring: KernelScoring,
    place: Place,
    TILING: tl.constexpr,
) -> tl.tuple:
    """A block of queries meets gathered keys, in five products, and adds to those keys' sums."""
    lse, delta = statistics
    for step in range(walk.steps):
        first = position(walk, step, TILING)
        mask = fetch_mask(walk, step, first, TILING)
        k, v = load_keys(keys, walk, step, TILING)
        k = [finite(part) for part in k]
        products, grad_p = tl.dot(q[0], k[0].T), tl.dot(grad_out, v.T)  # [queries, keys]
        if TILING.tail_dim:
            products = tl.dot(q[1], k[1].T, products)
        at = locate(products, scoring, place, first, False, TILING)
        p = zero_masked(probabilities(products, lse[:, None], scoring, at), mask, TILING)
        grad_scores = queries_gradients(p, grad_p, delta, products, scoring, at).to(v.dtype)

        key = listed_keys(walk, step, tl.arange(0, TILING.step), TILING)
        rows, end = sums.ptr + key.to(tl.int64) * TILING.channels, tile_end(walk, step, TILING)
        await_turn(sums, end)
        add_to_rows(rows, by_line(tl.dot(p.to(v.dtype).T, grad_out), TILING), TILING)
        rows += TILING.values.width
        add_to_rows(rows, by_line(tl.dot(grad_scores.T, q[0]), TILING), TILING)
        if TILING.tail_dim:
            grad_tail = by_line(tl.dot(grad_scores.T, q[1]), TILING)
            add_to_rows(rows + TILING.width, grad_tail, TILING)
            grad_q = tl.dot(grad_scores, k[0], grad_q[0]), tl.dot(grad_scores, k[1], grad_q[1])
        else:
            grad_q = (tl.dot(grad_scores, k[0], grad_q[0]),)
        pass_turn(sums, end)
    return grad_q
