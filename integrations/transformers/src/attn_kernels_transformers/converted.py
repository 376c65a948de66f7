"""The classes of converted models, and how their configs are saved.

Each has a model type of its own, so that nothing takes a saved one for the model that it was.
"""

import inspect
from functools import partial
from importlib import import_module
from types import MappingProxyType
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from .decoder import install
from .forwards import has_own_forward, replace_forward
from .requirements import DSA, require_counts, require_packages

FORMAT_VERSION = 1

# A stock class only warns about another model type. It stops at an activation that it does not
# know, and prints its name, so the saved one ends with this.
_NOTICE = " (a converted model: load it with attn_kernels_transformers.from_pretrained)"

_METHODS = {  # the file in `methods`, the class, and the packages that it needs
    "dsa": ("dsa", "DSA", DSA),
    "deltaformer": ("deltaformer", "DeltaFormer", ("deltaformer_kernels",)),
    "hash": ("qksparse", "Hash", ("qksparse_kernels",)),
    "drop": ("qksparse", "Drop", ("qksparse_kernels",)),
}


def make_method(config: Any, name: str, options: dict[str, Any]) -> Any:
    """Check a method's name and options, and that it suits the config."""
    if name not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, got {name!r}")
    file, class_name, packages = _METHODS[name]
    require_counts("a converted model")
    require_packages(f"method {name!r}", *packages)
    if config.attention_dropout:
        raise ValueError(f"attention_dropout must be 0, got {config.attention_dropout}")
    kind = getattr(import_module(f".methods.{file}", __package__), class_name)
    signature = inspect.signature(kind)
    try:
        signature.bind(config, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "no options"
        raise TypeError(f"method {name!r} takes {known}: {error}") from None
    return kind(config, **options)


def apply_method(model: Any, name: str, method: Any) -> None:
    """Give every attention layer the method's weights and forward, and record it in the config."""
    from .methods.llama import attention_forward

    if any(has_own_forward(layer.self_attn) for layer in model.model.layers):
        raise ValueError("the forward of the model's attention is already replaced")
    for layer in model.model.layers:
        attention, beside = layer.self_attn, layer.input_layernorm
        # An offloaded weight is on the meta device, and accelerate knows where it is used.
        device = getattr(getattr(beside, "_hf_hook", None), "execution_device", None)
        device = beside.weight.device if device is None else torch.device(device)
        method.extend(attention, device, beside.weight.dtype)
        replace_forward(
            attention.train(attention.training), partial(attention_forward, type(method))
        )
    install(model, model.model, method)
    saved = {"method": name, "format_version": FORMAT_VERSION, "options": method.options}
    method.config.attn_kernels = saved


class _ConvertedConfig:
    # TRL reads it for any architecture that is not in transformers. Empty, it means no remote code.
    auto_map: Any = MappingProxyType({})

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()  # type: ignore[misc]
        return saved | {"hidden_act": saved["hidden_act"].removesuffix(_NOTICE) + _NOTICE}


class _ConvertedModel:
    def __init__(self, config: Any) -> None:
        saved = getattr(config, "attn_kernels", {})
        if (version := saved.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"attn_kernels.format_version must be {FORMAT_VERSION}, got {version!r}: if it is "
                "higher, upgrade attn-kernels-transformers"
            )
        config.hidden_act = config.hidden_act.removesuffix(_NOTICE)
        method = make_method(config, saved["method"], saved["options"])
        super().__init__(config)  # type: ignore[call-arg]
        apply_method(self, saved["method"], method)

    @staticmethod
    def create_masks_for_generate(
        config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, **unused: Any
    ) -> dict[str, Any]:
        """For a static cache, `generate` would make a mask `[B,1,T,S]`."""
        mask = None if attention_mask is None else attention_mask != 0
        counts = masking_utils.create_compression_mask(config, inputs_embeds, mask, cache, 0)
        return {"indexed_attention": counts}


def _converted_class(name: str) -> type:
    stock_config, stock = (getattr(transformers, name + x) for x in ("Config", "ForCausalLM"))
    model_type = f"attn_kernels_{stock_config.model_type}"
    fields: dict[str, Any] = {"__module__": __name__, "model_type": model_type}
    config = type(f"AttnKernels{name}Config", (_ConvertedConfig, stock_config), fields)
    fields = {"__module__": __name__, "config_class": config}
    model = type(f"AttnKernels{name}ForCausalLM", (_ConvertedModel, stock), fields)
    globals().update({kind.__name__: kind for kind in (config, model)})  # where pickle looks
    AutoConfig.register(model_type, config)
    AutoModelForCausalLM.register(config, model)
    return model


CLASSES = {name.lower(): _converted_class(name) for name in ("Llama", "Qwen2", "Qwen3", "Mistral")}
