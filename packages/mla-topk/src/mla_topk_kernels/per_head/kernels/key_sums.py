"""The fp32 sums of grad_v and grad_k, to which both schedules add: a row for each head and key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._shared.runtime.sizes import ceil_div
from ..._shared.tile_ops import Tiling
from ..._shared.tile_ops.registers import numbers
from ..._shared.tile_ops.scatter import add_to_rows, by_line, read_rows
from ..._shared.triton_tools.addressing import store_rows

_ROWS = 16


def new_key_sums(k: Tensor, tiling: Tiling) -> Tensor:
    return k.new_zeros(k.shape[1], len(k), tiling.channels, dtype=torch.float32)


@triton.jit
def add_to_keys(
    ptr: tl.tensor, first: tl.tensor, end: tl.tensor, parts: tl.tuple, TILING: tl.constexpr
) -> None:
    """Add the parts of some keys' rows to one head's sums. From key `end` on they must be zero."""
    for i in tl.static_range(len(parts)):
        lines = by_line(parts[i], TILING)
        key = tl.minimum(first + numbers(0, lines, TILING), end - 1)
        add_to_rows(ptr + key.to(tl.int64) * TILING.channels, lines, TILING)
        ptr += lines.shape[1]


@triton.jit(do_not_specialize=["keys", "kv_heads"])
def round_keys_kernel(
    sums_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    keys: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    VALUES: tl.constexpr = TILING.values
    head = (tl.program_id(0) % kv_heads).to(tl.int64)
    key = (tl.program_id(0) // kv_heads * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    sums_ptr += (head * keys + key) * TILING.channels
    row, real = key * kv_heads + head, key < keys
    grad_v = read_rows(sums_ptr, real, VALUES.width)  # [ROWS, width]
    store_rows(grad_v_ptr + row * VALUES.dim, real, grad_v, VALUES.dim)
    sums_ptr, grad_k_ptr = (
        sums_ptr + VALUES.width,
        grad_k_ptr + row * (TILING.dim + TILING.tail_dim),
    )
    store_rows(grad_k_ptr, real, read_rows(sums_ptr, real, TILING.width) * scale, TILING.dim)
    if TILING.tail_dim:
        tail = read_rows(sums_ptr + TILING.width, real, TILING.tail_width)
        store_rows(grad_k_ptr + TILING.dim, real, tail * scale, TILING.tail_dim)


def rounded_keys(
    sums: Tensor, k: Tensor, v: Tensor, scale: float, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """Return grad_k and grad_v."""
    (keys, kv_heads, _), grad_k, grad_v = k.shape, k.new_empty(k.shape), v.new_empty(v.shape)
    round_keys_kernel[(kv_heads * ceil_div(keys, _ROWS),)](
        sums_ptr=sums,
        grad_k_ptr=grad_k,
        grad_v_ptr=grad_v,
        keys=keys,
        kv_heads=kv_heads,
        scale=scale,
        ROWS=_ROWS,
        TILING=tiling,
        enable_fp_fusion=True,
    )
    return grad_k, grad_v
