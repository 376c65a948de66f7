"""How the programs of one launch hand results to each other, through counters that start at zero.

A program draws a ticket that names its work, and waits only for the work of earlier tickets. Their
programs are already running, so nothing deadlocks, whatever order the GPU starts them in. A writer
raises a counter with release semantics, and readers poll it with acquire semantics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each counter has a 32-byte sector to itself, so that polling one does not delay the others.
_SPACING = tl.constexpr(8)


def new_counters(count: int, device: torch.device) -> Tensor:
    """The next ticket, then `count` counters."""
    return torch.zeros(1 + count, _SPACING.value, dtype=torch.int32, device=device)


@triton.jit
def draw_ticket(counters_ptr: tl.tensor) -> tl.tensor:
    """Number the programs from 0, in the order in which they ask."""
    return tl.atomic_add(counters_ptr, 1, sem="relaxed")


@triton.jit
def counter_at(counters_ptr: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Point at one of the counters."""
    return counters_ptr + (1 + index.to(tl.int64)) * _SPACING


@triton.jit
def wait_for(counter_ptr: tl.tensor, count: tl.tensor, COPY_ENGINE: tl.constexpr) -> tl.tensor:
    """Wait until `count` programs have signalled, and return how many have."""
    signalled = tl.atomic_add(counter_ptr, 0, sem="acquire")
    while signalled < count:
        signalled = tl.atomic_add(counter_ptr, 0, sem="acquire")
    if COPY_ENGINE:
        # The acquire orders ordinary loads only; the copy engine needs a fence of its own.
        tl.inline_asm_elementwise(
            "fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )
    return signalled


@triton.jit
def signal(counter_ptr: tl.tensor) -> None:
    """Make all that this program has stored visible to those that wait for the counter."""
    tl.debug_barrier()  # one thread releases on behalf of all
    tl.atomic_add(counter_ptr, 1, sem="release")
