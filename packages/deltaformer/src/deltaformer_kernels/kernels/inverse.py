"""Inverting a tile's triangular system, by block substitution.

The inverses X of diagonal blocks become those of blocks twice as large by X - X·link·X, where
`link` joins each pair. Every intermediate is part of the result, whereas the terms of a power
series can dwarf it when |β| > 1.

Blocks of a side are kept as a *stack* `[rows,side]`, one above the other, so that small ones take
narrow products.
"""

import triton
import triton.language as tl

from .._shared.tile_ops.registers import beside, halves
from .products import block_products, diagonal_places, places, product


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _choose(condition: tl.tensor, x: tl.tensor, y: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """`tl.where`, if neighbouring columns choose alike. Two values then stay in one register."""
    if TILING.gluon:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.b32 $0, $3, $4, p; }",
            "=r,r,r,r,r",
            [condition.to(tl.int32), x, y],
            dtype=x.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        return tl.where(condition, x, y)


@triton.jit
def _spread(stack: tl.tensor, ACROSS: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """A square tile with the blocks on its diagonal, or `ACROSS` from it within each pair."""
    ROWS: tl.constexpr = stack.shape[0]
    SIDE: tl.constexpr = stack.shape[1]
    for _ in tl.static_range(_log2(ROWS // SIDE)):
        stack = beside(stack, stack, TILING)
    row, column = places(ROWS, ROWS, TILING)
    return _choose(
        row // SIDE ^ ACROSS == column // SIDE,
        stack,
        (0 * row).to(tl.float32).to(stack.dtype),
        TILING,
    )


@triton.jit
def _inverses(link: tl.tensor, LEAST: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """(I - link)⁻¹ for each block of a stack."""
    ROWS: tl.constexpr = link.shape[0]
    SIDE: tl.constexpr = link.shape[1]
    if SIDE > LEAST:
        left, right = halves(link, TILING)
        is_second = places(ROWS, SIDE // 2, TILING)[0] & SIDE // 2 != 0
        inner = _inverses(_choose(is_second, right, left, TILING), LEAST, TILING)
        half = product(
            _spread(_choose(is_second, left, right, TILING), 1, TILING), inner, None, TILING
        )
        corner = product(_spread(inner, 0, TILING), half.to(link.dtype), None, TILING)
        corner = corner.to(link.dtype)
        left, right = (
            _choose(is_second, corner, inner, TILING),
            _choose(is_second, inner, corner, TILING),
        )
        inverse = beside(left, right, TILING)
    else:
        row, column = places(ROWS, SIDE, TILING)
        apart = row % SIDE ^ column  # its highest bit is the level at which the two are joined
        inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, link, 0.0)).to(link.dtype)
        for level in range(1, _log2(SIDE)):
            half = tl.where(apart >> level == 1, block_products(link, inverse, TILING), 0.0)
            inverse += block_products(inverse, half.to(link.dtype), TILING).to(link.dtype)
    return inverse


@triton.jit
def invert(strict: tl.tensor, dtype: tl.constexpr, TILING: tl.constexpr) -> tl.tensor:
    """Return (I + strict)⁻¹ - I, for a strictly lower or upper triangular tile."""
    ROWS: tl.constexpr = strict.shape[0]
    LEAST: tl.constexpr = 16 if TILING.gluon or ROWS > 64 else ROWS
    inverse = _inverses((-strict).to(dtype), LEAST, TILING)
    row, column = diagonal_places(TILING)
    return tl.where(row == column, 0.0, inverse)


@triton.jit
def solve(
    correction: tl.tensor, rhs: tl.tensor, dtype: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Apply a result of `invert`. The identity's share stays in fp32, which saves a rounding."""
    return product(correction, rhs.to(dtype), rhs, TILING)
