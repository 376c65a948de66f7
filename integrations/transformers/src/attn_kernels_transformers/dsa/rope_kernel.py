"""`rope.by_definition`, or its transpose. One program owns a few heads of one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .rope import Turn

_ELEMENTS = 4096  # that a program copies or turns


@triton.jit
def _turn(
    x_ptrs: tl.tensor,
    out_ptrs: tl.tensor,
    real: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    SIZE: tl.constexpr,
    READS_NEIGHBOURS: tl.constexpr,
    WRITES_NEIGHBOURS: tl.constexpr,
) -> None:
    """Turn `SIZE` channels of each head, from the pointers `[heads,1]` on."""
    PAIRS: tl.constexpr = cos.shape[1]
    pair, both = tl.arange(0, PAIRS)[None, :], tl.arange(0, 2 * PAIRS)[None, :]
    in_half, in_whole = real & (pair < SIZE // 2), real & (both < SIZE)
    if READS_NEIGHBOURS:
        first, second = tl.load(x_ptrs + both, in_whole).reshape(real.shape[0], PAIRS, 2).split()
    else:
        first, second = tl.load(x_ptrs + pair, in_half), tl.load(x_ptrs + SIZE // 2 + pair, in_half)
    first, second = first * cos - second * sin, second * cos + first * sin  # [heads, pairs]
    if WRITES_NEIGHBOURS:
        tl.store(out_ptrs + both, tl.interleave(first, second), in_whole)
    else:
        tl.store(out_ptrs + pair, first, in_half)
        tl.store(out_ptrs + SIZE // 2 + pair, second, in_half)


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    xs: tl.tuple,
    outs: tl.tuple,
    heads: tl.tuple,
    strides: tl.tuple,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    table_stride: tl.tensor,  # from one row of the batch to the next
    tokens: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    TABLE: tl.constexpr,
    ANGLE_STEP: tl.constexpr,
    READS_NEIGHBOURS: tl.constexpr,
    WRITES_NEIGHBOURS: tl.constexpr,
    IN_FP32: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]
    pair, channel = tl.arange(0, PAIRS)[None, :], tl.arange(0, WIDTH)[None, :]
    angle = batch * table_stride + token * TABLE + pair * ANGLE_STEP
    cos, sin = (
        tl.load(cos_ptr + angle, pair < SIZE // 2),
        tl.load(sin_ptr + angle, pair < SIZE // 2),
    )
    if IN_FP32:
        cos, sin = cos.to(tl.float32), sin.to(tl.float32)
    if BACKWARDS:
        sin = -sin

    for i in tl.static_range(len(xs)):
        x_ptrs = xs[i] + batch * strides[i][0] + token * strides[i][1] + head * strides[i][2]
        out_ptrs, real = outs[i] + (row * heads[i] + head) * DIM, head < heads[i]
        if SIZE < DIM:
            stays = real & (channel < DIM) & ((channel < START) | (channel >= START + SIZE))
            tl.store(out_ptrs + channel, tl.load(x_ptrs + channel, stays), stays)
        x_ptrs, out_ptrs = x_ptrs + START, out_ptrs + START
        _turn(x_ptrs, out_ptrs, real, cos, sin, SIZE, READS_NEIGHBOURS, WRITES_NEIGHBOURS)


def launch(
    xs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, turn: Turn, transposed: bool
) -> tuple[Tensor, ...]:
    """Return contiguous results."""
    (batch, tokens, _, dim), heads = xs[0].shape, tuple(x.shape[2] for x in xs)
    xs = tuple(x if x.stride(3) == 1 else x.contiguous() for x in xs)
    outs = tuple(x.new_empty(x.shape) for x in xs)
    width = 1 << (dim - 1).bit_length()
    at_once = max(1, _ELEMENTS // width)
    pairings = turn.reads_neighbours, turn.writes_neighbours
    with torch.cuda.device(xs[0].get_device()):
        rope_kernel[(batch * tokens, -(-max(heads) // at_once))](
            xs=xs,
            outs=outs,
            heads=heads,
            strides=tuple(x.stride()[:3] for x in xs),
            cos_ptr=cos.contiguous(),
            sin_ptr=sin.contiguous(),
            table_stride=0 if len(cos) == 1 else tokens * cos.shape[2],
            tokens=tokens,
            DIM=dim,
            WIDTH=width,
            START=turn.start,
            SIZE=turn.size,
            PAIRS=1 << (turn.size // 2 - 1).bit_length(),
            HEADS=at_once,
            TABLE=cos.shape[2],
            ANGLE_STEP=2 if turn.writes_neighbours else 1,
            READS_NEIGHBOURS=pairings[transposed],
            WRITES_NEIGHBOURS=pairings[not transposed],
            IN_FP32=turn.in_fp32,
            BACKWARDS=turn.backwards != transposed,
            enable_fp_fusion=False,  # PyTorch rounds each product
        )
    return outs
