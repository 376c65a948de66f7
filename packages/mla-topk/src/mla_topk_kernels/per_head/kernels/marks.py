"""From indices to a bit for each query and key. One program owns a query.

It sets the bits in shared memory, a window of keys at a time, because L2 takes scattered atomics
several times as slowly. Triton has no such atomics, so they are in PTX. The interpreter sets the
bits in place.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..._shared.runtime.dispatch import interpreting
from ..._shared.runtime.sizes import ceil_div
from ..._shared.triton_tools.shared_memory import reserve
from ...softmax import REPEATED
from . import config
from .primitives import load_keys, load_range

_REPEATED = tl.constexpr(REPEATED)
_IN_PLACE = tl.constexpr(interpreting())
_WORDS = tl.constexpr(512)  # that are cleared or copied at once


@triton.jit
def _exchange(window: tl.tensor, word: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Clear some words of the window, and return what they held."""
    if _IN_PLACE:
        return tl.atomic_xchg(window + word, 0, valid)
    else:
        code: tl.constexpr = "ld.shared.b32 $0, [$1]; st.shared.b32 [$1], 0;"
        return tl.inline_asm_elementwise(code, "=r,r", [window + 4 * word], tl.int32, False, 1)


@triton.jit
def _set(window: tl.tensor, word: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Set each nonzero `bit` in its word of the window, and return what that held."""
    if _IN_PLACE:
        return tl.atomic_or(window + word, bit, bit != 0)
    else:
        code: tl.constexpr = (
            "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p atom.shared.or.b32 $0, [$1], $2; }"
        )
        operands = [window + 4 * word, bit]
        return tl.inline_asm_elementwise(code, "=r,r,r", operands, tl.int32, False, 1)


@triton.jit(
    debug=True,  # without which the assertion is left out
    do_not_specialize=["first_query", "first_key", "topk", "stride", "words"],
)
def mark_kernel(
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    topk: tl.tensor,
    stride: tl.tensor,
    words: tl.tensor,
    RUN: tl.constexpr,
    WINDOW: tl.constexpr,  # in words
    CHECK: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _WORDS)
    start, end = load_range(ranges_ptr, first_query + row, True)
    indices_ptr += (first_query + row) * stride
    for first_word in range(0, words, WINDOW):
        words_ptr, size = (
            bits_ptr + row * words + first_word,
            tl.minimum(words - first_word, WINDOW),
        )
        window = words_ptr if _IN_PLACE else reserve(4 * WINDOW)
        for word in range(0, size, _WORDS):
            _exchange(window, word + lane, word + lane < size)
        tl.debug_barrier()
        origin = first_key + 32 * first_word
        if (start - origin < 32 * size) & (end > origin):
            for first in range(0, topk, RUN):
                key, valid = load_keys(indices_ptr, first + tl.arange(0, RUN), topk, start, end)
                key -= origin
                bit = tl.where(valid & (key >= 0) & (key < 32 * size), 1 << (key & 31), 0)
                before = _set(window, key >> 5, bit)
                if CHECK:
                    tl.device_assert(before & bit == 0, _REPEATED)
        tl.debug_barrier()
        for word in range(0, size, _WORDS):
            inside = word + lane < size
            tl.store(words_ptr + word + lane, _exchange(window, word + lane, inside), inside)
        tl.debug_barrier()


def words_for(keys: int) -> int:
    """The 32-bit words in one query's marks, which cover whole tiles of keys."""
    return ceil_div(keys, config.SLAB_UNIT) * config.SLAB_UNIT // 32


def mark(indices: Tensor, key_ranges: Tensor, queries: range, keys: range, check: bool) -> Tensor:
    """Return int32 `[queries, words_for(keys)]`. `check` refuses repeats."""
    words = words_for(len(keys))
    bits = key_ranges.new_empty(len(queries), words)
    mark_kernel[(len(queries),)](
        indices_ptr=indices,
        ranges_ptr=key_ranges,
        bits_ptr=bits,
        first_query=queries.start,
        first_key=keys.start,
        topk=indices.shape[1],
        stride=indices.stride(0),
        words=words,
        RUN=config.RUN,
        WINDOW=config.MARK_WINDOW // 32,
        CHECK=check,
        num_stages=1,
        sanitize_overflow=False,
        enable_fp_fusion=True,
    )
    return bits
