"""What the methods share: Llama's projections, and the plan of a converted decoder."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
from transformers.cache_utils import StaticSlidingWindowLayer as StaticWindowLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from ..decoder import Plan, Step
from ..forwards import Call
from ..layout import Layout

_WINDOWS = DynamicSlidingWindowLayer, StaticWindowLayer
_PLAIN_LAYERS = DynamicLayer, StaticLayer, *_WINDOWS


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def check_limit(name: str, value: int, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} must be at most {most}, which the GPU kernels take, got {value}")


class Method(Plan):
    """A subclass takes the method's options as keywords, and has `attend`.

    Attributes:
        options: What the config saves, which must make the same method again.
        cache_layers: The dynamic and the static kind of cache layer. Neither has a window.
    """

    hides_mask = jumps_pack = True
    cache_layers: tuple[type, type] = DynamicLayer, StaticLayer
    options: dict[str, Any]

    def __init__(self, config: Any) -> None:
        super().__init__(range(config.num_hidden_layers))
        self.config = config

    def train_indexers(self, stage: str, weight: float | None) -> None:
        raise ValueError(
            f"a model converted to {self.config.attn_kernels['method']} has no indexers"
        )

    def extend(self, layer: Any, device: torch.device, dtype: torch.dtype) -> None:
        """Add the method's weights to an attention layer, without values."""

    def initial_values(self, layer: Any, generator: torch.Generator) -> dict[str, Tensor]:
        """What those weights start from, by name, in fp32 on the CPU."""
        return {}

    def check_limits(self) -> None:
        """Refuse, in a new conversion, options that would run only on the CPU."""

    @staticmethod
    def attend(layer: Any, x: Tensor, rope: Any, step: Step, cache: Any) -> Tensor:
        """The layer's output `[B,T,hidden_size]`."""
        raise NotImplementedError

    def check(self, decoder: Any, call: Call, layout: Layout) -> None:
        """No method has a sliding window, which changes nothing until a sequence outgrows it."""
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        if window is None or "sliding_attention" not in kinds or layout.counts.shape[1] <= window:
            return
        length = layout.longest
        if (cache := call.get("cache")) is not None:
            length = cache.get_seq_length(self.first_layer(decoder)) + layout.end.shape[1]
        if length > window:
            raise ValueError(
                f"a converted model has no sliding_window, so it takes at most {window} tokens, "
                f"got {int(length)}. Set config.sliding_window to None to see all earlier tokens"
            )

    def prepare_cache(self, cache: Any) -> None:
        """Swap a new cache's layers for the method's, whoever made it."""
        cache.layers += [DynamicLayer() for _ in range(len(cache), self.config.num_hidden_layers)]
        dynamic, static = self.cache_layers
        takes_any = dynamic is DynamicLayer  # such as a quantised cache's layers
        for index, old in enumerate(cache.layers):
            if type(old) in self.cache_layers or (takes_any and type(old) not in _WINDOWS):
                continue
            if type(old) not in _PLAIN_LAYERS:
                raise ValueError(f"this method cannot use a cache of {type(old).__name__}")
            if old.get_seq_length():
                raise ValueError("cache was filled by a model that was not converted in this way")
            is_static = isinstance(old, StaticLayer)
            size = max(getattr(layer, "max_cache_len", 0) for layer in cache.layers)
            cache.layers[index] = static(max_cache_len=size) if is_static else dynamic()


def project(layer: Any, x: Tensor, rope: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's q, k and v, each `[B,T,heads,D]`, in one dtype."""
    q, k, v = (
        projection(x).unflatten(2, (-1, layer.head_dim))
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if q.shape[2] != (heads := layer.config.num_attention_heads):
        raise ValueError(
            f"a converted model has no tensor parallelism, but q_proj gave {q.shape[2]} of "
            f"{heads} heads"
        )
    if hasattr(layer, "q_norm"):
        q, k = layer.q_norm(q), layer.k_norm(k)
    # Fused replacements for this function take only the stock layer's order of axes.
    q, k = apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *rope)
    return q.transpose(1, 2).to(v.dtype), k.transpose(1, 2).to(v.dtype), v


def attention_forward(
    method: type[Method],
    layer: nn.Module,
    hidden_states: Tensor,
    position_embeddings: Any,
    attn_kernels_step: Step,
    cache: Any = None,
    **checked_by_the_decoder: Any,
) -> tuple[Tensor, None]:
    return method.attend(layer, hidden_states, position_embeddings, attn_kernels_step, cache), None
