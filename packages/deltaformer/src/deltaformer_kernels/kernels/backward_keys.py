"""The keys' side of the backward: solve for grad_a, and give the gradients of k, v and β.

    grad_v = g·grad_out + Pᵀ·grad_a        grad_a = (1 - g)·grad_out - β·grad_v

One program owns BLOCK keys of one query head. It is the forward's mirror image: tiles are counted
from the end of the sequence, so the loop over later queries needs no mask, and each publishes its
`grad_a` and `delta` for the tiles before it. Score tiles are held transposed, [keys, queries],
which lets them feed the next products straight from registers.

SOLVE and GRAD_K choose the work: both where the registers hold two accumulators, and one launch
for each where they do not.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.runtime.card import architecture
from .._shared.runtime.sizes import padded_dim
from .._shared.triton_tools.addressing import describe
from .._shared.triton_tools.softmax import LOG2_E
from .chain import Schedule, publish, take_ticket, wait_for
from .config import configs_for
from .memory import load_beta, load_rows, locate, locate_padding, read_rows, stat_index, store_rows
from .primitives import gates, invert, solve


@triton.jit
def _own_probabilities(
    k: tl.tensor, q: tl.tensor, lse_ptr: tl.tensor, positions: tl.tensor, log2_scale: tl.tensor
) -> tl.tensor:
    """Pᵀ among the tile's own tokens."""
    rows, valid = tl.arange(0, k.shape[0]), positions >= 0
    visible = valid[:, None] & (rows[:, None] < rows[None, :])
    lse = tl.load(lse_ptr + positions, valid, 0.0)
    return tl.exp2(tl.where(visible, tl.dot(k, q.T) * log2_scale - lse[None, :], -float("inf")))


