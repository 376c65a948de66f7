"""What the current GPU is, and how much of its memory a call takes."""

from collections.abc import Callable
from functools import cache

import torch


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
