"""Tile sizes and launch options, by architecture, kernel and head size."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import padded_dim
from .._shared.tile_ops import Tiling

# Each table maps the largest head size that a row serves to its tilings. "solve" and "grad_k"
# replace "solve_and_grad_k" where the two accumulators of `backward_keys` exceed the registers.
HOPPER = {
    64: {
        "forward": Tiling(rows=64, step=64, warps=4, stages=2, max_registers=128, gluon=True),
        "solve_and_grad_k": Tiling(
            rows=64, step=64, warps=4, stages=3, max_registers=168, gluon=True
        ),
        "grad_q": Tiling(rows=64, step=64, warps=4, stages=2, max_registers=128, gluon=True),
        "decode": Tiling(rows=16, step=64, warps=4, stages=3),
    },
    128: {
        "forward": Tiling(rows=128, step=128, warps=8, stages=2, gluon=True),
        "solve_and_grad_k": Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
        "grad_q": Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
        "decode": Tiling(rows=16, step=128, warps=4, stages=3),
    },
    256: {
        "forward": Tiling(rows=128, step=64, warps=8, stages=2, gluon=True),
        "solve": Tiling(rows=128, step=32, warps=8, stages=3, gluon=True),
        "grad_k": Tiling(rows=64, step=64, warps=4, stages=2, gluon=True),
        "grad_q": Tiling(rows=128, step=32, warps=8, stages=3, gluon=True),
        "decode": Tiling(rows=16, step=64, warps=4, stages=3),
    },
}

# For every other GPU. These are chosen to fit, and are not tuned.
PORTABLE = {
    64: {
        "forward": Tiling(rows=64, step=64, warps=4, stages=2),
        "solve_and_grad_k": Tiling(rows=64, step=32, warps=4, stages=2),
        "grad_q": Tiling(rows=64, step=64, warps=4, stages=2),
        "decode": Tiling(rows=16, step=64, warps=4, stages=2),
    },
    128: {
        "forward": Tiling(rows=64, step=32, warps=4, stages=2),
        "solve_and_grad_k": Tiling(rows=32, step=32, warps=4, stages=2),
        "grad_q": Tiling(rows=64, step=32, warps=4, stages=2),
        "decode": Tiling(rows=16, step=64, warps=4, stages=2),
    },
    256: {
        "forward": Tiling(rows=32, step=32, warps=4, stages=2),
        "solve": Tiling(rows=32, step=32, warps=4, stages=2),
        "grad_k": Tiling(rows=32, step=16, warps=4, stages=2),
        "grad_q": Tiling(rows=32, step=16, warps=4, stages=2),
        "decode": Tiling(rows=16, step=32, warps=4, stages=2),
    },
}


def prefetches_keys(tiling: Tiling) -> bool:
    """Whether the forward's last two tiles of keys can wait in shared memory during its loop.

    Wider ones do not fit, and with narrower ones fewer programs would share a multiprocessor.
    """
    return tiling.gluon and tiling.width == 128


def decode_programs(dim: int) -> int:
    """The decoding programs that a multiprocessor holds. More would only lengthen the merge."""
    return 2 if padded_dim(dim) == 64 else 1


def multiprocessors(x: Tensor) -> int:
    """How many multiprocessors x's GPU has. The interpreter pretends to a few."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 8


def chains_at_once(forward: bool) -> int:
    """How many (sequence, head) chains should advance together.

    With too few, programs wait on their predecessors. With too many, what they stream no longer
    shares the L2 cache. The forward has the shorter loops, and so waits more.
    """
    return 128 if forward else 64


def tiles_together(launch: str, length: int, dim: int) -> int:
    """How many tiles of a chain start together.

    They find in L2 what the first of them streams, but each waits for it at the end.
    """
    width = padded_dim(dim)
    return 8 if launch == "grad_q" else min(8, max(width // 64, length * width // 2**19))


@cache
def _tilings(arch: int, dim: int) -> dict[str, Tiling]:
    width = padded_dim(dim)
    return {
        name: replace(
            tiling,
            dim=dim,
            width=width,
            gluon=tiling.gluon and arch == 90,
            descending=name not in ("forward", "grad_q"),
        )
        for name, tiling in (HOPPER if arch in (0, 90) else PORTABLE)[width].items()
    }


def tilings_for(dim: int) -> dict[str, Tiling]:
    """The current GPU's tilings for a head size. The interpreter runs Hopper's, in Triton."""
    return _tilings(architecture(), dim)
