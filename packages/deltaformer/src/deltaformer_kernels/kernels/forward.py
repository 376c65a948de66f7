"""The forward pass, in one launch: u = v - β·a with a = P·u, and out = (1 - g)·a + g·u.

One program owns BLOCK queries of one head. It runs FlashAttention's loop over the earlier keys
with u as the values, as fast as earlier programs publish them (see `chain`), then solves the
triangular system among its own rows. That system's inverse needs the softmax's denominator but
no u, so it is computed before the wait for the previous tile. Only two products and a store
then lie between one tile's u and the next's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import padded_dim
from .._shared.triton_tools.addressing import addressable, describe
from .._shared.triton_tools.softmax import LOG2_E, NO_SCORE, softmax_step
from .chain import Schedule, publish, take_ticket, wait_for
from .config import configs_for
from .memory import load_beta, load_rows, locate, locate_padding, stat_index, store_rows
from .primitives import finish_softmax, gates, invert, solve


@triton.jit(do_not_specialize=["tokens", "heads", "ratio", "gated", "keep_a"])
def forward_kernel(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    u_desc: tl.tensor_descriptor,
    k_loop_desc: tl.tensor_descriptor,
    u_loop_desc: tl.tensor_descriptor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    u_ptr: tl.tensor,
    a_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    gate_logit_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    log2_scale: tl.tensor,
    gated: tl.tensor,
    keep_a: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
    LOOP_BLOCK: tl.constexpr,
    COPY_ENGINE: tl.constexpr,
) -> None:
    tile, head, progress_ptr = take_ticket(tiles_ptr, counters_ptr, heads)
    kv_head, first = head // ratio, tile.index * BLOCK
    k_loop = k_desc if k_loop_desc is None else k_loop_desc
    u_loop = u_desc if u_loop_desc is None else u_loop_desc
    dtype: tl.constexpr = u_ptr.dtype.element_ty

    if tile.length < tl.minimum(first + BLOCK, tile.extent):
        padding = locate_padding(tile, head, tokens, heads, BLOCK)
        zeros = tl.zeros([BLOCK, BLOCK_D], dtype)
        store_rows(out_ptr, padding, zeros, DIM)
        store_rows(u_ptr, padding, zeros, DIM)
        if keep_a:
            store_rows(a_ptr, padding, zeros, DIM)
        spare = stat_index(tile, head, tokens, heads) + first + tl.arange(0, BLOCK)
        tl.store(lse_ptr + spare, 0.0, padding.valid)
        tl.store(gate_logit_ptr + spare, 0.0, padding.valid)
    if first >= tile.length:
        return

    q = load_rows(q_desc, tile, head, first)  # [BLOCK, D]
    row_max = tl.full([BLOCK], NO_SCORE, tl.float32)
    row_sum = tl.zeros([BLOCK], tl.float32)
    a = tl.zeros([BLOCK, BLOCK_D], tl.float32)

    # All tiles but the previous one, in pipelined runs of as many as are published.
    done = 0
    while done < tile.index - 1:
        ready = tl.minimum(wait_for(progress_ptr, done + 1, COPY_ENGINE), tile.index - 1)
        for key in range(done * BLOCK, ready * BLOCK, LOOP_BLOCK):
            products = tl.dot(q, load_rows(k_loop, tile, kv_head, key).T)
            p, decay, row_max, row_sum = softmax_step(products, log2_scale, row_max, row_sum)
            a = tl.dot(p.to(dtype), load_rows(u_loop, tile, head, key), a * decay[:, None])
        done = ready

    p_previous = tl.zeros([BLOCK, BLOCK], dtype)
    if tile.index > 0:
        previous = tl.dot(q, load_rows(k_desc, tile, kv_head, first - BLOCK).T)
        previous, fade, row_max, row_sum = softmax_step(previous, log2_scale, row_max, row_sum)
        p_previous = previous.to(dtype)
        a *= fade[:, None]

    positions = first + tl.arange(0, BLOCK)
    valid = positions < tile.length
    rows = locate(tile, head, first, valid, tokens, heads)
    beta = load_beta(beta_ptr, rows)
    own = tl.dot(q, load_rows(k_desc, tile, kv_head, first).T)  # [BLOCK, BLOCK]
    p_own, norm, lse, gate_logit = finish_softmax(own, log2_scale, valid, row_max, row_sum)
    gate_logit = tl.where(gated != 0, gate_logit, float("inf"))
    stats = stat_index(tile, head, tokens, heads) + positions
    tl.store(lse_ptr + stats, lse, valid)
    tl.store(gate_logit_ptr + stats, gate_logit, valid)
    correction = invert(beta[:, None] * p_own, dtype)
    p_own = p_own.to(dtype)
    v = load_rows(v_desc, tile, kv_head, first)

    if tile.index > 0:
        wait_for(progress_ptr, tile.index, COPY_ENGINE)
        a = tl.dot(p_previous, load_rows(u_desc, tile, head, first - BLOCK), a)
    a *= norm[:, None]
    u = solve(correction, tl.where(valid[:, None], v - beta[:, None] * a, 0.0)).to(dtype)
    store_rows(u_ptr, rows, u, DIM)
    publish(progress_ptr)

    a = tl.dot(p_own, u, a)
    gate, rest = gates(gate_logit)
    store_rows(out_ptr, rows, rest[:, None] * a + gate[:, None] * u, DIM)
    if keep_a:
        store_rows(a_ptr, rows, a, DIM)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scale: float,
    gated: bool,
    keep_a: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Launch the forward pass. See `reference.forward`."""
    batch, tokens, heads, dim = q.shape
    config = configs_for(dim)["forward"]
    q, k, v = map(addressable, (q, k, v))
    out, u = q.new_empty(q.shape), q.new_empty(q.shape)
    a = q.new_empty(q.shape if keep_a else 0)
    lse, gate_logit = (q.new_empty(batch, heads, tokens, dtype=torch.float32) for _ in range(2))
    schedule = Schedule(q, offsets, lengths)
    tiles = schedule.tiles(config.block)
    forward_kernel[(tiles.shape[0] * heads,)](
        q_desc=describe(q, config.block),
        k_desc=describe(k, config.block),
        v_desc=describe(v, config.block),
        u_desc=describe(u, config.block),
        k_loop_desc=describe(k, config.loop_block) if config.loop_block != config.block else None,
        u_loop_desc=describe(u, config.loop_block) if config.loop_block != config.block else None,
        beta_ptr=beta.contiguous(),
        out_ptr=out,
        u_ptr=u,
        a_ptr=a,
        lse_ptr=lse,
        gate_logit_ptr=gate_logit,
        tiles_ptr=tiles,
        counters_ptr=schedule.counters(),
        tokens=tokens,
        heads=heads,
        ratio=heads // k.shape[2],
        log2_scale=scale * LOG2_E,
        gated=int(gated),
        keep_a=int(keep_a),
        DIM=dim,
        BLOCK_D=padded_dim(dim),
        COPY_ENGINE=architecture() >= 90,
        **config.launch_options(),
    )
    return out, u, a, lse, gate_logit
