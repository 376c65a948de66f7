"""What the current GPU is, and how much of its memory a call takes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

SHARED_MEMORY_LIMIT = {
    arch: 1024 * kib for arch, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
"""Bytes of shared memory that one program may use, by architecture."""

LEAST_ARCHITECTURE, LEAST_SHARED_BYTES = 80, 99 * 1024


@cache
def check_card(index: int) -> None:
    """Require a GPU that every kernel has a configuration for."""
    card: Any = torch.cuda.get_device_properties(index)
    shared = card.shared_memory_per_block_optin
    if 10 * card.major + card.minor < LEAST_ARCHITECTURE or shared < LEAST_SHARED_BYTES:
        raise ValueError(
            f"the kernels need compute capability 8.0 and {LEAST_SHARED_BYTES // 1024} KiB of "
            f"shared memory a block, but {card.name} has {card.major}.{card.minor} and "
            f"{shared // 1024} KiB"
        )


@cache
def _architecture_of(device: object) -> int:
    import triton

    return int(triton.runtime.driver.active.get_current_target().arch)


def architecture() -> int:
    """The compute capability that Triton compiles for, such as 90. It is 0 in the interpreter."""
    import triton  # here, because the CPU path does without

    if triton.knobs.runtime.interpret:
        return 0
    return _architecture_of(triton.runtime.driver.active.get_current_device())


def peak_mib(call: Callable[[], object]) -> float:
    """Return the most memory that `call` holds beyond what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
