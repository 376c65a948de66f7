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

from .._shared.runtime.sizes import ceil_div
from .config import chains_at_once
from .tiles import Tile, count_sequences, prepare_tiles, read_tile

# Each counter has a 32-byte sector to itself, so that polling one does not delay the others.
_SPACING = tl.constexpr(8)


class Schedule:
    """The tile tables of one pass. Launches with the same tile size share one."""

    def __init__(self, q: Tensor, offsets: Tensor | None, lengths: Tensor | None) -> None:
        self._q, self._offsets, self._lengths = q, offsets, lengths
        self._tables: dict[int, Tensor] = {}

    def tiles(self, block: int) -> Tensor:
        if block not in self._tables:
            (_, tokens, heads, dim), offsets = self._q.shape, self._offsets
            length = tokens if offsets is None else tokens // max(1, offsets.shape[0] - 1)
            interleave = ceil_div(chains_at_once(length, dim), heads)
            self._tables[block] = prepare_tiles(
                self._q, block, offsets=offsets, lengths=self._lengths, interleave=interleave
            )
        return self._tables[block]

    def counters(self) -> Tensor:
        """Zeroed counters for one launch: the next ticket, then one for each chain."""
        chains = count_sequences(self._q, self._offsets) * self._q.shape[2]
        return self._q.new_zeros(1 + chains, _SPACING.value, dtype=torch.int32)


@triton.jit
def take_ticket(
    tiles_ptr: tl.tensor, counters_ptr: tl.tensor, heads: tl.tensor
) -> tuple[Tile, tl.tensor, tl.tensor]:
    """Claim the next tile. Return it, its head and a pointer to its chain's counter."""
    ticket = tl.atomic_add(counters_ptr, 1, sem="relaxed")
    tile, head = read_tile(tiles_ptr, ticket // heads), ticket % heads
    return tile, head, counters_ptr + (1 + tile.sequence.to(tl.int64) * heads + head) * _SPACING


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
