"""How a converted layer reaches its method: through transformers' `AttentionInterface`.

The model's own attention module projects, normalises and rotates, and then calls the attention
function that its config names. A converted module has a config of its own, which names ours. A
wrapper around its forward hands that function the hidden states and the cache.
"""

import copy
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from transformers import AttentionInterface

from .decoder import Step
from .forwards import Call, by_name, replace_forward

_IMPLEMENTATION = "attn_kernels"
_CHECKED_BY_THE_PLAN = "sliding_window", "position_ids"


def refuse(feature: str, layer: Any) -> NoReturn:
    raise ValueError(f"{type(layer).__name__} has {feature}, which this method would ignore")


class LayerCall:
    """What a method is told of one layer's call, beside q, k and v.

    The stock module gets it in the place of the cache, because each method caches in its own way.

    Attributes:
        x: The hidden states, `[B,T,hidden_size]`.
        rope: The `position_embeddings` that the layer was given.
        scale, options: The layer's softmax scale, and those of its features that the method has.
    """

    def __init__(self, method: Any, layer: Any, call: Call) -> None:
        self.method, self.layer = method, layer
        self.step: Step = call.pop("attn_kernels_step")
        self.x: Tensor = call["hidden_states"]
        self.rope, self.cache = call.get("position_embeddings"), call.get("cache")
        self.passed_on = tuple(call)
        self.scale = 1.0
        self.options: dict[str, Any] = {}
        self.stored: tuple[Tensor, Tensor] | None = None
        self.attends = 0

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.stored = k, v
        return k, v

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(vars(self).get("cache"), name):
            refuse(f"a use of the cache's {name}", self.layer)
        raise AttributeError(name)


def _attention(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    attn_kernels_call: LayerCall,
    scaling: float | None = None,
    dropout: float = 0.0,
    **features: Any,
) -> tuple[Tensor, None]:
    """From `[B,heads,T,D]` to `[B,T,heads,D]`, as every function of the interface."""
    call = attn_kernels_call
    if attention_mask is not None:
        refuse("an attention mask of its own", layer)
    if dropout:
        refuse("attention dropout", layer)
    if call.cache is not None and (call.stored is None or call.stored[0] is not k):
        refuse("keys other than those that it caches", layer)
    for name, value in features.items():
        if value is None or name in call.passed_on or name in _CHECKED_BY_THE_PLAN:
            continue
        if name in call.method.features:
            call.options[call.method.features[name]] = value
        elif not (name == "is_causal" and value):
            refuse(name, layer)
    if q.shape[1] != (heads := layer.config.num_attention_heads):
        raise ValueError(
            f"a converted model has no tensor parallelism, but a layer gave {q.shape[1]} of its "
            f"{heads} query heads"
        )
    call.scale = q.shape[3] ** -0.5 if scaling is None else scaling
    call.attends += 1
    q, k, v = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
    return call.method.attend(layer, q, k, v, call), None


def _forward(method: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = by_name(layer, args, kwargs)
    call = LayerCall(method, layer, arguments)
    arguments.update(attention_mask=None, cache=None if call.cache is None else call)
    output = layer.attn_kernels_forward.stock(**arguments, attn_kernels_call=call)
    if call.attends != 1:
        raise ValueError(
            f"{type(layer).__name__} must call transformers' AttentionInterface once, and called "
            f"it {call.attends} times"
        )
    return output


def route(layer: Any, method: type) -> None:
    """Have an attention module call `method.attend` in the place of its attention function."""
    layer.config = copy.copy(layer.config)
    layer.config._attn_implementation = {"": _IMPLEMENTATION}
    replace_forward(layer, partial(_forward, method))


AttentionInterface.register(_IMPLEMENTATION, _attention)
