"""The public functions: they check their arguments, then call the operators of `library`."""

from typing import Any

import torch
from torch import Tensor

from .. import maths
from .._shared import checks
from .._shared.checks import precise_dtype
from .._shared.offsets import prepare_key_ranges, prepare_slots, with_a_row
from .._shared.runtime.sharding import SUMMED, is_dtensor, over_heads
from .._shared.scoring import pack_parameters
from ..softmax import normalized
from . import library

MAX_DIM = 576  # q and two tiles of this width fill Hopper's shared memory


def _check_latents(q: Tensor, kv: Tensor) -> None:
    checks.check_shape("q", q, "T H D")
    checks.check_shape("kv", kv, "S D", D=q.shape[2])
    checks.check_head_size("q", q, MAX_DIM)
    if q.shape[1] == 0:
        raise ValueError(f"q must have at least one head, got shape {list(q.shape)}")


def every_key(q: Tensor, kv: Tensor) -> Tensor:
    """The `[T,S]` indices of dense attention, as a view of one row."""
    _check_latents(q, kv)
    return torch.arange(kv.shape[0], dtype=torch.int32, device=q.device).expand(q.shape[0], -1)


def _prepare_latents(q: Tensor, kv: Tensor, sm_scale: float | None) -> tuple[Tensor, Tensor, float]:
    """Return q and kv in the working dtype, and a positive scale."""
    q, kv = checks.to_working_dtype(q=q, kv=kv)
    q, scale = checks.with_positive_scale(q, checks.resolve_scale("sm_scale", sm_scale, q.shape[2]))
    return q, with_a_row(kv), scale


def _prepare(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    key_ranges: Tensor | None,
    sm_scale: float | None,
) -> tuple[tuple[Tensor, Tensor, Tensor, Tensor], float]:
    """Check the inputs. Return q, kv, int32 indices and key ranges, and a positive scale."""
    _check_latents(q, kv)
    keys = kv.shape[0]
    q, kv, scale = _prepare_latents(q, kv, sm_scale)
    indices = prepare_slots("indices", indices, q)
    key_ranges = prepare_key_ranges(q.shape[0], keys, q.device, offsets, key_ranges)
    return (q, kv, indices, key_ranges), scale


def _per_head(name: str, x: Tensor, layout: str, q: Tensor) -> Tensor:
    return checks.to_precise_dtype(name, x, layout, q, T=q.shape[0], H=q.shape[1])


def prepare_forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    key_ranges: Tensor | None,
    sink: Tensor | None,
    dim_v: int,
    sm_scale: float | None,
    target_probe: Tensor | None = None,
    **parameters: Any,
) -> tuple[Any, ...]:
    """Check the arguments of `sparse_mla`, and return those of `library.forward`."""
    (q, kv, indices, key_ranges), scale = _prepare(q, kv, indices, offsets, key_ranges, sm_scale)
    dim_v = checks.check_integer("dim_v", dim_v, least=1)
    if dim_v > q.shape[2] or (q.is_cuda and dim_v % 8):
        raise ValueError(
            f"dim_v must be from 1 to D={q.shape[2]}, and a multiple of 8 on CUDA, got {dim_v}"
        )
    if sink is not None:
        sink = _per_head("sink", sink, "H", q)
    if target_probe is not None:
        checks.check_shape("target_probe", target_probe, "T K", T=q.shape[0], K=indices.shape[1])
        checks.check_dtype("target_probe", target_probe, (precise_dtype(q.dtype),))
        checks.check_same_device(q=q, target_probe=target_probe)
        if torch.is_grad_enabled() and not target_probe.requires_grad:
            raise ValueError("target_probe must require a gradient, got one that does not")
    return (
        q,
        kv,
        indices,
        key_ranges,
        sink,
        target_probe,
        dim_v,
        scale,
        pack_parameters(maths, parameters),
    )


@over_heads(1, q=1, sink=0)
def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    *,
    dim_v: int = 512,
    sm_scale: float | None = None,
    key_ranges: Tensor | None = None,
    sink: Tensor | None = None,
    target_probe: Tensor | None = None,
    **parameters: Any,
) -> tuple[Tensor, Tensor]:
    """Attend to each query's chosen rows of a latent that all heads share.

        lse_h = log(exp(sink_h) + Σ_k exp(scale·q_h·kv_k))
        out_h = Σ_k exp(scale·q_h·kv_k - lse_h)·kv_k[:dim_v]

    Gradients reach q, kv and sink, through both results.

    Args:
        q: `[T,H,D]`, packed tokens. On CUDA, bf16 or fp16 (or fp32 under autocast), with D a
            multiple of 8 up to 576.
        kv: `[S,D]`. Its first `dim_v` channels are also the value.
        indices: `[T,K]`, counted from the start of the query's sequence. One that is negative or
            after its query is ignored, wherever it stands. Valid ones must be distinct.
        offsets: `[N+1]`, default one sequence. Tokens past the last offset are padding.
        dim_v: The value's width.
        sm_scale: Defaults to D^-½.
        key_ranges: `[T,2]`, instead of offsets. Query t sees rows `start <= s < end`, clamped to
            `[0,S]`, and its indices count from `start`. Only with this may S differ from T.
        sink: `[H]`, an extra logit with no value.
        target_probe: An fp32 `[T,K]` leaf that requires a gradient; its values are not read. The
            backward leaves `attention_target(..., normalize=False)` in its `.grad`, whatever the
            upstream gradient, at almost no cost.
        **parameters: The fields that a fork has added to `maths.Parameters`.

    Returns:
        `out` `[T,H,dim_v]`, and `lse` `[T,H]` in fp32 (fp64 for fp64 inputs) and natural log. A
        row with no valid index has out 0 and lse -inf, or the sink.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype or device, or both offsets and key ranges.
            Offsets that fall or overshoot, and an index that a row repeats, raise on the CPU and
            trip an assertion on CUDA.
    """
    out, lse, *_ = library.forward(
        *prepare_forward(
            q, kv, indices, offsets, key_ranges, sink, dim_v, sm_scale, target_probe, **parameters
        )
    )
    return out, lse


