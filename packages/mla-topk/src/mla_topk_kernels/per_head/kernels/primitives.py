"""What several of the kernels do alike."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._shared.triton_tools.addressing import View, addressable, view
from ..._shared.triton_tools.softmax import LN_2


def as_batch(x: Tensor) -> Tensor:
    """Make `[T,H,D]` an addressable `[1,T,H,D]`."""
    return addressable(x[None])


def adjacent_slots(indices: Tensor) -> Tensor:
    """Indices may have any row stride. `rows_packed` says the same, but would import TileLang."""
    return indices if indices.stride(1) == 1 else indices.contiguous()


def view_of(x: Tensor) -> View:
    return view(as_batch(x))


def new_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Room for a forward's output and lse, and a checksum that is finite if all of v is."""
    out, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)
    return out, lse, v.sum(dtype=torch.float32)


@triton.jit
def load_range(
    ranges_ptr: tl.tensor, token: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of the keys that queries see."""
    return tl.load(ranges_ptr + 2 * token, valid, 0), tl.load(ranges_ptr + 2 * token + 1, valid, 0)


@triton.jit
def load_keys(
    row_ptr: tl.tensor, slot: tl.tensor, topk: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The keys that some slots of one query's indices name, and which of them count."""
    index = tl.load(row_ptr + slot, slot < topk, -1)
    return start + index, (index >= 0) & (index < end - start)


@triton.jit
def with_sink(out: tl.tensor, lse: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Let one more logit, which has no value, join a finished softmax. -inf changes nothing."""
    larger = tl.where(sink > lse, sink, lse)  # unlike `tl.maximum`, this keeps a NaN
    origin = tl.where(larger == -float("inf"), 0.0, larger)
    of_keys = tl.exp(lse - origin)
    total = tl.where(larger == -float("inf"), 1.0, of_keys + tl.exp(sink - origin))
    return out * (of_keys / total)[:, None], larger + tl.log(total)


@triton.jit
def log2_lse(lse: tl.tensor) -> tl.tensor:
    """lse in base 2. For an empty row it is +inf, which gives probabilities of 0."""
    return tl.where(lse == -float("inf"), float("inf"), lse * (1 / LN_2))
