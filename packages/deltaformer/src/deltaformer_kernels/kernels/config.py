"""Tile sizes and launch options, by architecture, kernel and head size.

The kernels that solve keep to 64 rows a program where they can. Inverting a 128-row tile costs
eight times as much, and two small programs on a multiprocessor hide each other's waits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import padded_dim


class Config(NamedTuple):
    """How one kernel is launched."""

    block: int  # the tokens that a program owns
    loop_block: int  # the tokens that one step of its loop reads
    warps: int
    stages: int
    max_registers: int | None = None  # a cap that lets one more program share a multiprocessor

    def launch_options(self) -> dict[str, int | None]:
        return {
            "BLOCK": self.block,
            "LOOP_BLOCK": self.loop_block,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.max_registers,
            "enable_fp_fusion": True,  # Triton 3.10 turns it off by default
        }


# Each table maps the largest head size that a row serves to its configs. "solve" and "grad_k"
# replace "solve_and_grad_k" where the two accumulators of `backward_keys` exceed the registers.
HOPPER = {
    64: {
        "forward": Config(64, 64, 4, 3, max_registers=168),
        "solve_and_grad_k": Config(64, 64, 4, 3),
        "grad_q": Config(64, 64, 4, 3, max_registers=168),
        "decode": Config(16, 64, 4, 3),
    },
    128: {
        "forward": Config(64, 64, 4, 2),
        "solve_and_grad_k": Config(64, 32, 4, 3),
        "grad_q": Config(128, 64, 8, 3),
        "decode": Config(16, 128, 4, 3),
    },
    256: {
        "forward": Config(128, 64, 8, 2),
        "solve": Config(128, 32, 8, 4),
        "grad_k": Config(64, 32, 4, 4),
        "grad_q": Config(128, 32, 8, 3),
        "decode": Config(16, 64, 4, 3),
    },
}

# For every other GPU. These are chosen to fit, and are not tuned.
PORTABLE = {
    64: {
        "forward": Config(64, 64, 4, 2),
        "solve_and_grad_k": Config(64, 32, 4, 2),
        "grad_q": Config(64, 64, 4, 2),
        "decode": Config(16, 64, 4, 2),
    },
    128: {
        "forward": Config(64, 32, 4, 2),
        "solve_and_grad_k": Config(32, 32, 4, 2),
        "grad_q": Config(64, 32, 4, 2),
        "decode": Config(16, 64, 4, 2),
    },
    256: {
        "forward": Config(32, 32, 4, 2),
        "solve": Config(32, 32, 4, 2),
        "grad_k": Config(32, 16, 4, 2),
        "grad_q": Config(32, 16, 4, 2),
        "decode": Config(16, 32, 4, 2),
    },
}


def decode_programs(dim: int) -> int:
    """The decoding programs that a multiprocessor holds. More would only lengthen the merge."""
    return 2 if padded_dim(dim) == 64 else 1


def multiprocessors(x: Tensor) -> int:
    """How many multiprocessors x's GPU has. The interpreter pretends to a few."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 8


def chains_at_once(length: int, dim: int) -> int:
    """How many (sequence, head) chains of about this length should advance together.

    With too few, programs wait on their predecessors. With too many, the keys and values that
    they stream no longer share the L2 cache.
    """
    return max(16, min(64, 2**24 // (max(length, 1) * padded_dim(dim))))


def configs_for(dim: int) -> dict[str, Config]:
    """The current GPU's configs for a head size. The interpreter runs Hopper's."""
    return (HOPPER if architecture() in (0, 90) else PORTABLE)[padded_dim(dim)]
