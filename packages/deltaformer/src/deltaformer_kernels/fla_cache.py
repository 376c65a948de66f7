"""Keeping a layer's state in flash-linear-attention's `Cache`, which its models hand to a layer.

That cache holds a `recurrent_state` for each layer, and reorders the tensors of any dataclass in it
for beam search. So a `LayerCache` can stand there as it is.
"""

from typing import Any

from .cache import DeltaFormerCache


def is_flas(cache: Any) -> bool:
    return any(kind.__module__.startswith("fla.") for kind in type(cache).__mro__)


def load(cache: Any, layer_idx: int | None) -> DeltaFormerCache:
    """A cache that holds this layer's state, if it has any yet."""
    if layer_idx is None:
        raise ValueError("the layer needs a layer_idx to use flash-linear-attention's cache")
    own = DeltaFormerCache()
    if layer_idx < len(cache) and cache[layer_idx] is not None:
        own.layers[layer_idx] = cache[layer_idx]["recurrent_state"]
    return own


def store(cache: Any, own: DeltaFormerCache, layer_idx: int, tokens: int) -> None:
    cache.update(recurrent_state=own.layers[layer_idx], layer_idx=layer_idx, offset=tokens)
