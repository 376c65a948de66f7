"""What the current GPU is, and how much of its memory a call takes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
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
    if torch.version.hip is not None:
        raise ValueError(
            "the kernels need an NVIDIA GPU, but this is a ROCm build of PyTorch. Move the inputs "
            "to the CPU, where the reference implementation runs"
        )
    card: Any = torch.cuda.get_device_properties(index)
    shared = card.shared_memory_per_block_optin
    if 10 * card.major + card.minor < LEAST_ARCHITECTURE or shared < LEAST_SHARED_BYTES:
        raise ValueError(
            f"the kernels need compute capability 8.0 and {LEAST_SHARED_BYTES // 1024} KiB of "
            f"shared memory a block, but {card.name} has {card.major}.{card.minor} and "
            f"{shared // 1024} KiB"
        )
    if find_spec("triton"):
        with naming_the_cache_folder("Triton", "TRITON_CACHE_DIR"):
            os.makedirs(import_module("triton").knobs.cache.dir, exist_ok=True)


@contextmanager
def naming_the_cache_folder(compiler: str, variable: str) -> Iterator[None]:
    """Say what to do when a compiler cannot write the folder in which it keeps its kernels."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(
            error.errno,
            f"{compiler} keeps compiled kernels on disk, but cannot use {error.filename} "
            f"({error.strerror}). Set {variable} to a folder that you can write to",
        ) from error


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
