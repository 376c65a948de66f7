"""How the tiles of one sequence and head pass results along within a launch.

A program draws a ticket that names its tile, and each sequence's tiles are handed out in order.
So a program only waits for programs that are already running, and cannot deadlock, whatever
order the GPU starts them in. Each chain has a counter of finished tiles: the writer raises it
with release semantics and readers poll it with acquire semantics.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared import flash
from .._shared.runtime.sizes import ceil_div
from .config import chains_at_once, tiles_together
from .tiles import MAX_INTERLEAVE, Tile, count_sequences, prepare_tiles, read_tile

# Each counter has a 32-byte sector to itself, so that polling one does not delay the others.
_SPACING = tl.constexpr(8)


class Schedule:
    """The order of one pass's tiles. Launches with the same tile size share a table."""

    def __init__(
        self, q: Tensor, offsets: Tensor | None, lengths: Tensor | None, forward: bool = False
    ) -> None:
        self._q, self._offsets, self._lengths = q, offsets, lengths
        self._tables: dict[int, Tensor] = {}
        _, tokens, heads, _ = q.shape
        self._length = tokens if offsets is None else tokens // max(1, len(offsets) - 1)
        sequences = ceil_div(chains_at_once(forward), heads)
        self._interleave = min(sequences, count_sequences(q, offsets), MAX_INTERLEAVE)
        chains = count_sequences(q, offsets) * heads
        # The next ticket, then a counter for each chain.
        self.counters = q.new_zeros(1 + chains, _SPACING.value, dtype=torch.int32)

    def of(self, launch: str, rows: int) -> tuple[int, dict[str, Any]]:
        """A launch's programs, and the arguments from which its kernel makes its `Turns`."""
        batch, tokens, heads, dim = self._q.shape
        is_plain = self._offsets is None and self._lengths is None
        if not (is_plain or rows in self._tables):
            padding = {"offsets": self._offsets, "lengths": self._lengths}
            self._tables[rows] = prepare_tiles(
                self._q, rows, **padding, interleave=self._interleave
            )
        slots = batch * ceil_div(tokens, rows) if is_plain else self._tables[rows].shape[0]
        return slots * heads, {
            "tiles_ptr": self._tables.get(rows, self.counters),
            "counters_ptr": self.counters,
            "whole_rows": batch if is_plain else 0,
            "interleave": self._interleave,
            "together": self._interleave * tiles_together(launch, self._length, dim),
            "tokens": tokens,
            "heads": heads,
        }


class Turns(NamedTuple):
    """The order of a launch's tiles, inside its kernel."""

    tiles_ptr: tl.tensor
    whole_rows: tl.tensor  # a plain batch's size, whose tiles need no table. Otherwise 0
    interleave: tl.tensor  # how many sequences take turns, tile by tile
    together: tl.tensor  # how many tiles a head takes before the next head's turn
    tokens: tl.tensor
    heads: tl.tensor


@triton.jit
def tile_in_turn(turns: Turns, turn: tl.tensor) -> tuple[Tile, tl.tensor]:
    """A turn's tile and head."""
    slots = tl.num_programs(0) // turns.heads
    slot, head = flash.take_turns(turns.heads, slots, turns.together, turn)
    if turns.whole_rows:
        each = slots // turns.whole_rows
        row, index = flash.take_turns(each, turns.whole_rows, turns.interleave, slot)
        tile = Tile(row, row, 0 * row, turns.tokens, turns.tokens, index)
    else:
        tile = read_tile(turns.tiles_ptr, slot)
    return tile, head


@triton.jit
def progress_of(
    counters_ptr: tl.tensor, tile: Tile, head: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Point at the counter of a tile's chain."""
    return counters_ptr + (1 + tile.sequence.to(tl.int64) * heads + head) * _SPACING


@triton.jit
def take_ticket(turns: Turns, counters_ptr: tl.tensor) -> tuple[Tile, tl.tensor, tl.tensor]:
    """Claim the next tile. Return it, its head and a pointer to its chain's counter."""
    tile, head = tile_in_turn(turns, tl.atomic_add(counters_ptr, 1, sem="relaxed"))
    return tile, head, progress_of(counters_ptr, tile, head, turns.heads)


@triton.jit
def wait_for(progress_ptr: tl.tensor, count: tl.tensor, COPY_ENGINE: tl.constexpr) -> tl.tensor:
    """Wait until `count` tiles of the chain are published, and return how many are."""
    published = tl.atomic_add(progress_ptr, 0, sem="acquire")
    while published < count:
        published = tl.atomic_add(progress_ptr, 0, sem="acquire")
    if COPY_ENGINE:
        # The acquire orders ordinary loads only; the copy engine needs a fence of its own.
        tl.inline_asm_elementwise(
            "fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
    return published


@triton.jit
def publish(progress_ptr: tl.tensor) -> None:
    """Make all that this program has stored visible to the tiles after it."""
    tl.debug_barrier()  # one thread releases on behalf of all
    tl.atomic_add(progress_ptr, 1, sem="release")
