"""The classes of converted models and of their configs, made from the stock ones when needed.

transformers, peft and TRL decide many things by a model's class name and its config's `model_type`:
whether to shift labels, which modules to adapt, which tokenizer to load. So in memory a converted
model has the stock model's name and type. In `config.json` it has the type `attn_kernels`, so that
nothing loads it as the dense model that it was.
"""

import copy
import os
from functools import cache
from types import MappingProxyType
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from .converted import apply_method, initialise, saved_method
from .decoder import decoder_of

_PREFIX, _TYPE = "AttnKernels", "attn_kernels"
_FORMAT_1_TYPES = "llama", "qwen2", "qwen3", "mistral"  # each was saved as `attn_kernels_<type>`
_HEADS = {
    "AutoModel": "MODEL_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}

# A stock class only warns about another model type. It fails at a number of layers that is no
# integer, and prints it, so the saved one ends with this.
_NOTICE = " (a converted model: load it with attn_kernels_transformers.from_pretrained)"


class _NoPath(str):
    """A path that counts as none, and that explains itself in the error of whatever loads it."""

    def __bool__(self) -> bool:
        return False


NO_PATH = _NoPath(
    "a converted model has no path until it is saved. In TRL, call save_pretrained first, or give "
    "processing_class and a copy of the model as ref_model"
)


class _ModelType:
    """The config class has a type of its own, which is saved. Its instances have the stock one."""

    def __get__(self, config: Any, kind: Any) -> str:
        return _TYPE if config is None else kind.stock_class.model_type

    def __set__(self, config: Any, value: str) -> None:
        """Loading a config sets every field of its file."""


class _ConvertedConfig:
    model_type: Any
    stock_class: Any

    # TRL reads it for any architecture that is not in transformers. Empty, it means no remote code.
    auto_map: Any = MappingProxyType({})

    def __setattr__(self, name: str, value: Any) -> None:
        """Without a window there are no sliding layers, for which transformers would need one."""
        super().__setattr__(name, value)
        kinds = vars(self).get("layer_types")
        has_own_rope = "sliding_attention" in (vars(self).get("rope_parameters") or {})
        if name == "sliding_window" and value is None and kinds and not has_own_rope:
            self.layer_types = [x.replace("sliding_attention", "full_attention") for x in kinds]

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers would warn that a file in format 1 names another type."""
        fields, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        is_converted = fields.get("model_type", "").startswith(_TYPE)
        return fields | {"model_type": _TYPE} if is_converted else fields, unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        fields = copy.deepcopy(config_dict)
        fields.pop("stock_model_type", None)
        text = fields.get("text_config") or fields
        if isinstance(layers := text.get("num_hidden_layers"), str):
            text["num_hidden_layers"] = int(layers.removesuffix(_NOTICE))
        if isinstance(text.get("hidden_act"), str):  # where format 1 has the notice
            text["hidden_act"] = text["hidden_act"].removesuffix(_NOTICE)
        return super().from_dict(fields, **kwargs)  # type: ignore[misc]

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"model_type": self.model_type}  # type: ignore[misc]
        return {name: "" if isinstance(x, _NoPath) else x for name, x in fields.items()}

    def to_diff_dict(self: Any) -> dict[str, Any]:
        saved = super().to_diff_dict()  # type: ignore[misc]
        saved.update(model_type=_TYPE, stock_model_type=self.model_type)
        layers = self.get_text_config().num_hidden_layers
        (saved.get("text_config") or saved)["num_hidden_layers"] = f"{layers}{_NOTICE}"
        if names := saved.get("architectures"):
            saved["architectures"] = [_PREFIX + name.removeprefix(_PREFIX) for name in names]
        return saved

    def to_json_string(self, use_diff: bool = True) -> str:
        """Every file must name the converted type, which `to_dict` does not."""
        return super().to_json_string()  # type: ignore[misc]


class _ConvertedModel:
    stock_class: Any
    config: Any
    name_or_path: str

    def __init__(self, config: Any) -> None:
        config = copy.deepcopy(config)  # it records this model's options, which `patch` changes
        method = saved_method(config.get_text_config())
        for part in config, config.get_text_config():  # so that the models within are stock ones
            part.__class__ = getattr(part, "stock_class", type(part))
        super().__init__(config)  # type: ignore[call-arg]
        mark_converted(config)
        apply_method(self, method)

    @classmethod
    def is_custom_code(cls) -> bool:
        """transformers renames and fuses a checkpoint's weights only for its own classes."""
        return False

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers looks for the answer in the source of the class's module."""
        return cls.stock_class._can_set_experts_implementation()

    def _initialize_weights(self, module: Any, *args: Any) -> None:
        """transformers calls this for the model itself last, as when it leaves the meta device."""
        is_new = module is self and not getattr(self, "_is_hf_initialized", False)
        super()._initialize_weights(module, *args)  # type: ignore[misc]
        if is_new and (decoder := decoder_of(self)) is not None:
            initialise(decoder)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        decoder_of(self).attn_kernels.is_unsaved = False
        if not self.name_or_path:  # peft records it as its adapters' base
            self.name_or_path = self.config.name_or_path = os.path.abspath(save_directory)

    def create_masks_for_generate(
        self: Any, inputs_embeds: Any, attention_mask: Any, cache: Any, **unused: Any
    ) -> dict[str, Any]:
        """For a static cache, `generate` would make a mask `[B,1,T,S]`."""
        decoder = self.get_decoder()
        return decoder.attn_kernels.masks_for_generate(
            decoder, inputs_embeds, attention_mask, cache
        )


@cache
def config_class(stock: Any) -> Any:
    """The class of a stock config once it is converted."""
    kind: Any = type(_PREFIX + stock.__name__, (_ConvertedConfig, stock), {"__module__": __name__})
    kind.model_type, kind.stock_class = _ModelType(), stock
    for auto, mapping in _HEADS.items():
        models = getattr(transformers, mapping)
        if stock in models and getattr(models[stock], "config_class", None) is stock:
            getattr(transformers, auto).register(kind, _model_class(models[stock], kind))
    return kind


@cache
def _model_class(stock: Any, config: type) -> type:
    names = {"__module__": __name__, "__qualname__": _PREFIX + stock.__name__}
    fields = {"config_class": config, "stock_class": stock, **names}
    return type(stock.__name__, (_ConvertedModel, stock), fields)


def model_class(stock: Any) -> Any:
    """The class of a stock model once it is converted."""
    return _model_class(stock, config_class(stock.config_class))


def mark_converted(config: Any) -> None:
    """Change a stock config's class, and that of its text config, which may be saved alone."""
    for part in config, config.get_text_config():
        vars(part).pop("model_type", None)
        if not isinstance(part, _ConvertedConfig):
            part.__class__ = config_class(part.__class__)


def __getattr__(name: str) -> type:
    """pickle and peft look a class up in its module, by its name with or without the prefix."""
    stock: Any = None if name[0] == "_" else getattr(transformers, name.removeprefix(_PREFIX), None)
    if not (isinstance(stock, type) and stock.__module__.startswith("transformers.models.")):
        raise AttributeError(name)
    make: Any = config_class if issubclass(stock, PreTrainedConfig) else model_class
    return make(stock)


class _SavedConfig(PreTrainedConfig):
    """What `AutoConfig` finds for any converted model. It hands the file to the right class."""

    model_type = _TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        in_format_1 = config_dict["model_type"].removeprefix(f"{_TYPE}_")
        stock = CONFIG_MAPPING[config_dict.get("stock_model_type", in_format_1)]
        return config_class(stock).from_dict(config_dict, **kwargs)


for _name in _TYPE, *(f"{_TYPE}_{name}" for name in _FORMAT_1_TYPES):
    CONFIG_MAPPING.register(_name, _SavedConfig)
