"""Giving a decoder's layers a method: its options, its weights and its forwards."""

import inspect
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from transformers import initialization

from .decoder import install
from .forwards import has_own_forward
from .interface import refuse, route
from .requirements import DSA, require_counts, require_packages

FORMAT_VERSION = 2

_METHODS = {  # the file in `methods`, the class, and the packages that it needs
    "dsa": ("dsa", "DSA", DSA),
    "deltaformer": ("deltaformer", "DeltaFormer", ("deltaformer_kernels",)),
    "hash": ("qksparse", "Hash", ("qksparse_kernels",)),
    "drop": ("qksparse", "Drop", ("qksparse_kernels",)),
}


def make_method(config: Any, name: str, options: dict[str, Any], layers: Any) -> Any:
    """Check a method's name and options, and that it suits the decoder's config."""
    if name not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, got {name!r}")
    file, class_name, packages = _METHODS[name]
    require_counts("a converted model")
    require_packages(f"method {name!r}", *packages)
    if dropout := getattr(config, "attention_dropout", 0):
        raise ValueError(f"attention_dropout must be 0, got {dropout}")
    if getattr(config, "use_bidirectional_attention", False):
        raise ValueError("use_bidirectional_attention must be False: every method is causal")
    kind = getattr(import_module(f".methods.{file}", __package__), class_name)
    signature = inspect.signature(kind)
    try:
        signature.bind(config, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "no options"
        raise TypeError(f"method {name!r} takes {known}: {error}") from None
    method = kind(config, **options)
    method.name = name
    method.choose_layers(layers)
    return method


def saved_method(config: Any) -> Any:
    """The method that a decoder's config records. In format 1, every layer has it."""
    saved = getattr(config, "attn_kernels", {})
    if (version := saved.get("format_version")) not in (1, FORMAT_VERSION):
        raise ValueError(
            f"attn_kernels.format_version must be 1 or {FORMAT_VERSION}, got {version!r}: if it is "
            "higher, upgrade attn-kernels-transformers"
        )
    layers = range(config.num_hidden_layers) if version == 1 else saved["layers"]
    return make_method(config, saved["method"], saved["options"], layers)


def _blocks(decoder: Any, method: Any) -> list[Any]:
    """The decoder layers that have the method. A pipeline stage holds only some of them."""
    blocks = (decoder.layers[index] for index in method.layers)
    return [block for block in blocks if not isinstance(block, torch.nn.Identity)]


def _check_attention(block: Any, method: Any) -> None:
    """Refuse what can be seen before a call. `interface` refuses the rest."""
    attention: Any = getattr(block, "self_attn", None)
    if not all(hasattr(attention, name) for name in ("config", "head_dim", "layer_idx")):
        raise ValueError(
            f"{type(block).__name__} must have a self_attn with config, head_dim and layer_idx"
        )
    if has_own_forward(attention):
        raise ValueError("the forward of the model's attention is already replaced")
    if not getattr(attention, "is_causal", True):
        refuse("is_causal=False", attention)
    if getattr(attention, "sinks", None) is not None and "s_aux" not in method.features:
        refuse("attention sinks", attention)
    if getattr(attention, "attn_logit_softcapping", None) and "softcap" not in method.features:
        refuse("attn_logit_softcapping", attention)


def _device_of(block: Any) -> torch.device:
    """An offloaded weight is on the meta device, and accelerate knows where it is used."""
    owner = next(x for x in block.modules() if list(x.parameters(recurse=False)))
    device = getattr(getattr(owner, "_hf_hook", None), "execution_device", None)
    return next(owner.parameters()).device if device is None else torch.device(device)


def apply_method(model: Any, method: Any) -> None:
    """Give the chosen layers the method's weights and attention, and record it in the config."""
    decoder = model.get_decoder()
    for block in _blocks(decoder, method):
        _check_attention(block, method)
    # Quantised weights are not of the dtype that the model computes in.
    dtype = next(x.dtype for x in decoder.parameters() if x.is_floating_point() and x.itemsize > 1)
    for block in _blocks(decoder, method):
        attention, stock = block.self_attn, {*block.modules()}
        method.extend(attention, _device_of(block), dtype)
        for added in {*block.modules()} - stock:
            added._is_hf_initialized = True  # or a parent's `post_init` would draw it anew
        route(attention.train(attention.training), type(method))
    install(model, decoder, method)
    initialise(decoder)
    method.config.attn_kernels = {
        "method": method.name,
        "format_version": FORMAT_VERSION,
        "layers": method.layers,
        "options": method.options,
    }


@torch.no_grad()
def initialise(decoder: Any) -> None:
    """Fill the method's weights, apart from those that transformers has just loaded.

    The values depend on the layer alone. So all ranks agree on them, and an adapter that was
    trained on one conversion fits the next.
    """
    for block in _blocks(decoder, decoder.attn_kernels):
        attention = block.self_attn
        generator = torch.Generator().manual_seed(attention.layer_idx)
        for name, values in decoder.attn_kernels.initial_values(attention, generator).items():
            weight = attrgetter(name)(attention)
            if hasattr(weight, "device_mesh"):
                from torch.distributed.tensor import distribute_tensor

                values = distribute_tensor(values, weight.device_mesh, weight.placements)
            initialization.copy_(weight, values)
