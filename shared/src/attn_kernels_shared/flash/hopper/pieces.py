"""Accumulators for head sizes that are no power of two, in Gluon.

A tile's channels are a power of two, filled up with zeros. The products take it in one or two
pieces, each a power of two, and so skip most of the zeros: 96 channels cost 64 and 32, not 128.
An accumulator is `cut` before a loop and `joined` after it. No value leaves its register for that.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...tile_ops import smem
from ...tile_ops.registers import along, beside, halves, product_layout
from ...tile_ops.waiting import await_products


@gluon.jit
def _resized(x: tl.tensor, COLUMNS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Drop a tile's last columns, or add zeros after them."""
    if x.shape[1] > COLUMNS:
        x = _resized(halves(x, TILING)[0], COLUMNS, TILING)
    elif x.shape[1] < COLUMNS:
        x = _resized(beside(x, gl.full_like(x, 0), TILING), COLUMNS, TILING)
    return x


@gluon.jit
def cut(total: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """An accumulator's pieces. The second must start at a multiple of the swizzle's 64 channels."""
    SIZES: tl.constexpr = smem.piece_sizes(TILING.dim, TILING.width)
    if TILING.fp8:  # `add_fp8` needs registers for a piece twice
        return halves(total, TILING) if TILING.width > 64 else (total,)
    elif len(SIZES) > 1 and TILING.width > 64 and TILING.groups == 1:
        left, right = halves(total, TILING)
        return left, _resized(right, SIZES[1], TILING)
    else:
        return (total,)


@gluon.jit
def joined(totals: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """Undo `cut`."""
    if len(totals) > 1:
        return beside(totals[0], _resized(totals[1], totals[0].shape[1], TILING), TILING)
    else:
        return totals[0]


@gluon.jit
def start_adding(a: tl.tensor, b: gl.shared_memory_descriptor, totals: tl.tuple) -> tl.tuple:
    """Start adding a·b to the pieces, in one product each. `a` is in the registers."""
    FIRST: tl.constexpr = totals[0].shape[1]
    left = b.slice(0, FIRST, 1)
    running: tl.tuple = (
        warpgroup_mma(smem.as_operand(a, totals[0]), left, totals[0], is_async=True),
    )
    if len(totals) > 1:
        a, right = smem.as_operand(a, totals[1]), b.slice(FIRST, totals[1].shape[1], 1)
        running = running[0], warpgroup_mma(a, right, totals[1], is_async=True)
    return running


@gluon.jit
def finished(running: tl.tuple, a: tl.tensor, LATER: tl.constexpr = 0) -> tl.tuple:
    """Wait for `start_adding`, but not for the `LATER` products that were started after it."""
    done = await_products(LATER, running + (a,))  # noqa: RUF005 (Triton 3.6 cannot unpack)
    return (done[0], done[1]) if len(running) > 1 else (done[0],)


@gluon.jit
def add_fp8(
    totals: tl.tuple,
    decay: tl.tensor,
    a: tl.tensor,
    b: gl.shared_memory_descriptor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Return totals·decay + a·bᵀ. The tensor cores keep only 14 bits of a sum of FP8 products.

    Added there, a long row's small terms would be lost. So each step's sum starts from zero.
    """
    SIZE: tl.constexpr = totals[0].shape[1]
    layout: tl.constexpr = product_layout(SIZE, TILING.warps, 1, 1)
    a = gl.convert_layout(a, gl.DotOperandLayout(0, layout, k_width=4))
    decay, unset = (
        along(0, decay, totals[0], TILING),
        gl.full(totals[0].shape, 0, tl.float32, layout),
    )
    AT_ONCE: tl.constexpr = TILING.step >= TILING.width  # the scores' registers hold all pieces
    running: tl.tuple = ()
    results: tl.tuple = ()
    for i in gl.static_range(len(totals)):
        for j in gl.static_range(len(running), len(totals) if AT_ONCE else i + 1):
            columns = b.slice(j * SIZE, SIZE, 0).permute([1, 0])
            running += (warpgroup_mma(a, columns, unset, use_acc=False, is_async=True),)
        part = await_products(len(running) - 1 - i, [running[i]])
        results += (totals[i] * decay[:, None] + gl.convert_layout(part, totals[i].type.layout),)
    return results
