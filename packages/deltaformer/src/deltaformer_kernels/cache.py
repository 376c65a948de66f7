"""What decoding remembers: each layer's keys and corrected values u."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ._shared.caching import crop_lengths, refuse_capture, reorder_rows
from ._shared.checks import (
    MAX_CAPACITY,
    check_integer,
    check_same_device,
    check_shape,
)


@dataclass
class LayerCache:
    """One layer's share of a cache. Row b holds `lengths[b]` tokens, without gaps.

    Attributes:
        k: `[B,S,Hkv,D]`.
        u: `[B,S,H,D]`. It is per query head, so GQA shrinks only the keys.
        lengths: int32 `[B]`, on the device.
        bound: For a growing cache, what the host knows that no length exceeds.
    """

    k: Tensor
    u: Tensor
    lengths: Tensor
    bound: int

    def grow_for(self, tokens: int) -> None:
        """Grow if need be. Padding, `crop` and `reset` leave the lengths below their bound."""
        self.bound += tokens
        if self.bound > (capacity := self.u.shape[1]):
            if len(self.lengths) and not torch.compiler.is_compiling():
                self.bound = int(self.lengths.max()) + tokens
            if 8 * self.bound > 7 * capacity:
                self.k, self.u = (_resized(x, self.bound * 3 // 2) for x in (self.k, self.u))


def _resized(x: Tensor, capacity: int) -> Tensor:
    resized = x.new_zeros(x.shape[0], capacity, *x.shape[2:])
    resized[:, : x.shape[1]] = x.detach()
    return resized


class DeltaFormerCache:
    """The decoding state of a whole model, filled by `deltaformer_decode` or the layer.

    Args:
        capacity: The most tokens that a sequence may reach, up to 2^27. A fixed capacity never
            reallocates or waits for the device, which CUDA graphs need. Overrunning it raises on
            the CPU and trips a device assertion on CUDA. With None the cache grows as needed, and
            asks the device for its lengths whenever it might be full.

    Attributes:
        layers: A `LayerCache` for each layer index that has been used.
    """

    def __init__(self, capacity: int | None = None) -> None:
        if capacity is not None:
            capacity = check_integer("capacity", capacity, least=1, most=MAX_CAPACITY)
        self.capacity = capacity
        self.layers: dict[int, LayerCache] = {}

    def reorder(self, rows: Tensor) -> None:
        """Make row i what row `rows[i]` was, as beam search does. `rows` may have another length.

        With the same length it works in place, so a captured CUDA graph stays valid.
        """
        for layer in self.layers.values():
            reorder_rows(layer, ("k", "u", "lengths"), rows)

    def crop(self, lengths: int | Tensor) -> None:
        """Keep at most the first `lengths[b]` tokens of row b, or `lengths` tokens of every row."""
        for layer in self.layers.values():
            crop_lengths(layer.lengths, lengths)

    def reset(self, rows: int | Tensor | None = None) -> None:
        """Empty some rows, given by index, for new sequences. Without `rows`, empty the cache."""
        if rows is None:
            self.layers.clear()
        for layer in self.layers.values():
            layer.lengths[rows] = 0

    def start(self, layer_idx: int, k: Tensor, u: Tensor, lengths: Tensor | None) -> None:
        """Begin a layer with a prompt, whose rows hold `lengths` tokens (default all)."""
        batch, tokens = k.shape[:2]
        capacity = self.capacity or tokens + 256
        if lengths is None:
            lengths = torch.full((batch,), tokens, dtype=torch.int32, device=k.device)
        k, u = _resized(k, capacity), _resized(u, capacity)
        self.layers[layer_idx] = LayerCache(k, u, lengths.clone(), tokens)

    def reserve(self, layer_idx: int, q: Tensor, k: Tensor) -> LayerCache:
        """Return a layer that has begun, once it is known to suit these tokens and have room."""
        layer = self.layers[layer_idx]
        batch, _, heads, dim = layer.u.shape
        check_shape("q, to suit the cache,", q, "B T H D", B=batch, H=heads, D=dim)
        check_shape("k, to suit the cache,", k, "B T Hkv D", Hkv=layer.k.shape[2])
        check_same_device(cache=layer.u, q=q)
        if q.dtype != layer.u.dtype:
            raise TypeError(f"q must have the cache's dtype, {layer.u.dtype}, got {q.dtype}")
        if self.capacity is None:
            refuse_capture(q)
            layer.grow_for(q.shape[1])
        return layer
