"""Which kernel a call gets, and its tile sizes."""

from typing import NamedTuple

from ..._shared.gathering.compiling import Gpu
from ..._shared.gathering.loads import CHUNK, padded

MOST_LINED_UP = 2048  # the longest rows that a program can match against their neighbours
MOST_MEMBERS = 4  # of a team, in Hopper's backward


class TargetConfig(NamedTuple):
    heads: int  # scored at once
    chunks: int  # 64-channel chunks in a step of the ring
    stages: int


class HopperTargetConfig(NamedTuple):
    heads: int  # in each of a program's two blocks
    queries: int
    stages: int


def fits_hopper_forward(gpu: Gpu, heads: int, dim: int, dim_v: int) -> bool:
    """Whether `forward_hopper` takes these sizes, and has enough heads to be the faster."""
    return gpu.wgmma and heads > 32 and dim_v == 512 and dim in (512, 576)


def fits_hopper_backward(gpu: Gpu, dim: int, dim_v: int) -> bool:
    """Whether `backward_hopper` takes these sizes."""
    return gpu.wgmma and dim >= 2 * CHUNK and dim % 32 == dim_v % CHUNK == 0 and dim_v <= 512


def team_size(heads: int, topk: int, keys: int) -> int:
    """How many queries share a program of Hopper's backward. See `teams`.

    Their unions are a copy of the indices, so dense rows, which may be one expanded row, stay out.
    """
    fits = topk <= 8192 and keys < 2 ** (31 - MOST_MEMBERS)
    return max(1, min(MOST_MEMBERS, 64 // heads)) if fits else 1


def fits_hopper_target(gpu: Gpu, heads: int, topk: int, dim: int) -> bool:
    """Whether `target_hopper` takes these sizes."""
    return gpu.wgmma and heads <= 128 and topk <= MOST_LINED_UP and dim in (512, 576)


def _is_small(gpu: Gpu) -> bool:
    """Whether the card has less shared memory than a tile of keys and 32 heads take."""
    return gpu.shared_bytes < 120 * 1024


def narrow_heads(gpu: Gpu, heads: int) -> int:
    """The heads that a program of `forward` or `backward_portable` owns."""
    return 16 if heads <= 16 or _is_small(gpu) else 32


def portable_keys(dim_v: int) -> int:
    """The keys in a step of `backward_portable`, so that it fits 99 KiB."""
    return 32 if dim_v <= 512 else 16


def hopper_target_config(heads: int) -> HopperTargetConfig:
    if heads > 32:
        return HopperTargetConfig(heads=64, queries=1 if heads > 64 else 2, stages=5)
    # At 16 heads, a shorter ring lets a second program in.
    return (
        HopperTargetConfig(heads=16, queries=2, stages=4)
        if heads <= 16
        else HopperTargetConfig(heads=32, queries=2, stages=8)
    )


def target_config(gpu: Gpu, heads: int, dim: int) -> TargetConfig:
    chunks = padded(dim) // CHUNK
    if heads > 64 and gpu.wgmma and chunks >= 8:
        # q leaves no room for a second program, so steps are long, to spread each barrier's cost.
        return (
            TargetConfig(heads=128, chunks=3, stages=3)
            if chunks == 9
            else TargetConfig(heads=128, chunks=2, stages=4)
        )
    at_once = 16 if heads <= 16 else 32 if heads <= 32 or _is_small(gpu) else 64
    return TargetConfig(heads=at_once, chunks=1, stages=min(5, chunks + 1))
