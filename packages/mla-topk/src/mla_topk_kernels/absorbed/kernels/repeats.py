"""Refusing an index that a query names twice, which the kernels would count in different ways.

One program owns a query. It sets a bit in shared memory for each of its keys, a window of keys at a
time, and asserts that the bit was clear. On request it also writes the keys' rows of kv.
"""

from typing import Any

import tilelang.language as T
from torch import Tensor

from ..._shared.gathering import compiling as tools
from ..._shared.gathering.compiling import packed, rows_packed
from ..._shared.gathering.loads import Signature, index_at, kv_row
from ...softmax import REPEATED

_THREADS, _SLOTS_EACH = 256, 8
_WORDS = 4096
_WINDOW = 32 * _WORDS

_PRELUDE = f"""
#include <cassert>
__device__ __forceinline__ void set_once(void *word, int bit) {{
  const int before = atomicOr(static_cast<int *>(word), bit);
  assert((before & bit) == 0 && "{REPEATED}");
}}
"""


def distinct_kernel() -> Any:
    sig = Signature("float16", 8, 8)

    @T.prim_func
    def distinct_indices(
        indices: sig.indices,
        key_ranges: T.Tensor((sig.tokens, 2), "int32"),
        rows: T.Tensor((T.dynamic("wanted"), sig.topk), "int32"),
    ) -> None:
        with T.Kernel(sig.tokens, threads=_THREADS, prelude=_PRELUDE) as program:
            bits, own = T.alloc_shared((_WORDS,), "int32"), T.alloc_local((_SLOTS_EACH,), "int32")
            token, thread = T.int64(program), T.get_thread_binding()
            start = T.alloc_var("int32", init=key_ranges[token, 0])
            visible = T.alloc_var("int32", init=key_ranges[token, 1] - start)
            if rows.shape[0] > 0:
                for slot in T.serial(thread, sig.topk, _THREADS):
                    rows[token, slot] = kv_row(indices[token, slot], start, visible)

            for first in T.serial(0, visible, _WINDOW):
                size = T.alloc_var("int32", init=T.min(visible - first, _WINDOW))
                for word in T.serial(thread, T.ceildiv(size, 32), _THREADS):
                    bits[word] = 0
                T.sync_threads()
                for run in T.serial(thread, sig.topk, _THREADS * _SLOTS_EACH):
                    for i in T.unroll(_SLOTS_EACH):  # no load waits for another
                        own[i] = index_at(indices, token, run + i * _THREADS)
                    for i in T.unroll(_SLOTS_EACH):
                        if T.And(own[i] >= first, own[i] - first < size):
                            word_ptr = T.access_ptr(bits[(own[i] - first) >> 5], "rw")
                            T.call_extern("void", "set_once", word_ptr, 1 << (own[i] & 31))
                T.sync_threads()

    return distinct_indices


def distinct_rows(indices: Tensor, key_ranges: Tensor, wanted: bool = True) -> Tensor:
    """Launch the check. See `reference.distinct_rows`. Unless `wanted`, the result is empty."""
    rows = indices.new_empty(len(indices) if wanted else 0, indices.shape[1])
    kernel = tools.build(distinct_kernel, tools.gpu_of(indices), own_barriers=True)
    kernel(rows_packed(indices), packed(key_ranges), rows)
    return rows
