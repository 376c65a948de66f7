"""One step's mask, for any kind of walk and in either dialect. The loops use no other."""

import triton
import triton.language as tl

from .holes import fill_holes, has_holes
from .marks import is_marked, load_marks
from .walk import AnyWalk, is_ragged, masked, visible


@triton.jit
def fetch_mask(walk: AnyWalk, step: tl.tensor, first: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Start loading what the others need for a step, whose tile starts at token `first`."""
    if TILING.marked:
        entry = tl.load(walk.entries_ptr + step)
        words_ptr = walk.words_ptr + (entry >> 1).to(tl.int64) * (4 * TILING.rows)
        return entry & 1, load_marks(words_ptr, TILING)
    else:
        return walk, first


@triton.jit
def needs_mask(mask: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """Whether some pair of the tile may not count."""
    if TILING.marked:
        return mask[0] != 0
    elif TILING.holes:
        walk, first = mask
        return is_ragged(walk, first, TILING) | has_holes(walk.holes_ptr, first, TILING.step)
    else:
        return is_ragged(mask[0], mask[1], TILING)


@triton.jit
def apply_mask(x: tl.tensor, fill: tl.constexpr, mask: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """Put `fill` in the place of the pairs of `[rows,step]` that do not count."""
    if TILING.holes:
        x = fill_holes(x, fill, mask[0], mask[1], TILING)
    if TILING.marked:
        return tl.where(is_marked(mask[1], TILING), x, fill)
    elif TILING.gluon:
        return masked(x, fill, mask[0], mask[1])
    else:
        return tl.where(visible(mask[0], mask[1], TILING), x, fill)


@triton.jit
def zero_masked(x: tl.tensor, mask: tl.tuple, TILING: tl.constexpr) -> tl.tensor:
    """Zero the pairs that do not count, if the tile has any."""
    if needs_mask(mask, TILING):
        x = apply_mask(x, 0.0, mask, TILING)
    return x
