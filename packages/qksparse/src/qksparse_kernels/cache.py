"""What generation keeps between steps: the keys that were not dropped, and their buckets."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import library
from ._shared import checks
from ._shared.caching import crop_lengths, refuse_capture, reorder_rows

_SPARE = 256  # the fewest slots that a growing cache gains


@dataclass
class LayerCache:
    """One layer's state. Each head fills its own slots, in order.

    Attributes:
        k, v: `[B,Hkv,S,D]`.
        labels: int32 `[B,Hkv,2,S]`: each slot's bucket, then its token's position.
        counts: int32 `[B,Hkv]`, the slots in use.
        lengths: int32 `[B]`, the tokens so far, dropped ones included.
        bound: For a growing cache, what the host knows that no count exceeds.
    """

    k: Tensor
    v: Tensor
    labels: Tensor
    counts: Tensor
    lengths: Tensor
    bound: int = 0

    @classmethod
    def empty(cls, k: Tensor, capacity: int) -> "LayerCache":
        batch, _, heads, dim = k.shape
        keys, values = (k.new_zeros(batch, heads, capacity, dim) for _ in range(2))
        shapes = (batch, heads, 2, capacity), (batch, heads), (batch,)
        labels, counts, lengths = (k.new_zeros(shape, dtype=torch.int32) for shape in shapes)
        return cls(keys, values, labels, counts, lengths)

    @property
    def capacity(self) -> int:
        return self.k.shape[2]

    def by_slot(self) -> tuple[Tensor, ...]:
        """k, v, the buckets and the positions, with their axes in the ops' order."""
        return self.k.transpose(1, 2), self.v.transpose(1, 2), *self.labels.permute(2, 0, 3, 1)

    def in_use(self) -> Tensor:
        """bool `[B,Hkv,S]`."""
        return torch.arange(self.capacity, device=self.k.device) < self.counts[..., None]

    def grow_for(self, counts: Tensor) -> None:
        """Grow if need be, for the counts `[B,T,Hkv]` that some new tokens lead to."""
        refuse_capture(counts)
        self.bound += counts.shape[1]
        if self.bound > self.capacity:
            self.bound = int(counts.max())
            if 8 * self.bound > 7 * self.capacity:
                more = self.bound * 5 // 4 + _SPARE - self.capacity
                self.k, self.v = (F.pad(x, (0, 0, 0, more)) for x in (self.k, self.v))
                self.labels = F.pad(self.labels, (0, more))


class QKSparseCache:
    """The decoding state of a whole model, filled by either op or layer.

    Args:
        capacity: The most keys that one head of a row may keep. A fixed capacity never reallocates
            or waits for the device, which CUDA graphs need. Overrunning it raises on the CPU and
            trips a device assertion on CUDA. With None the cache grows as needed, and asks the
            device for its counts whenever it might be full.

    Attributes:
        layers: A `LayerCache` for each layer index that has been used.
        rotations: The hash of each `HashAttention` layer that would draw a new one in each call.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self.capacity = capacity
        if capacity is not None:
            self.capacity = checks.check_integer(
                "capacity", capacity, least=1, most=checks.MAX_CAPACITY
            )
        self.layers: dict[int, LayerCache] = {}
        self.rotations: dict[int, Tensor] = {}

    def reorder(self, rows: Tensor) -> None:
        """Make row i what row `rows[i]` was, as beam search does. `rows` may have another length.

        With the same length it works in place, so a captured CUDA graph stays valid.
        """
        for layer in self.layers.values():
            reorder_rows(layer, ("k", "v", "labels", "counts", "lengths"), rows)

    def crop(self, lengths: int | Tensor) -> None:
        """Keep at most the first `lengths[b]` tokens of row b, or `lengths` tokens of every row.

        Tokens that were dropped count, and so does padding.
        """
        for layer in self.layers.values():
            crop_lengths(layer.lengths, lengths)
            kept = layer.in_use() & (layer.labels[:, :, 1] < layer.lengths[:, None, None])
            layer.counts.copy_(kept.sum(2))

    def reset(self, rows: int | Tensor | None = None) -> None:
        """Empty some rows, given by index, for new sequences. Without `rows`, empty the cache."""
        if rows is None:
            self.layers.clear()
            self.rotations.clear()
        for layer in self.layers.values():
            layer.counts[rows], layer.lengths[rows] = 0, 0

    def layer_for(self, layer_idx: int, k: Tensor) -> LayerCache | None:
        """A layer that has begun, once it is known to suit these keys."""
        if (layer := self.layers.get(layer_idx)) is not None:
            batch, heads, _, dim = layer.k.shape
            checks.check_shape("k, to suit the cache,", k, "B T Hkv D", B=batch, Hkv=heads, D=dim)
            checks.check_same_device(cache=layer.k, k=k)
            if k.dtype != layer.k.dtype:
                raise TypeError(f"k must have the cache's dtype, {layer.k.dtype}, got {k.dtype}")
        return layer

    def append(self, layer_idx: int, k: Tensor, v: Tensor, buckets: Tensor) -> Tensor:
        """Store the keys whose bucket is not negative. Return the count after each token."""
        if layer_idx not in self.layers:
            self.layers[layer_idx] = LayerCache.empty(k, self.capacity or _SPARE)
        layer = self.layers[layer_idx]
        counts = layer.counts[:, None] + (buckets >= 0).cumsum(1, dtype=torch.int32)
        if not counts.numel():
            return counts
        if self.capacity is None:
            layer.grow_for(counts)
        else:
            message = f"the kept keys must fit the cache's capacity, {self.capacity}"
            checks.check_values(counts[:, -1] <= self.capacity, message, counts[:, -1])
        new = k.detach(), v.detach(), buckets, counts
        library.append(*new, layer.lengths, layer.k, layer.v, layer.labels)
        layer.counts.copy_(counts[:, -1])
        layer.lengths += k.shape[1]
        return counts
