"""The classes of converted models and of their configs.

transformers, peft and TRL decide many things by a model's class name and its config's `model_type`:
whether to shift labels, which modules to adapt, which tokenizer to load. So in memory a converted
model has the stock model's name and type. In `config.json` it has its own, so that nothing loads it
as the dense model that it was.
"""

import copy
from types import MappingProxyType
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from .converted import FORMAT_VERSION, apply_method, initialise, make_method

_PREFIX = "AttnKernels"

# A stock class only warns about another model type. It fails at an activation that it does not
# know, and prints its name, so the saved one ends with this.
_NOTICE = " (a converted model: load it with attn_kernels_transformers.from_pretrained)"


class _NoPath(str):
    """A path that counts as none, and that explains itself in the error of whatever loads it."""

    def __bool__(self) -> bool:
        return False


NO_PATH = _NoPath(
    "a converted model has no path until it is saved and loaded again. In TRL, do that first, or "
    "give processing_class and a copy of the model as ref_model"
)


class _ModelType:
    """The config class has a type of its own, which is saved. Its instances have the stock one."""

    def __init__(self, stock: str) -> None:
        self.stock = stock

    def __get__(self, config: Any, kind: type) -> str:
        return f"attn_kernels_{self.stock}" if config is None else self.stock

    def __set__(self, config: Any, value: str) -> None:
        """Loading a config sets every field of its file."""


class _ConvertedConfig:
    model_type: Any

    # TRL reads it for any architecture that is not in transformers. Empty, it means no remote code.
    auto_map: Any = MappingProxyType({})

    def __setattr__(self, name: str, value: Any) -> None:
        """Without a window there are no sliding layers, for which transformers would need one."""
        super().__setattr__(name, value)
        if name == "sliding_window" and value is None and vars(self).get("layer_types"):
            self.layer_types: list[str] = ["full_attention"] * len(self.layer_types)

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"model_type": self.model_type}  # type: ignore[misc]
        return {name: "" if isinstance(x, _NoPath) else x for name, x in fields.items()}

    def to_diff_dict(self) -> dict[str, Any]:
        saved = super().to_diff_dict()  # type: ignore[misc]
        saved["model_type"] = type(self).model_type
        saved["hidden_act"] = saved["hidden_act"].removesuffix(_NOTICE) + _NOTICE
        if names := saved.get("architectures"):
            saved["architectures"] = [_PREFIX + name.removeprefix(_PREFIX) for name in names]
        return saved

    def to_json_string(self, use_diff: bool = True) -> str:
        """Every file must name the converted type, which `to_dict` does not."""
        return super().to_json_string()  # type: ignore[misc]


class _ConvertedModel:
    model: Any

    def __init__(self, config: Any) -> None:
        saved = getattr(config, "attn_kernels", {})
        if (version := saved.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"attn_kernels.format_version must be {FORMAT_VERSION}, got {version!r}: if it is "
                "higher, upgrade attn-kernels-transformers"
            )
        config = copy.deepcopy(config)  # it records this model's options, which `patch` changes
        config.hidden_act = config.hidden_act.removesuffix(_NOTICE)
        method = make_method(config, saved["method"], saved["options"])
        super().__init__(config)  # type: ignore[call-arg]
        apply_method(self, saved["method"], method)

    def _initialize_weights(self, module: Any, *args: Any) -> None:
        """transformers calls this for the model itself last, as when it leaves the meta device."""
        is_new = module is self and not getattr(self, "_is_hf_initialized", False)
        super()._initialize_weights(module, *args)  # type: ignore[misc]
        if is_new and hasattr(self.model, "attn_kernels"):
            initialise(self.model)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(*args, **kwargs)  # type: ignore[misc]
        self.model.attn_kernels.is_unsaved = False

    def create_masks_for_generate(
        self, config: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, **unused: Any
    ) -> dict[str, Any]:
        """For a static cache, `generate` would make a mask `[B,1,T,S]`."""
        mask = None if attention_mask is None else attention_mask != 0
        self.model.attn_kernels.prepare_cache(cache)
        layer = self.model.attn_kernels.first_layer(self.model)
        counts = masking_utils.create_compression_mask(config, inputs_embeds, mask, cache, layer)
        return {"indexed_attention": counts}


def _converted_class(name: str) -> type:
    stock_config, stock = (getattr(transformers, name + x) for x in ("Config", "ForCausalLM"))
    config: Any = type(f"{_PREFIX}{name}Config", (_ConvertedConfig, stock_config), {})
    config.model_type = _ModelType(stock_config.model_type)
    fields = {"config_class": config, "__qualname__": _PREFIX + stock.__name__}
    model = type(stock.__name__, (_ConvertedModel, stock), fields)
    for kind in config, model:  # where pickle and peft look for them
        kind.__module__ = __name__
        globals()[kind.__name__] = globals()[kind.__qualname__] = kind
    AutoConfig.register(config.model_type, config)
    AutoModelForCausalLM.register(config, model)
    return model


CLASSES = {name.lower(): _converted_class(name) for name in ("Llama", "Qwen2", "Qwen3", "Mistral")}
