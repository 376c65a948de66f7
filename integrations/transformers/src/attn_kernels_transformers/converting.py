"""`convert` and `from_pretrained`."""

import copy
import inspect
import os
from collections.abc import Iterable
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from . import classes
from .converted import apply_method, make_method
from .decoder import decoder_of
from .patching import Model

_ADDED = "indexer", "b_proj", "rotations"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"


def _stock_decoder(model: Any) -> Any:
    name = type(model).__name__
    if decoder_of(model) is not None:
        raise ValueError("model is already converted or patched")
    if not isinstance(model, PreTrainedModel) or getattr(transformers, name, 0) is not type(model):
        raise ValueError(
            f"model must be of one of transformers' own classes, got {name}. Convert it before "
            "adding adapters or sharding it"
        )
    decoder = model.get_decoder()
    if model.config.is_encoder_decoder:
        raise ValueError(f"model must be decoder-only, and {name} has an encoder")
    if not hasattr(inspect.getmodule(decoder), "ALL_ATTENTION_FUNCTIONS"):
        raise ValueError(f"{name} does not attend through transformers' AttentionInterface")
    if not (isinstance(decoder, PreTrainedModel) and hasattr(decoder, "layers")):
        raise ValueError(f"{type(decoder).__name__} does not keep its decoder layers in `layers`")
    return decoder


def convert(
    model: Model, method: str, *, layers: Iterable[int] | None = None, **options: Any
) -> Model:
    """Give a causal model another attention. It works in place, and returns the model.

    Every parameter stays, under its name. Convert before making an optimiser, adding adapters or
    sharding, since the method may add parameters.

    Args:
        model: A transformers decoder with any head or none, or a vision-language model around one.
            Its attention must go through `AttentionInterface`. The README lists the tested types.
        layers: The indices of the layers to convert. The default is those with full attention, or
            all if every layer has a sliding window.
        method: One of
            "dsa": adds an indexer to each layer. It takes `topk`, the keys that a query attends
                to, up to 8192; `index_n_heads=4`, up to 128; and `patch`'s `stage` and
                `indexer_loss_weight`.
            "deltaformer": adds β at zero, so the logits are at first unchanged.
            "hash": attends within `num_buckets` buckets, an even number.
            "drop": drops a share `sparsity` of each head's queries and keys.

    Raises:
        ValueError: For a model, a feature of its attention or a value that the method cannot
            honour. A feature that shows only in a call raises there.
        TypeError: For an option that is missing, or not the method's.
        ModuleNotFoundError: If the method's package is missing.
    """
    stock: Any = model
    decoder = _stock_decoder(model)
    copies: dict[int, Any] = {}
    config = copy.deepcopy(stock.config, copies)  # other models may share the old one
    plan = make_method(copies[id(decoder.config)], method, options, layers)
    plan.check_limits()
    apply_method(model, plan)
    plan.is_unsaved = True
    for module in model.modules():
        if id(old := vars(module).get("config")) in copies and old is not None:
            module.config = copies[id(old)]
    classes.mark_converted(config)
    model.__class__ = classes.model_class(type(model))
    # peft would name the dense model as its adapter's base, and TRL would load it as the reference.
    stock.name_or_path, config._name_or_path = "", classes.NO_PATH
    return model


def from_pretrained(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a converted model that `save_pretrained` wrote, as the class that it was saved from.

    Args:
        path, **kwargs: As for `from_pretrained` of transformers' `Auto` classes, which also load
            it once this package is imported, and can give it another head.

    Raises:
        ValueError: If the model is not a converted one, is in a newer format, or lacks any of the
            method's weights.
    """
    where = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    saved, _ = PreTrainedConfig.get_config_dict(path, **where)
    if "attn_kernels" not in (saved.get("text_config") or saved):
        raise ValueError(
            f"{path} holds no converted model's config.json: load it with transformers, then call "
            "patch or convert"
        )
    wants_report = kwargs.pop("output_loading_info", False)
    names = saved.get("architectures")
    kind = getattr(classes, names[0]) if names else AutoModelForCausalLM
    model, report = kind.from_pretrained(path, output_loading_info=True, **kwargs)
    if missing := sorted(x for x in report["missing_keys"] if set(x.split(".")) & set(_ADDED)):
        raise ValueError(
            f"{path} lacks {len(missing)} of the method's weights, such as {missing[0]}"
        )
    return (model, report) if wants_report else model
