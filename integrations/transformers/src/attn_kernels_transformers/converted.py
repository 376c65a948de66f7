"""Giving a Llama-shaped model a method: its options, its weights and its forwards."""

import inspect
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from transformers import initialization

from .decoder import install
from .forwards import has_own_forward, replace_forward
from .requirements import DSA, require_counts, require_packages

FORMAT_VERSION = 1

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


def _attention_layers(decoder: Any) -> list[Any]:
    """A pipeline stage holds only some of them."""
    return [layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn")]


def apply_method(model: Any, name: str, method: Any) -> None:
    """Give every attention layer the method's weights and forward, and record it in the config."""
    from .methods.llama import attention_forward

    if any(map(has_own_forward, _attention_layers(model.model))):
        raise ValueError("the forward of the model's attention is already replaced")
    for attention in _attention_layers(model.model):
        beside, stock = (
            model.model.layers[attention.layer_idx].input_layernorm,
            {*attention.modules()},
        )
        # An offloaded weight is on the meta device, and accelerate knows where it is used.
        device = getattr(getattr(beside, "_hf_hook", None), "execution_device", None)
        device = beside.weight.device if device is None else torch.device(device)
        method.extend(attention, device, beside.weight.dtype)
        for added in {*attention.modules()} - stock:
            added._is_hf_initialized = True  # or a parent's `post_init` would draw it anew
        replace_forward(
            attention.train(attention.training), partial(attention_forward, type(method))
        )
    install(model, model.model, method)
    initialise(model.model)
    saved = {"method": name, "format_version": FORMAT_VERSION, "options": method.options}
    method.config.attn_kernels = saved


@torch.no_grad()
def initialise(decoder: Any) -> None:
    """Fill the method's weights, apart from those that transformers has just loaded.

    The values depend on the layer alone. So all ranks agree on them, and an adapter that was
    trained on one conversion fits the next.
    """
    for attention in _attention_layers(decoder):
        generator = torch.Generator().manual_seed(attention.layer_idx)
        for name, values in decoder.attn_kernels.initial_values(attention, generator).items():
            weight = attrgetter(name)(attention)
            if hasattr(weight, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                values = distribute_tensor(values, weight.device_mesh, weight.placements)
            initialization.copy_(weight, values)
