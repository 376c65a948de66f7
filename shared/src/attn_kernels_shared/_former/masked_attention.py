"""`masked_attention` as in version 0.5, where `differentiate` took lse."""

from torch import Tensor

from ..references import masked_attention as _current
from ..references.masked_attention import CHUNK_SCORES, attend  # noqa: F401


def differentiate(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    lse: Tensor,
    delta: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    # lse may be that of more keys than these, whose share of the softmax is then below 1.
    share = (attend(q, k, v, visible, scale)[1] - lse).exp().where(visible.any(-1), 0)
    return _current.differentiate(
        grad_out * share[..., None], q, k, v, visible, delta * share, scale
    )
