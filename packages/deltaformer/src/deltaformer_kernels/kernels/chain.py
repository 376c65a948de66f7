"""How the tiles of one sequence and head pass results along within a launch.

A program's ticket names its tile, and each sequence's tiles are handed out in order. Each such
chain has a counter of finished tiles (see `_shared.triton_tools.counters`).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._shared import tile_ops
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.counters import counter_at, draw_ticket, new_counters
from .config import chains_at_once, tiles_together
from .tiles import MAX_INTERLEAVE, Tile, count_sequences, prepare_tiles, read_tile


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
        self.counters = new_counters(count_sequences(q, offsets) * heads, q.device)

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
    slot, head = tile_ops.take_turns(turns.heads, slots, turns.together, turn)
    if turns.whole_rows:
        each = slots // turns.whole_rows
        row, index = tile_ops.take_turns(each, turns.whole_rows, turns.interleave, slot)
        tile = Tile(row, row, 0 * row, turns.tokens, turns.tokens, index)
    else:
        tile = read_tile(turns.tiles_ptr, slot)
    return tile, head


@triton.jit
def progress_of(
    counters_ptr: tl.tensor, tile: Tile, head: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Point at the counter of a tile's chain."""
    return counter_at(counters_ptr, tile.sequence.to(tl.int64) * heads + head)


@triton.jit
def take_ticket(turns: Turns, counters_ptr: tl.tensor) -> tuple[Tile, tl.tensor, tl.tensor]:
    """Claim the next tile. Return it, its head and a pointer to its chain's counter."""
    tile, head = tile_in_turn(turns, draw_ticket(counters_ptr))
    return tile, head, progress_of(counters_ptr, tile, head, turns.heads)
