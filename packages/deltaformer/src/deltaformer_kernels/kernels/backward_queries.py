"""The queries' side of the backward: the gradient of q.

    grad_scores = P ∘ (grad_a·uᵀ - delta) + diag(grad_logit)        grad_q = scale·grad_scores·k

One program owns BLOCK queries of one head, and waits for nothing. Recomputing P here costs two
more products than adding into grad_q from the keys' side would. In return there is no fp32
copy of grad_q, no atomic traffic, and gradients repeat bit for bit.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.sizes import padded_dim
from .._shared.triton_tools.addressing import describe
from .._shared.triton_tools.softmax import LOG2_E
from .chain import Schedule
from .config import configs_for
from .memory import load_rows, locate, stat_index, store_rows
from .tiles import read_tile


@triton.jit(do_not_specialize=["tokens", "heads", "ratio"])
def backward_queries_kernel(
    q_desc: tl.tensor_descriptor,
    grad_a_desc: tl.tensor_descriptor,
    k_loop_desc: tl.tensor_descriptor,
    u_loop_desc: tl.tensor_descriptor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_logit_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
    LOOP_BLOCK: tl.constexpr,
) -> None:
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest loops start first
    tile, head = read_tile(tiles_ptr, program // heads), program % heads
    kv_head, first = head // ratio, tile.index * BLOCK
    dtype: tl.constexpr = grad_q_ptr.dtype.element_ty
    positions = first + tl.arange(0, BLOCK)
    valid = positions < tile.length

    grad_q = tl.zeros([BLOCK, BLOCK_D], tl.float32)
    if first < tile.length:
        stats = stat_index(tile, head, tokens, heads) + positions
        lse = tl.load(lse_ptr + stats, valid, 0.0)[:, None]
        delta = tl.load(delta_ptr + stats, valid, 0.0)[:, None]
        grad_logit = tl.load(grad_logit_ptr + stats, valid, 0.0)[:, None]
        q = load_rows(q_desc, tile, head, first)  # [BLOCK, D]
        grad_a = load_rows(grad_a_desc, tile, head, first)

        for key in range(0, first, LOOP_BLOCK):
            k = load_rows(k_loop_desc, tile, kv_head, key)  # [LOOP_BLOCK, D]
            products = tl.dot(q, k.T)  # [BLOCK, LOOP_BLOCK]
            grad_p = tl.dot(grad_a, load_rows(u_loop_desc, tile, head, key).T)
            grad_scores = tl.exp2(products * log2_scale - lse) * (grad_p - delta)
            grad_q = tl.dot(grad_scores.to(dtype), k, grad_q)

        for key in range(first, tl.minimum(first + BLOCK, tile.length), LOOP_BLOCK):
            keys = key + tl.arange(0, LOOP_BLOCK)
            k = load_rows(k_loop_desc, tile, kv_head, key)
            products = tl.dot(q, k.T)
            grad_p = tl.dot(grad_a, load_rows(u_loop_desc, tile, head, key).T)
            grad_scores = tl.exp2(products * log2_scale - lse) * (grad_p - delta)
            diagonal = tl.where(positions[:, None] == keys[None, :], grad_logit, 0.0)
            grad_scores = tl.where(positions[:, None] > keys[None, :], grad_scores, diagonal)
            k = tl.where(keys[:, None] < tile.length, k, 0.0)
            grad_q = tl.dot(grad_scores.to(dtype), k, grad_q)

    grad_q = tl.where(valid[:, None], grad_q * scale, 0.0)
    rows = locate(tile, head, first, positions < tile.extent, tokens, heads)
    store_rows(grad_q_ptr, rows, grad_q, DIM)


def backward_queries(
    grad_a: Tensor,
    delta: Tensor,
    grad_logit: Tensor,
    q: Tensor,
    k: Tensor,
    u: Tensor,
    lse: Tensor,
    schedule: Schedule,
    scale: float,
) -> Tensor:
    """Return the gradient of q, from what `backward_keys` solved."""
    _, tokens, heads, dim = q.shape
    config = configs_for(dim)["grad_q"]
    grad_q = q.new_empty(q.shape)
    tiles = schedule.tiles(config.block)
    backward_queries_kernel[(tiles.shape[0] * heads,)](
        q_desc=describe(q, config.block),
        grad_a_desc=describe(grad_a, config.block),
        k_loop_desc=describe(k, config.loop_block),
        u_loop_desc=describe(u, config.loop_block),
        lse_ptr=lse,
        delta_ptr=delta,
        grad_logit_ptr=grad_logit,
        grad_q_ptr=grad_q,
        tiles_ptr=tiles,
        tokens=tokens,
        heads=heads,
        ratio=heads // k.shape[2],
        scale=scale,
        log2_scale=scale * LOG2_E,
        DIM=dim,
        BLOCK_D=padded_dim(dim),
        **config.launch_options(),
    )
    return grad_q
