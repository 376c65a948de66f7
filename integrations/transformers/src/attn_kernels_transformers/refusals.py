"""What an option, a call or the tools around a model may ask for, and our attention cannot do."""

import warnings
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .forwards import Call
from .requirements import require_counts

# The stock attention functions and masks take these from a call.
_UNSUPPORTED = "position_bias", "softcap", "sliding_window", "s_aux", "block_sequence_ids"


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def check_limit(name: str, value: int, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} must be at most {most}, which the GPU kernels take, got {value}")


def check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        check_count(name, value)


def check_options(config: Any, call: Call) -> None:
    if call.get("is_causal") is False or getattr(config, "is_causal", True) is False:
        raise ValueError("is_causal must be True on these kernels, got False")
    for name in _UNSUPPORTED:
        if call.get(name) is not None:
            raise ValueError(f"{name} is not supported on these kernels")
    if call.get("output_attentions", config.output_attentions):
        warnings.warn("output_attentions=True has no effect on these kernels", stacklevel=2)
    if (cache := call.get("cache")) is not None:
        require_counts("without use_cache=False, this model")
        if not isinstance(cache, Cache):
            raise TypeError(
                f"cache must be a transformers Cache, got {type(cache).__name__}. Continuous "
                "batching (generate_batch) has a cache of its own, and is not supported"
            )


@torch.compiler.assume_constant_result
def _bypassed(name: str | None) -> str:
    """Why the model's attention function, called `name`, cannot be left out, if it cannot."""
    if F.scaled_dot_product_attention.__module__.startswith("torch.distributed"):
        return (
            "context parallelism is not supported on these kernels: each rank would attend to its "
            "own part of the sequence alone. Set cp_size to 1"
        )
    if name is None or name not in ALL_ATTENTION_FUNCTIONS or "/" in name:  # a kernel from the Hub
        return ""
    function = ALL_ATTENTION_FUNCTIONS[name]
    if (source := getattr(function, "func", function).__module__).startswith("transformers."):
        return ""
    return (
        f"the attention function {name!r} comes from {source}, and these kernels would bypass it. "
        "Sequence parallelism, such as DeepSpeed's, is not supported: set sp_size to 1"
    )


def check_whole_sequences(config: Any) -> None:
    """Tools that share a sequence out among ranks do so in a function that we never call."""
    if message := _bypassed(config._attn_implementation):
        raise ValueError(message)
