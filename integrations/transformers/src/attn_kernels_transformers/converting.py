"""`convert` and `from_pretrained`, for Llama-shaped models."""

import copy
import os
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from .classes import CLASSES, NO_PATH
from .converted import apply_method, make_method
from .decoder import decoder_of
from .patching import Model

_ADDED = "indexer", "b_proj", "rotations"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"


def convert(model: Model, method: str, **options: Any) -> Model:
    """Give a Llama-shaped model another attention. It works in place, and returns the model.

    Every parameter stays, under its name. Convert before making an optimiser, adding adapters or
    sharding, since the method may add parameters.

    Args:
        model: A `...ForCausalLM` of type `llama`, `qwen2`, `qwen3` or `mistral`.
        method: One of
            "dsa": adds an indexer to each layer. It takes `topk`, the keys that a query attends
                to, up to 8192; `index_n_heads=4`, up to 128; and `patch`'s `stage` and
                `indexer_loss_weight`.
            "deltaformer": adds β at zero, so the logits are at first unchanged.
            "hash": attends within `num_buckets` buckets, an even number.
            "drop": drops a share `sparsity` of each head's queries and keys.

    Raises:
        ValueError: For another model or method, or a value that the method cannot honour.
        TypeError: For an option that is missing, or not the method's.
        ModuleNotFoundError: If the method's package is missing.
    """
    stock: Any = model
    model_type = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if decoder_of(model) is not None:
        raise ValueError("model is already converted or patched")
    if model_type not in CLASSES:
        raise ValueError(f"model must be one of {', '.join(CLASSES)}, got {model_type}")
    kind: Any = CLASSES[model_type]
    if type(model) is not kind.__bases__[1]:
        raise ValueError(
            f"model must be a plain {kind.__bases__[1].__name__}, got {type(model).__name__}: "
            "convert it before adding adapters or sharding it"
        )
    old, config = stock.config, copy.deepcopy(stock.config)  # other models may share the old one
    config.__class__ = kind.config_class
    vars(config).pop("model_type", None)
    plan = make_method(config, method, options)
    plan.check_limits()
    apply_method(model, method, plan)
    plan.is_unsaved = True
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config
    model.__class__ = kind
    # peft would name the dense model as its adapter's base, and TRL would load it as the reference.
    stock.name_or_path, config._name_or_path = "", NO_PATH
    return model


def from_pretrained(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a converted model that `save_pretrained` wrote.

    Args:
        path, **kwargs: As for `AutoModelForCausalLM.from_pretrained`, which also loads it once
            this package is imported.

    Raises:
        ValueError: If the model is not a converted one, is in a newer format, or lacks any of the
            method's weights.
    """
    where = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    saved, _ = PreTrainedConfig.get_config_dict(path, **where)
    if "attn_kernels" not in saved:
        raise ValueError(
            f"{path} holds no converted model's config.json: load it with transformers, then call "
            "patch or convert"
        )
    wants_report = kwargs.pop("output_loading_info", False)
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **kwargs)
    if missing := sorted(x for x in report["missing_keys"] if set(x.split(".")) & set(_ADDED)):
        raise ValueError(
            f"{path} lacks {len(missing)} of the method's weights, such as {missing[0]}"
        )
    return (model, report) if wants_report else model