@over_heads(SUMMED, q=1, lse=1)
def _target(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    offsets: Tensor | None,
    key_ranges: Tensor | None,
    sm_scale: float | None,
    normalize: bool,
    **parameters: Any,
) -> Tensor:
    (q, *inputs), scale = _prepare(q, kv, indices, offsets, key_ranges, sm_scale)
    lse = _per_head("lse", lse, "T H", q)
    return library.target(q, *inputs, lse, scale, normalize, pack_parameters(maths, parameters))


@torch.no_grad()
def attention_target(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    offsets: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    key_ranges: Tensor | None = None,
    normalize: bool = True,
    **parameters: Any,
) -> Tensor:
    """What the indexer learns from: each slot's attention probability, summed over heads.

        target_k = Σ_h exp(scale·q_h·kv_k - lse_h)

    Args:
        q, kv, indices, offsets, sm_scale, key_ranges, **parameters: As for `sparse_mla`. Each slot
            of a repeated index gets that key's probability.
        lse: `[T,H]` in natural log, from `sparse_mla` or from dense attention. A head whose lse
            is infinite adds nothing.
        normalize: Divide each row by its sum. Turn it off to all-reduce over heads first;
            with DTensors that is done for you.

    Returns:
        fp32 `[T,K]` without gradient, zero in ignored slots. An empty row stays zero.
    """
    inputs = q, kv, indices, lse, offsets, key_ranges, sm_scale
    if normalize and is_dtensor(q):
        return normalized(_target(*inputs, False, **parameters))
    return _target(*inputs, bool(normalize), **parameters)


@over_heads(SUMMED, q=1, sink=0, lse=1)
def _dense_target(
    q: Tensor,
    kv: Tensor,
    queries: slice,
    offsets: Tensor | None,
    key_ranges: Tensor | None,
    sink: Tensor | None,
    lse: Tensor | None,
    sm_scale: float | None,
    normalize: bool,
    **parameters: Any,
) -> Tensor:
    _check_latents(q, kv)
    part, latents, scale = _prepare_latents(q[queries], kv, sm_scale)
    sink = None if sink is None else _per_head("sink", sink, "H", q)
    lse = None if lse is None else _per_head("lse", lse, "T H", q)[queries]
    ranges = prepare_key_ranges(q.shape[0], kv.shape[0], q.device, offsets, key_ranges)
    inputs = part, latents, every_key(part, kv), ranges[queries]
    packed = pack_parameters(maths, parameters)
    if lse is None:
        _, lse, *_ = library.forward(*inputs, sink, None, min(q.shape[2], 512), scale, packed)
    return library.target(*inputs, lse, scale, normalize, packed)


@torch.no_grad()
def dense_attention_target(
    q: Tensor,
    kv: Tensor,
    offsets: Tensor | None = None,
    *,
    queries: slice | None = None,
    sm_scale: float | None = None,
    key_ranges: Tensor | None = None,
    sink: Tensor | None = None,
    lse: Tensor | None = None,
    normalize: bool = True,
    **parameters: Any,
) -> Tensor:
    """`attention_target` over all visible keys, for the dense warm-up, a slice at a time.

    Args:
        q, kv, offsets, sm_scale, key_ranges, sink, **parameters: As for `sparse_mla`.
        queries: The n queries wanted, such as `slice(0, 1024)`. Defaults to all.
        lse: `[T,H]` from dense attention, if it is at hand; it must include any sink. Without it
            the slice's own is computed, in one more pass.
        normalize: As for `attention_target`.

    Returns:
        fp32 `[n,S]` without gradient. Column j is index j: the key j rows after the start of the
        query's sequence or range. Columns past its end are zero.
    """
    queries = slice(None) if queries is None else queries
    if not isinstance(queries, slice):
        raise TypeError(f"queries must be a slice or None, got {type(queries).__name__}")
    inputs = q, kv, queries, offsets, key_ranges, sink, lse, sm_scale
    if normalize and is_dtensor(q):
        return normalized(_dense_target(*inputs, False, **parameters))
    return _dense_target(*inputs, bool(normalize), **parameters)
