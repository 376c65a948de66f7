"""The public functions: they check their arguments, then call the operators of `library`."""

from typing import Any

import torch
from torch import Tensor

from .. import inputs
from .._shared import checks
from .._shared.runtime.sharding import over_heads
from ..ops import quantize_fp8
from ..reference import rotated_size
from . import library
from .reference import SCALE_BYTES


def _check_cache(cache: Tensor, x: Tensor, name: str, scale_fmt: str | None) -> None:
    checks.check_cache(cache, x, name)
    inputs.check_scale_fmt(scale_fmt)
    if cache.dtype == torch.uint8:
        width = rotated_size(x.shape[-1]) + SCALE_BYTES
        checks.check_shape("a uint8 cache", cache, "pages page_size D+4", **{"D+4": width})
    else:
        checks.check_shape("cache", cache, "pages page_size D", D=x.shape[-1])
        if scale_fmt is not None:
            raise ValueError(f"scale_fmt={scale_fmt!r} needs a uint8 cache, got {cache.dtype}")


@torch.no_grad()
def write_keys(
    cache: Tensor, k: Tensor, slots: Tensor, *, scale_fmt: str | None = None, hadamard: bool = True
) -> None:
    """Store the indexer's keys in a paged cache, in place.

    Args:
        cache: `[pages,page_size,D]` in bf16 or fp16, which takes the keys as they are.
            Or uint8 `[pages,page_size,D+4]` in DeepGEMM's layout, which takes `quantize_fp8`'s
            results, with D rounded up as there: a page holds all its keys, then their scales.
            Each page is contiguous, and gaps between pages are allowed.
        k: `[T,D]`. On CUDA, bf16 or fp16 (or fp32 under autocast).
        slots: `[T]`, each page·page_size + offset. One that is negative or past the cache is
            ignored. A slot that is named twice ends up with unspecified contents.
        scale_fmt, hadamard: For a uint8 cache, as for `quantize_fp8`. Writing and reading must
            agree on `hadamard`, which the cache's bytes do not record.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device, size or format.
    """
    checks.check_shape("k", k, "T D")
    checks.check_head_size("k", k)
    _check_cache(cache, k, "k", scale_fmt)
    slots = checks.prepare_index_tensor("slots", slots, "T", cache, T=k.shape[0])
    library.write(cache, *checks.to_working_dtype(k=k), slots, scale_fmt == "ue8m0", bool(hadamard))


def _queries(
    q: Tensor, q_scale: Tensor | None, cache: Tensor, scale: float, recipe: dict[str, Any]
) -> tuple[Tensor, Tensor | None, float]:
    """q in the keys' format, any scales for it, and a positive scale for the scores."""
    if q_scale is None:
        if q.dtype == torch.float8_e4m3fn:
            raise TypeError("q in float8_e4m3fn needs q_scale, got None")
        q, scale = checks.with_positive_scale(checks.to_working_dtype(q=q)[0], scale)
        checks.check_dtype("cache, for this q,", cache, (q.dtype, torch.uint8))
        if cache.dtype == torch.uint8:
            q, q_scale = quantize_fp8(q, **recipe)
        return q, q_scale, scale
    checks.check_dtype("q, with q_scale,", q, (torch.float8_e4m3fn,))
    checks.check_dtype("cache, with q_scale,", cache, (torch.uint8,))
    checks.check_shape("q", q, "T H D", D=cache.shape[2] - SCALE_BYTES)
    if scale <= 0:
        raise ValueError(f"sm_scale must be positive when q is in FP8, got {scale}")
    return q, checks.to_precise_dtype("q_scale", q_scale, "T H", q, T=len(q), H=q.shape[1]), scale


@torch.no_grad()
@over_heads(None)
def indexer_topk_decode(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    topk: int,
    *,
    requests: Tensor | None = None,
    sm_scale: float | None = None,
    q_scale: Tensor | None = None,
    scale_fmt: str | None = None,
    hadamard: bool = True,
) -> tuple[Tensor, Tensor]:
    """`indexer_topk` for a few queries, each on its request's keys in a paged cache.

    The choice is exact, ties go to the earlier key, and it never depends on the rest of the batch.

    Args:
        q, weights, topk, sm_scale: As for `indexer_topk`. With a uint8 cache, q goes through
            `quantize_fp8` first, unless it comes with `q_scale`.
        cache: As for `write_keys`, in q's dtype or in uint8. Slots that no query sees may hold
            anything.
        page_table: `[N,P]`, each request's pages in order. The keys of a page that is negative or
            past the cache are ignored. P·page_size is at most 2^27.
        lengths: `[T]`. Query t sees its request's first `lengths[t]` keys, up to P pages of them.
        requests: `[T]`, each query's row of the page table, by default t. A query whose row does
            not exist sees nothing.
        q_scale: `[T,H]`, not negative, for a q that `quantize_fp8` has already rounded.
        scale_fmt, hadamard: For a uint8 cache, as for `quantize_fp8`. Writing and reading must
            agree on `hadamard`, which the cache's bytes do not record.

    Returns:
        int32 `indices`, counted from the request's start, and their `slots` in the cache. Each is
        `[T,topk]`, in the order of the indices and then -1.

    Raises:
        TypeError, ValueError: For a wrong shape, dtype, device, size or format.
    """
    inputs.check_queries(q, weights)
    _check_cache(cache, q, "q", scale_fmt)
    topk, tokens = inputs.check_topk(topk, q), q.shape[0]
    page_table = checks.prepare_index_tensor("page_table", page_table, "N P", cache)
    inputs.check_keys_of_a_query("a row of page_table", page_table.shape[1] * cache.shape[1])
    lengths = checks.prepare_index_tensor("lengths", lengths, "T", cache, T=tokens)
    if requests is not None:
        requests = checks.prepare_index_tensor("requests", requests, "T", cache, T=tokens)
    elif page_table.shape[0] < tokens:
        raise ValueError(
            f"without requests, page_table needs a row for each of {tokens} queries, "
            f"got {page_table.shape[0]}"
        )
    scale = checks.resolve_scale("sm_scale", sm_scale, q.shape[2])
    q, q_scale, scale = _queries(
        q, q_scale, cache, scale, {"scale_fmt": scale_fmt, "hadamard": hadamard}
    )
    return library.topk(q, weights, q_scale, cache, page_table, lengths, requests, topk, scale)
