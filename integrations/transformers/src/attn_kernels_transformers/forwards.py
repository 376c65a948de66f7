"""Replacing a module's `forward`, and putting it back.

The module itself stays, and with it its parameters, hooks, sharding and place in the model. Hooks
would not do instead: peft and others call `forward` directly.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import nn

Call = dict[str, Any]


def _slot(module: nn.Module) -> str:
    """Under a `device_map`, `forward` is accelerate's, which moves the weights and calls this."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _refuse_replicas() -> NoReturn:
    raise RuntimeError(
        "nn.DataParallel cannot copy a patched or converted model. Launch with torchrun, or show "
        "the process one GPU with CUDA_VISIBLE_DEVICES"
    )


class Replacement:
    """A module's `attn_kernels_forward`. Once `new` is None it has been undone."""

    def __init__(
        self, new: Callable[..., Any], stock: Callable[..., Any], names: list[str]
    ) -> None:
        self.new: Callable[..., Any] | None = new
        self.stock = stock
        self.names = names  # of the stock parameters


def _dispatch(module: nn.Module, own: Replacement, /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper that was put on later may still call this after the module is restored."""
    return own.stock(*args, **kwargs) if own.new is None else own.new(module, *args, **kwargs)


def is_replaced(module: nn.Module) -> bool:
    return "attn_kernels_forward" in vars(module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether someone else has replaced what the module computes."""
    forward = getattr(module, _slot(module))
    stock = type(module).forward, _dispatch
    return getattr(forward, "__func__", getattr(forward, "func", None)) not in stock


def replace_forward(module: nn.Module, new: Callable[..., Any]) -> None:
    """Call `new(module, ...)` instead."""
    signature = inspect.signature(partial(type(module).forward, module))
    own = Replacement(new, getattr(module, _slot(module)), list(signature.parameters))
    forward: Any = partial(_dispatch, module, own)
    forward.__signature__ = signature  # which `Trainer` and `generate` read
    vars(module).update(
        {_slot(module): forward},
        attn_kernels_forward=own,
        _replicate_for_data_parallel=_refuse_replicas,  # a copy would run the original's weights
    )


def restore_forward(module: nn.Module) -> None:
    attributes, slot = vars(module), _slot(module)
    own = attributes.pop("attn_kernels_forward")
    own.new = None
    del attributes["_replicate_for_data_parallel"]
    if getattr(attributes.get(slot), "func", None) is _dispatch:
        attributes[slot] = own.stock
        if slot == "forward" and not has_own_forward(module):
            del attributes[slot]


def by_name(module: Any, args: tuple[Any, ...], kwargs: Call) -> Call:
    """All of a call's arguments as keywords, with the cache under one name."""
    names = module.attn_kernels_forward.names
    call = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
    if (cache := call.pop("past_key_values", None)) is not None:
        if call.get("cache") is not None:
            raise ValueError("give cache or past_key_values, not both")
        call["cache"] = cache
    return call
