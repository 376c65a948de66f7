"""A few queries on many keys, with no sorting.

One program owns one head of one query, and a slice of the keys. It reads the slice's buckets, lists
the keys that share the query's, and reads only those. One query gives tensor cores nothing to do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shared.flash.score import score
from .._shared.references.score import Scoring
from .._shared.runtime.sizes import ceil_div
from .._shared.triton_tools.addressing import (
    View,
    addressable,
    load_rows,
    row_pointers,
    tile_width,
    view,
)
from .._shared.triton_tools.softmax import LN_2, LOG2_E, NO_SCORE, softmax_step
from . import config


@triton.jit(
    do_not_specialize=[
        "batch_stride",
        "key_stride",
        "head_stride",
        "tokens",
        "heads",
        "kv_heads",
        "splits",
        "slots",
    ],
    do_not_specialize_on_alignment=["q_bucket_ptr", "k_bucket_ptr"],
)
def decode_kernel(
    q_ptr: tl.tensor,
    k: View,
    v: View,
    q_bucket_ptr: tl.tensor,
    k_bucket_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    batch_stride: tl.int64,
    key_stride: tl.int64,
    head_stride: tl.int64,
    tokens: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    splits: tl.tensor,
    slots: tl.tensor,
    log2_scale: tl.tensor,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row, split = program // splits, tl.program_id(0) % splits  # a row of [B,T,H]
    batch, kv_head = row // heads // tokens, row % heads // (heads // kv_heads)
    bucket, channel = tl.load(q_bucket_ptr + row), tl.arange(0, tile_width(DIM))
    end = tl.where(bucket >= 0, tl.load(ends_ptr + row // heads * kv_heads + kv_head), 0)
    end = tl.minimum(end, slots)
    q = tl.load(q_ptr + row * DIM + channel, channel < DIM, 0.0).to(tl.float32)
    k_bucket_ptr += batch * batch_stride + kv_head * head_stride
    lists_ptr += program * CHUNK
    scoring, share = Scoring(log2_scale * LN_2, softcap), tl.cdiv(end, splits)
    end = tl.minimum(end, (split + 1) * share)

    row_max, row_sum = tl.full([1], NO_SCORE, tl.float32), tl.zeros([1], tl.float32)
    total = tl.zeros([KEYS, tile_width(DIM)], tl.float32)
    for first in range(split * share, end, CHUNK):
        key = first + tl.arange(0, CHUNK)
        seen = (key < end) & (tl.load(k_bucket_ptr + key * key_stride, key < end) == bucket)
        tl.debug_barrier()
        tl.store(lists_ptr + tl.cumsum(seen.to(tl.int32)) - 1, key, seen)
        count = tl.sum(seen.to(tl.int32))
        tl.debug_barrier()
        for done in range(0, count, KEYS):
            listed = done + tl.arange(0, KEYS) < count
            own = tl.load(lists_ptr + done + tl.arange(0, KEYS), listed, 0)
            keys = load_rows(row_pointers(k, batch, own, kv_head), listed, DIM)  # [KEYS, width]
            values = load_rows(row_pointers(v, batch, own, kv_head), listed, DIM)
            scores = tl.where(listed, score(tl.sum(keys * q[None, :], 1), scoring), -float("inf"))
            p, decay, row_max, row_sum = softmax_step(scores[None, :], log2_scale, row_max, row_sum)
            total = total * decay[:, None] + p.reshape(KEYS, 1) * values
    tl.store(totals_ptr + program * DIM + channel, tl.sum(total, 0), channel < DIM)
    tl.store(statistics_ptr + 2 * program + tl.arange(0, 2)[None, :], tl.join(row_max, row_sum))


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    totals_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    log2_scale: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, tile_width(DIM))
    part, real = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    row_max = tl.load(statistics_ptr + 2 * part, real, NO_SCORE)
    weights = tl.exp2((row_max - tl.max(row_max)) * log2_scale)
    row_sum = tl.sum(weights * tl.load(statistics_ptr + 2 * part + 1, real, 0.0))
    total = tl.sum(weights[:, None] * load_rows(totals_ptr + part * DIM, real, DIM), 0)
    tl.store(
        out_ptr + row * DIM + channel, total / tl.where(row_sum == 0, 1.0, row_sum), channel < DIM
    )


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bucket: Tensor,
    k_bucket: Tensor,
    ends: Tensor,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """Launch it, and merge the slices. See `reference.decode`."""
    (batch, tokens, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    rows = batch * tokens * heads
    splits = min(
        ceil_div(config.DECODING_PROGRAMS, rows),
        ceil_div(keys, config.DECODING_CHUNK),
        config.MOST_SPLITS,
    )
    totals = q.new_empty(batch, tokens, heads, splits, dim, dtype=torch.float32)
    statistics = totals.new_empty(*totals.shape[:-1], 2)
    decode_kernel[(rows * splits,)](
        q_ptr=q.contiguous(),
        k=view(addressable(k)),
        v=view(addressable(v)),
        q_bucket_ptr=q_bucket.contiguous(),
        k_bucket_ptr=k_bucket,
        ends_ptr=ends.contiguous(),
        lists_ptr=ends.new_empty(rows * splits, config.DECODING_CHUNK),
        totals_ptr=totals,
        statistics_ptr=statistics,
        batch_stride=k_bucket.stride(0),
        key_stride=k_bucket.stride(1),
        head_stride=k_bucket.stride(2),
        tokens=tokens,
        heads=heads,
        kv_heads=kv_heads,
        splits=splits,
        slots=keys,
        log2_scale=scale * LOG2_E,
        softcap=softcap,
        DIM=dim,
        CHUNK=config.DECODING_CHUNK,
        KEYS=config.decoded_keys(dim),
    )
    out = q.new_empty(q.shape)
    merge_kernel[(rows,)](
        totals_ptr=totals,
        statistics_ptr=statistics,
        out_ptr=out,
        splits=splits,
        log2_scale=scale * LOG2_E,
        DIM=dim,
        SPLITS=config.MOST_SPLITS,
    )
    return out
