"""A program's tile of tokens: reading it, and its windows. The forward and backward share these."""

import triton
import triton.language as tl

from .._shared import flash
from .._shared.triton_tools.addressing import View, row_pointers


@triton.jit
def fetch_tile(
    x: View,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Fetch one head's rows from token `first` on."""
    token = first + flash.rows(TILING)
    return flash.fetch(row_pointers(x, batch, token, head), token < tokens, TILING)


@triton.jit
def _window_of(
    token: tl.tensor, window: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    start = token - token % window
    return start, start + tl.minimum(window, tokens - start)


@triton.jit
def window_walk(
    first: tl.tensor, window: tl.tensor, tokens: tl.tensor, TILING: tl.constexpr
) -> flash.Walk:
    """The local branch's walk, which is symmetric. Rows past the last token see nothing."""
    token = first + flash.rows(TILING)
    start, end = _window_of(token, window, tokens)
    top_start, top_end = _window_of(first, window, tokens)
    top = top_start, tl.where(first + TILING.rows <= tokens, top_end, 0)
    bottom = _window_of(tl.minimum(first + TILING.rows, tokens) - 1, window, tokens)
    return flash.span(start, tl.where(token < tokens, end, start), top, bottom, TILING)
