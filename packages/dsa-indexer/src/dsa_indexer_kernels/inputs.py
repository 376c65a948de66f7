"""The argument checks that the public functions share."""

import torch
from torch import Tensor

from ._shared import checks
from ._shared.offsets import prepare_key_ranges, with_a_row
from ._shared.tangents import refuse_tangents

MAX_HEADS = 128
MAX_TOPK = 8192  # the chosen keys wait in shared memory


def check_queries(q: Tensor, weights: Tensor) -> None:
    checks.check_shape("q", q, "T H D")
    tokens, heads, _ = q.shape
    checks.check_shape("weights", weights, "T H", T=tokens, H=heads)
    checks.check_dtype("weights", weights, checks.FLOAT_DTYPES)
    checks.check_same_device(q=q, weights=weights)
    refuse_tangents(weights=weights)
    checks.check_head_size("q", q)
    if heads == 0 or (q.is_cuda and heads > MAX_HEADS):
        raise ValueError(f"q must have from 1 to {MAX_HEADS} heads, got {heads}")


def check_shapes(q: Tensor, weights: Tensor, k: Tensor) -> None:
    check_queries(q, weights)
    checks.check_shape("k", k, "S D", D=q.shape[2])
    checks.check_same_device(q=q, k=k)
    check_keys_of_a_query("k", k.shape[0])


def check_keys_of_a_query(name: str, keys: int) -> None:
    """A query's scores must fit the scratch memory."""
    if keys > checks.MAX_CAPACITY:
        raise ValueError(f"{name} must have at most {checks.MAX_CAPACITY} keys, got {keys}")


def check_topk(topk: int, q: Tensor) -> int:
    topk = checks.check_integer("topk", topk, least=0, most=2**20)
    if q.is_cuda and topk > MAX_TOPK:
        raise ValueError(f"topk must be at most {MAX_TOPK} on CUDA, got {topk}")
    return topk


def prepare(
    q: Tensor,
    weights: Tensor,
    k: Tensor,
    offsets: Tensor | None,
    key_ranges: Tensor | None,
    sm_scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Check the inputs. Return q and k in the working dtype, key ranges and a positive scale."""
    check_shapes(q, weights, k)
    q, k = checks.to_working_dtype(q=q, k=k)
    key_ranges = prepare_key_ranges(q.shape[0], k.shape[0], q.device, offsets, key_ranges)
    q, scale = checks.with_positive_scale(q, checks.resolve_scale("sm_scale", sm_scale, q.shape[2]))
    return q, with_a_row(k), key_ranges, scale


def per_slot(name: str, x: Tensor, indices: Tensor, q: Tensor) -> Tensor:
    """Check a value for each slot, and return it in the precise dtype, without gradient."""
    x = checks.to_precise_dtype(name, x, "T K", q, T=indices.shape[0], K=indices.shape[1])
    return x.detach() if x.requires_grad else x


def check_fp8(name: str, x: Tensor) -> None:
    """Require rows that the kernels can read."""
    if x.is_cuda and x.dtype == torch.float8_e4m3fn and x.shape[-1] % 16:
        raise ValueError(f"{name}'s head size must be a multiple of 16 in FP8, got {x.shape[-1]}")


def check_scale_fmt(scale_fmt: object) -> None:
    if scale_fmt not in (None, "ue8m0"):
        raise ValueError(f"scale_fmt must be None or 'ue8m0', got {scale_fmt!r}")
