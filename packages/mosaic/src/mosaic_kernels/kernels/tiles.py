"""A program's tile of tokens: reading it, its windows and its padding. The loops share these."""

import triton
import triton.language as tl

from .._shared import flash, tile_ops
from .._shared.flash.masks import padding
from .._shared.triton_tools.addressing import View, row_pointers
from .invert import is_whole


@triton.jit
def own_tokens(
    tokens: tl.tensor,
    key_tokens: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's part of q, k and v's sums: its batch, head, first token and head's length."""
    program, tiles = tl.program_id(0), tl.cdiv(tl.maximum(tokens, key_tokens), ROWS)
    batch, head = (program // all_heads // tiles).to(tl.int64), program % all_heads
    return (
        batch,
        head,
        program // all_heads % tiles * ROWS,
        tl.where(head < heads, tokens, key_tokens),
    )


@triton.jit
def skips_sums(
    tables_ptr: tl.tensor,
    length: tl.tensor,
    block_size: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
) -> tl.tensor:
    """Whether the backward writes the gradients of `own_tokens` itself, and not through the sums.

    It does so for the keys whose lists are whole, if it is given an inverse's tables.
    """
    if tables_ptr is None:
        return False
    else:
        group = batch * kv_heads + tl.maximum(head - heads, 0) % kv_heads
        block = tl.where(head < heads, 0, first // block_size)
        return (head >= heads) & is_whole(tables_ptr, length, group, block)


@triton.jit
def stored_at(order_ptr: tl.tensor, token: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Where the caller's tensors hold some tokens, which are numbered in the blocks' order."""
    if order_ptr is not None:
        token = tl.load(order_ptr + token, valid, 0).to(tl.int32)
    return token


@triton.jit
def fetch_tile(
    x: View,
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    TILING: tl.constexpr,
    order_ptr: tl.tensor = None,
) -> tl.tensor:
    """Fetch one head's rows from token `first` on."""
    token = first + tile_ops.rows(TILING)
    rows = row_pointers(x, batch, stored_at(order_ptr, token, token < tokens), head)
    return tile_ops.fetch(rows, token < tokens, TILING)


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
    token = first + tile_ops.rows(TILING)
    start, end = _window_of(token, window, tokens)
    top_start, top_end = _window_of(first, window, tokens)
    top = top_start, tl.where(first + TILING.rows <= tokens, top_end, 0)
    bottom = _window_of(tl.minimum(first + TILING.rows, tokens) - 1, window, tokens)
    return flash.span(start, tl.where(token < tokens, end, start), top, bottom, TILING)


@triton.jit
def without_keys(
    walk: flash.Walk, padding_ptr: tl.tensor, batch: tl.tensor, padded: tl.tensor
) -> flash.Walk:
    """Leave any padding out of a walk over keys."""
    if padding_ptr is not None:
        walk = padding.with_padding_mask(walk, padding_ptr + batch.to(tl.int64) * (padded + 1))
    return walk


@triton.jit
def without_rows(
    walk: flash.Walk,
    padding_ptr: tl.tensor,
    batch: tl.tensor,
    padded: tl.tensor,
    first: tl.tensor,
    TILING: tl.constexpr,
) -> flash.Walk:
    """Let the program's own keys see nothing, where they are padding."""
    if padding_ptr is not None:
        padding_ptr += batch.to(tl.int64) * (padded + 1)
        end = tl.where(tl.load(padding_ptr + first + tile_ops.rows(TILING)) & 1 == 0, walk.end, 0)
        common_end = tl.where(
            padding.has_padding(padding_ptr, first, TILING.rows), 0, walk.common_end
        )
        walk = flash.Walk(walk.steps, walk.origin, walk.start, end, walk.common_start, common_end)
    return walk
