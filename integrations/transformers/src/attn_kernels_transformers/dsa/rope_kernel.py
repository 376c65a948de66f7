"""`rope.by_definition`, or its transpose. One program owns a few heads of one token."""

from dataclasses import dataclass
from functools import cache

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
    SHAPE: tl.constexpr,
) -> None:
    """Turn the rotary channels of each head, from the pointers `[heads,1]` on."""
    PAIRS: tl.constexpr = SHAPE.pairs
    SIZE: tl.constexpr = SHAPE.size
    pair, both = tl.arange(0, PAIRS)[None, :], tl.arange(0, 2 * PAIRS)[None, :]
    in_half, in_whole = real & (pair < SIZE // 2), real & (both < SIZE)
    if SHAPE.reads_neighbours:
        first, second = tl.load(x_ptrs + both, in_whole).reshape(real.shape[0], PAIRS, 2).split()
    else:
        first, second = tl.load(x_ptrs + pair, in_half), tl.load(x_ptrs + SIZE // 2 + pair, in_half)
    first, second = first * cos - second * sin, second * cos + first * sin  # [heads, pairs]
    if SHAPE.writes_neighbours:
        tl.store(out_ptrs + both, tl.interleave(first, second), in_whole)
    else:
        tl.store(out_ptrs + pair, first, in_half)
        tl.store(out_ptrs + SIZE // 2 + pair, second, in_half)


@dataclass(frozen=True)
class _Shape:
    """The kernel's constants. As one argument, they take the host less time to look up."""

    dim: int
    width: int  # of a tile
    heads: int  # in a tile
    start: int
    size: int
    pairs: int  # in a tile
    table: int  # the columns of cos and sin
    angle_step: int
    reads_neighbours: bool
    writes_neighbours: bool
    in_fp32: bool
    backwards: bool


@cache
def _shape(dim: int, table: int, turn: Turn, transposed: bool) -> _Shape:
    width, pairings = triton.next_power_of_2(dim), (turn.reads_neighbours, turn.writes_neighbours)
    return _Shape(
        dim=dim,
        width=width,
        heads=max(1, _ELEMENTS // width),
        start=turn.start,
        size=turn.size,
        pairs=triton.next_power_of_2(turn.size // 2),
        table=table,
        angle_step=2 if turn.writes_neighbours else 1,
        reads_neighbours=pairings[transposed],
        writes_neighbours=pairings[not transposed],
        in_fp32=turn.in_fp32,
        backwards=turn.backwards != transposed,
    )


@triton.jit(do_not_specialize=["tokens"])
def rope_kernel(
    tensors: tl.tuple,  # for each: x, its result, its heads and its three strides
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    table_stride: tl.tensor,  # from one row of the batch to the next
    tokens: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    batch, token = row // tokens, row % tokens
    head = tl.program_id(1).to(tl.int64) * SHAPE.heads + tl.arange(0, SHAPE.heads)[:, None]
    pair, channel = tl.arange(0, SHAPE.pairs)[None, :], tl.arange(0, SHAPE.width)[None, :]
    angle = batch * table_stride + token * SHAPE.table + pair * SHAPE.angle_step
    cos = tl.load(cos_ptr + angle, pair < SHAPE.size // 2)  # [1, pairs]
    sin = tl.load(sin_ptr + angle, pair < SHAPE.size // 2)
    if SHAPE.in_fp32:
        cos, sin = cos.to(tl.float32), sin.to(tl.float32)
    if SHAPE.backwards:
        sin = -sin

    for i in tl.static_range(len(tensors)):
        x_ptr, out_ptr, heads, batch_stride, token_stride, head_stride = tensors[i]
        x_ptrs = x_ptr + batch * batch_stride + token * token_stride + head * head_stride
        out_ptrs, real = out_ptr + (row * heads + head) * SHAPE.dim, head < heads
        if SHAPE.size < SHAPE.dim:
            after = (channel >= SHAPE.start + SHAPE.size) & (channel < SHAPE.dim)
            stays = real & ((channel < SHAPE.start) | after)
            tl.store(out_ptrs + channel, tl.load(x_ptrs + channel, stays), stays)
        _turn(x_ptrs + SHAPE.start, out_ptrs + SHAPE.start, real, cos, sin, SHAPE)


def launch(
    xs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, turn: Turn, transposed: bool
) -> tuple[Tensor, ...]:
    """Return contiguous results."""
    (batch, tokens, _, dim), (table_rows, _, table) = xs[0].shape, cos.shape
    shape, tensors, outs = _shape(dim, table, turn, transposed), [], []
    for x in xs:
        x = x if x.stride(3) == 1 else x.contiguous()
        outs.append(torch.empty_like(x, memory_format=torch.contiguous_format))
        tensors.append((x, outs[-1], x.shape[2], *x.stride()[:3]))
    with torch.cuda.device(xs[0].get_device()):
        rope_kernel[(batch * tokens, -(-max(x.shape[2] for x in xs) // shape.heads))](
            tensors=tuple(tensors),
            cos_ptr=cos.contiguous(),
            sin_ptr=sin.contiguous(),
            table_stride=0 if table_rows == 1 else tokens * table,
            tokens=tokens,
            SHAPE=shape,
            enable_fp_fusion=False,  # PyTorch rounds each product
        )
    return tuple(outs)
