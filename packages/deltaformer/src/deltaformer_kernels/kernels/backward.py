"""The backward pass: the keys' side, which solves the system, then the queries' side."""

from torch import Tensor

from .._shared.triton_tools.addressing import addressable
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .chain import Schedule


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
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Launch the backward pass. See `reference.backward`."""
    grad_out, q, k = map(addressable, (grad_out, q, k))
    schedule = Schedule(q, offsets, lengths)
    grad_k, grad_v, grad_beta, grad_a, statistics = backward_keys(
        grad_out, q, k, beta, u, a, lse, gate_logit, schedule, scale
    )
    grad_q = backward_queries(grad_a, statistics, q, k, u, schedule, scale)
    return grad_q, grad_k, grad_v, grad_beta