@triton.jit(do_not_specialize=["tokens", "heads", "ratio"])
def backward_keys_kernel(
    q_desc: tl.tensor_descriptor,
    k_desc: tl.tensor_descriptor,
    u_desc: tl.tensor_descriptor,
    grad_out_desc: tl.tensor_descriptor,
    q_loop_desc: tl.tensor_descriptor,
    grad_a_loop_desc: tl.tensor_descriptor,
    beta_ptr: tl.tensor,
    u_ptr: tl.tensor,
    a_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    gate_logit_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    grad_a_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_logit_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    ratio: tl.tensor,
    scale: tl.tensor,
    log2_scale: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK: tl.constexpr,
    LOOP_BLOCK: tl.constexpr,
    COPY_ENGINE: tl.constexpr,
    SOLVE: tl.constexpr,
    GRAD_K: tl.constexpr,
) -> None:
    tile, head, progress_ptr = take_ticket(tiles_ptr, counters_ptr, heads)
    first = tile.length - (tile.index + 1) * BLOCK  # negative in a part-filled tile
    dtype: tl.constexpr = a_ptr.dtype.element_ty

    if (first < 0) & (tile.length < tile.extent):
        padding = locate_padding(tile, head, tokens, heads, BLOCK)
        store_rows(grad_k_ptr, padding, tl.zeros([BLOCK, BLOCK_D], dtype), DIM)
        store_rows(grad_v_ptr, padding, tl.zeros([BLOCK, BLOCK_D], dtype), DIM)
        tl.store(grad_beta_ptr + padding.base + padding.steps, 0.0, padding.valid)
    if first + BLOCK <= 0:
        return

    positions = first + tl.arange(0, BLOCK)
    valid = positions >= 0
    rows = locate(tile, head, first, valid, tokens, heads)
    stats = stat_index(tile, head, tokens, heads)
    k = load_rows(k_desc, tile, head // ratio, first)  # [BLOCK, D]

    if SOLVE:
        beta = load_beta(beta_ptr, rows)
        gate, rest = gates(tl.load(gate_logit_ptr + stats + positions, valid, 0.0))
        grad_out = load_rows(grad_out_desc, tile, head, first)
        grad_out = tl.where(valid[:, None], grad_out, 0.0)
        change = read_rows(u_ptr, rows, DIM, BLOCK_D).to(tl.float32)
        change -= read_rows(a_ptr, rows, DIM, BLOCK_D)
        grad_logit = tl.sum(grad_out * change, 1) * gate * rest
        tl.store(grad_logit_ptr + stats + positions, grad_logit, valid)

        q = load_rows(q_desc, tile, head, first)
        p_own = _own_probabilities(k, q, lse_ptr + stats, positions, log2_scale)
        correction = invert(p_own * beta[None, :], dtype)
        own = positions[:, None] == positions[None, :]
        grad_v = tl.dot(tl.where(own, gate[None, :], p_own * rest[None, :]).to(dtype), grad_out)
    if GRAD_K:
        u = load_rows(u_desc, tile, head, first)
        grad_k = tl.zeros([BLOCK, BLOCK_D], tl.float32)

    done = 0
    while done < tile.index:
        ready = wait_for(progress_ptr, done + 1, COPY_ENGINE) if SOLVE else tile.index
        for behind in range(done * BLOCK, ready * BLOCK, LOOP_BLOCK):
            query = tile.length - behind - LOOP_BLOCK
            later = stats + query + tl.arange(0, LOOP_BLOCK)
            q_later = load_rows(q_loop_desc, tile, head, query)  # [LOOP_BLOCK, D]
            grad_a_later = load_rows(grad_a_loop_desc, tile, head, query)
            products = tl.dot(k, q_later.T)  # [BLOCK, LOOP_BLOCK]
            if GRAD_K:
                grad_p = tl.dot(u, grad_a_later.T)
            p = tl.exp2(products * log2_scale - tl.load(lse_ptr + later)[None, :])
            if SOLVE:
                grad_v = tl.dot(p.to(dtype), grad_a_later, grad_v)
            if GRAD_K:
                grad_scores = p * (grad_p - tl.load(delta_ptr + later)[None, :])
                grad_k = tl.dot(grad_scores.to(dtype), q_later, grad_k)
        done = ready

    if SOLVE:
        # Rows before the sequence's start hold another's keys, and must not enter the solve.
        grad_v = solve(correction, tl.where(valid[:, None], grad_v, 0.0))
        a = read_rows(a_ptr, rows, DIM, BLOCK_D)
        grad_out = load_rows(grad_out_desc, tile, head, first)
        grad_a = (rest[:, None] * grad_out - beta[:, None] * grad_v).to(dtype)
        store_rows(grad_a_ptr, rows, grad_a, DIM)
        delta = tl.sum(grad_a.to(tl.float32) * a, 1) + grad_logit
        tl.store(delta_ptr + stats + positions, delta, valid)
        grad_beta = -tl.sum(grad_v * a, 1)
        publish(progress_ptr)
        store_rows(grad_v_ptr, rows, grad_v, DIM)
        tl.store(grad_beta_ptr + rows.base + rows.steps, grad_beta, valid)
    else:
        grad_a = read_rows(grad_a_ptr, rows, DIM, BLOCK_D)

    if GRAD_K:
        delta = tl.load(delta_ptr + stats + positions, valid, 0.0)
        grad_logit = tl.load(grad_logit_ptr + stats + positions, valid, 0.0)
        q = tl.where(valid[:, None], load_rows(q_desc, tile, head, first), 0.0)
        p_own = _own_probabilities(k, q, lse_ptr + stats, positions, log2_scale)
        grad_own = tl.where(valid[None, :], p_own * (tl.dot(u, grad_a.T) - delta[None, :]), 0.0)
        grad_own = tl.where(positions[:, None] == positions[None, :], grad_logit[:, None], grad_own)
        store_rows(grad_k_ptr, rows, tl.dot(grad_own.to(dtype), q, grad_k) * scale, DIM)


def backward_keys(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    lse: Tensor,
    gate_logit: Tensor,
    schedule: Schedule,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of k, v and β, then `grad_a`, `delta` and `grad_logit`."""
    _, tokens, heads, dim = q.shape
    configs = configs_for(dim)
    ratio = heads // k.shape[2]
    # Query heads that share a KV head each write their own part, to be summed in fp32.
    part_dtype = q.dtype if ratio == 1 else torch.float32
    grad_k, grad_v = (q.new_empty(q.shape, dtype=part_dtype) for _ in range(2))
    grad_beta, grad_a = beta.new_empty(beta.shape), q.new_empty(q.shape)
    delta, grad_logit = torch.empty_like(lse), torch.empty_like(lse)
    for launch in ["solve_and_grad_k"] if "solve_and_grad_k" in configs else ["solve", "grad_k"]:
        config = configs[launch]
        tiles = schedule.tiles(config.block)
        backward_keys_kernel[(tiles.shape[0] * heads,)](
            q_desc=describe(q, config.block),
            k_desc=describe(k, config.block),
            u_desc=describe(u, config.block),
            grad_out_desc=describe(grad_out, config.block),
            q_loop_desc=describe(q, config.loop_block),
            grad_a_loop_desc=describe(grad_a, config.loop_block),
            beta_ptr=beta.contiguous(),
            u_ptr=u,
            a_ptr=a,
            lse_ptr=lse,
            gate_logit_ptr=gate_logit,
            grad_k_ptr=grad_k,
            grad_v_ptr=grad_v,
            grad_beta_ptr=grad_beta,
            grad_a_ptr=grad_a,
            delta_ptr=delta,
            grad_logit_ptr=grad_logit,
            tiles_ptr=tiles,
            counters_ptr=schedule.counters(),
            tokens=tokens,
            heads=heads,
            ratio=ratio,
            scale=scale,
            log2_scale=scale * LOG2_E,
            DIM=dim,
            BLOCK_D=padded_dim(dim),
            COPY_ENGINE=architecture() >= 90,
            SOLVE=launch != "grad_k",
            GRAD_K=launch != "solve",
            **config.launch_options(),
        )
    if ratio > 1:
        grad_k, grad_v = (x.unflatten(2, (-1, ratio)).sum(3).to(q.dtype) for x in (grad_k, grad_v))
    return grad_k, grad_v, grad_beta, grad_a, delta, grad_logit
