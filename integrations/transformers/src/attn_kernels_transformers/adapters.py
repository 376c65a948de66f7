"""Beside peft's adapters, a method's own weights must be trained and saved too.

peft freezes all but its adapters, and its checkpoints hold only those and its `modules_to_save`.
"""

from typing import Any

from torch import nn

_NAMES = "indexer", "b_proj"


def _adapter_names(module: nn.Module) -> tuple[str, ...]:
    """The attributes in which one of peft's wrappers keeps what it saves."""
    return getattr(type(module), "adapter_layer_names", ())


def _is_zero(weights: list[Any]) -> bool:
    """A weight that is offloaded or partitioned cannot be read, and is taken not to be."""
    return all(x.numel() > 0 and not x.is_meta and not x.any() for x in weights)


def _fault(module: nn.Module, is_unsaved: bool) -> str | None:
    """What training would do wrong with one layer's `indexer` or `b_proj`, if anything."""
    if "modules_to_save" in _adapter_names(module):
        return None
    saved = {name for part in module.modules() for name in _adapter_names(part)}
    own = {key: x for key, x in module.named_parameters() if not saved & set(key.split("."))}
    if any(x.requires_grad for x in own.values()):
        return "are trained, but its checkpoints would drop them"
    biases = [x for key, x in own.items() if key.endswith("bias")]
    if is_unsaved and not _is_zero(biases):  # they start at zero
        return "were trained and never saved, and its checkpoints would drop them"
    is_frozen = not any(x.requires_grad for x in module.parameters())
    if is_frozen and (is_unsaved or _is_zero(list(own.values()))):
        return "are frozen at their initial values"
    return None


def check_adapters(decoder: nn.Module, attention: nn.Module, is_unsaved: bool) -> None:
    """Refuse to train if the weights that `attention` has for its method would be left out.

    `is_unsaved` says that `convert` added them, and that no file holds them yet.
    """
    if not any(_adapter_names(module) for module in decoder.modules()):
        return
    for path, module in attention.named_modules():
        name = path.rpartition(".")[2]
        if name in _NAMES and (fault := _fault(module, is_unsaved)):
            raise ValueError(
                f"with peft, the weights of {name} {fault}. "
                f'Give its config modules_to_save=["{name}"]'
            )
