"""The backward pass: the keys' side, which solves the system, then the queries' side.

The keys' last programs are their longest. From Hopper on, the queries' side starts in the room that
they leave, and follows the same counters. It must then be the very next launch, and nothing that
the keys' side uses may be freed before it.
"""

import torch
from torch import Tensor

from .._shared.scoring import Scoring
from .._shared.triton_tools.addressing import addressable
from .backward_keys import Solved, backward_keys
from .backward_queries import backward_queries
from .chain import Schedule
from .config import tilings_for
from .statistics import new_statistics


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    beta: Tensor,
    u: Tensor,
    a: Tensor,
    lse: Tensor,
    gate_logit: Tensor,
    offsets: Tensor | None,
    lengths: Tensor | None,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`."""
    grad_out, q, k = map(addressable, (grad_out, q, k))
    schedule, ratio = Schedule(q, offsets, lengths), q.shape[2] // k.shape[2]
    # Query heads that share a KV head each write their own part, to be summed in fp32.
    part_dtype = q.dtype if ratio == 1 else torch.float32
    grad_k, grad_v = (q.new_empty(q.shape, dtype=part_dtype) for _ in range(2))
    grad_q, grad_beta = q.new_empty(q.shape), beta.new_empty(beta.shape)
    solved = Solved(q.new_empty(q.shape), new_statistics(lse, offsets))
    programs, turns = schedule.of("grad_q", tilings_for(q.shape[3])["grad_q"].rows)

    saved = q, k, beta.contiguous(), u, a, lse, gate_logit
    backward_keys((grad_k, grad_v, grad_beta), solved, grad_out, *saved, schedule, scoring)
    backward_queries(grad_q, solved, q, k, u, programs, turns, scoring)
    del solved
    if ratio > 1:
        grad_k, grad_v = (x.unflatten(2, (-1, ratio)).sum(3).to(q.dtype) for x in (grad_k, grad_v))
    return grad_q, grad_k, grad_v, grad_beta
