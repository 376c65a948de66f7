"""How the tiles of one sequence and head pass results along within a launch.

A program draws a ticket that names its tile, and each sequence's tiles are handed out in order.
So a program only waits for programs that are already running, and cannot deadlock, whatever
order the GPU starts them in. Each chain has a counter of finished tiles: the writer raises it
with release semantics and readers poll it with acquire semantics.
"""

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
    """The tile tables of one pass. Launches with the same tile size share one."""

    def __init__(
        self, q: Tensor, offsets: Tensor | None, lengths: Tensor | None, forward: bool = False
    ) -> None:
        self._q, self.offsets, self._lengths = q, offsets, lengths
        self._tables: dict[int, Tensor] = {}
        _, tokens, heads, self._dim = q.shape
        self._length = tokens if offsets is None else tokens // max(1, len(offsets) - 1)
        sequences = ceil_div(chains_at_once(forward), heads)
        self._interleave = min(sequences, count_sequences(q, offsets), MAX_INTERLEAVE)

    def tiles(self, block: int) -> Tensor:
        if block not in self._tables:
            padding = {"offsets": self.offsets, "lengths": self._lengths}
            self._tables[block] = prepare_tiles(
                self._q, block, **padding, interleave=self._interleave
            )
        return self._tables[block]

    def together(self, launch: str) -> int:
        """How many rows of the table a head takes before the next head's turn."""
        return self._interleave * tiles_together(launch, self._length, self._dim)

    def counters(self) -> Tensor:
        """Zeroed counters for one launch: the next ticket, then one for each chain."""
        chains = count_sequences(self._q, self.offsets) * self._q.shape[2]
        return self._q.new_zeros(1 + chains, _SPACING.value, dtype=torch.int32)


@triton.jit
def tile_in_turn(
    tiles_ptr: tl.tensor, turn: tl.tensor, heads: tl.tensor, together: tl.tensor
) -> tuple[Tile, tl.tensor]:
    """A turn's tile and head. The heads take turns at `together` rows of the table."""
    slot, head = flash.take_turns(heads, tl.num_programs(0) // heads, together, turn)
    return read_tile(tiles_ptr, slot), head


@triton.jit
def progress_of(
    counters_ptr: tl.tensor, tile: Tile, head: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Point at the counter of a tile's chain."""
    return counters_ptr + (1 + tile.sequence.to(tl.int64) * heads + head) * _SPACING


@triton.jit
def take_ticket(
    tiles_ptr: tl.tensor, counters_ptr: tl.tensor, heads: tl.tensor, together: tl.tensor
) -> tuple[Tile, tl.tensor, tl.tensor]:
    """Claim the next tile. Return it, its head and a pointer to its chain's counter."""
    ticket = tl.atomic_add(counters_ptr, 1, sem="relaxed")
    tile, head = tile_in_turn(tiles_ptr, ticket, heads, together)
    return tile, head, progress_of(counters_ptr, tile, head, heads)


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
