"""Launching the backward: Hopper's kernel or the portable one, with atomic adds or without."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._shared.gathering import compiling as tools
from ..._shared.gathering import fragments, sweep
from ..._shared.gathering.compiling import dtype_name, packed, rows_packed
from ..._shared.gathering.loads import TILE
from ..._shared.gathering.plan import make_plan
from ..._shared.gathering.shares import add_in_order, share_dtype
from ..._shared.runtime.sizes import ceil_div, padded_dim
from ..._shared.scoring import Scoring
from ..._shared.triton_tools.scoring import (
    for_kernel,
)
from . import config, teams
from .backward_hopper import HEADS, backward_hopper_kernel
from .backward_portable import Saved, backward_kernel
from .scoring import Maths
from .target import build_target, target


class Choice(NamedTuple):
    """How one backward runs."""

    hopper_kernel: Any  # or None, for the portable one
    team: int  # the queries that share a program
    adds_mass: bool  # whether the kernel sums the target on its way
    in_step: bool  # whether its programs sweep the keys together


def build_backward(
    q: Tensor, kv: Tensor, indices: Tensor, dim_v: int, scoring: Scoring, with_mass: bool
) -> Choice:
    """Choose the backward's kernels and start compiling them, which the forward can do early."""
    (_, heads, dim), gpu, maths = q.shape, tools.gpu_of(q), Maths.of(scoring)
    on_hopper = config.fits_hopper_backward(gpu, dim, dim_v)
    deterministic = torch.are_deterministic_algorithms_enabled()
    kernel, team = None, 1
    if on_hopper and not deterministic and maths is None:
        team = config.team_size(heads, indices.shape[1], len(kv))
    adds_mass = with_mass and not deterministic and team == 1
    in_step = on_hopper and not deterministic and sweep.sweeps(kv, indices)
    if on_hopper:
        shares = dtype_name(share_dtype(q)) if deterministic else None
        options = dtype_name(q.dtype), dim, dim_v, adds_mass, shares, team > 1, maths
        kernel = tools.build(backward_hopper_kernel, gpu, *options, own_barriers=True)
    if with_mass and not adds_mass:
        build_target(q, indices.shape[1], scoring)
    if team > 1:
        teams.build_unite(gpu)
    elif in_step:
        sweep.build_sort(gpu)
    return Choice(kernel, team, adds_mass, in_step)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    key_ranges: Tensor,
    out: Tensor,
    lse: Tensor,
    scoring: Scoring,
    with_mass: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward. See `reference.backward`."""
    (tokens, heads, dim), dim_v, gpu = q.shape, out.shape[2], tools.gpu_of(q)
    kernel, team, adds_mass, in_step = build_backward(q, kv, indices, dim_v, scoring, with_mass)
    on_hopper, deterministic = kernel is not None, torch.are_deterministic_algorithms_enabled()
    at_once = HEADS if on_hopper else config.narrow_heads(gpu, heads)
    blocks = ceil_div(heads, at_once)

    saved = Saved(*map(packed, (q, out, lse, grad_out, grad_lse)))
    kv, indices = packed(kv), rows_packed(indices)
    grad_q, delta = q.new_empty(q.shape), lse.new_empty(lse.shape)
    sums, mass = (
        lse.new_zeros(kv.shape),
        lse.new_zeros(tokens if adds_mass else 1, indices.shape[1]),
    )
    lists = indices
    if in_step and team == 1:
        lists, slots = sweep.sort_rows(indices, key_ranges, with_mass)
    plan, clock = make_plan(lists, key_ranges, len(kv), gpu), sweep.new_clock(q, in_step)
    if team > 1:
        lists, plan = teams.unite(indices, plan, team)

    def launch(part: slice, grad_kv: Tensor) -> None:
        own = Saved(*(x[part] for x in saved))
        if on_hopper:
            inputs = own.q, kv, lists[part], plan[part], *own[1:]
            results = grad_q[part], grad_kv, delta[part], mass
            kernel(*inputs, *results, clock, team, scoring.scale)
            return
        backward_kernel[(len(own.q) * blocks,)](
            saved=own,
            kv_ptr=kv,
            indices_ptr=indices[part],
            plan_ptr=plan[part],
            results=(grad_q[part], grad_kv, delta[part], mass if adds_mass else None),
            heads=heads,
            topk=indices.shape[1],
            stride=indices.stride(0),
            scoring=for_kernel(scoring),
            DIM=dim,
            DIM_V=dim_v,
            WIDTH=min(padded_dim(dim), 512),
            HEADS=at_once,
            KEYS=config.portable_keys(dim_v),
            TILE=TILE,
            SHARES=deterministic,
            num_warps=8 if dim > 128 else 4,
            num_stages=1,
            enable_fp_fusion=True,
        )

    if deterministic:
        add_in_order(launch, sums, indices, key_ranges, blocks, share_dtype(q), gpu.multiprocessors)
    else:
        launch(slice(None), sums)
    if not with_mass:
        mass = mass.new_empty(0)
    elif not adds_mass:
        mass = target(q, kv, indices, key_ranges, lse, scoring, normalize=False)
    elif in_step:
        mass = torch.empty_like(mass).scatter_(1, slots, mass)
    sums = fragments.unshuffle(sums) if on_hopper else sums
    grad_kv = sums.to(kv.dtype, memory_format=torch.contiguous_format).view(kv.shape)
    return grad_q, grad_kv, delta, mass
