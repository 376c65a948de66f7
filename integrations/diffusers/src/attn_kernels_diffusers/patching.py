"""`patch` and `unpatch`."""

from numbers import Integral, Real
from typing import Any, TypeVar

from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch import nn

from .hooks import FluxHooks, Hooks, WanHooks, refuse_context_parallelism
from .processors import SparseProcessor

Model = TypeVar("Model", bound=nn.Module)

_MODELS: dict[type, type[Hooks]] = {
    WanTransformer3DModel: WanHooks,
    FluxTransformer2DModel: FluxHooks,
}


def _hooks_for(transformer: object) -> type[Hooks]:
    for model, hooks in _MODELS.items():
        if isinstance(transformer, model):
            return hooks
    advice = ". Pass the pipeline's `transformer`" if hasattr(transformer, "transformer") else ""
    raise TypeError(
        f"transformer must be a {' or a '.join(x.__name__ for x in _MODELS)}, "
        f"got {type(transformer).__name__}{advice}"
    )


def _check(name: str, value: Any, kind: type, needed: str, holds: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {needed}, got {value!r}")
    if not holds(value):
        raise ValueError(f"{name} must be {needed}, got {value!r}")


def _set_processors(model: Any, new: dict[Any, Any]) -> None:
    """Give some attention modules new processors, and leave the others theirs."""
    processors = {
        name: new.get(model.get_submodule(name.removesuffix(".processor")), processor)
        for name, processor in model.attn_processors.items()
    }
    model.set_attn_processor(processors)


def patch(
    transformer: Model,
    keep: float = 0.25,
    *,
    block_size: int = 64,
    summarize: bool = True,
    fp8: bool = False,
    dense_layers: int = 0,
    dense_above: float | None = None,
) -> Model:
    """Make a Wan or Flux transformer's self-attention block-sparse, in place, and return it.

    The tokens of the image or video are cut into compact tiles. In each head, a tile attends to the
    tiles whose mean key scores best with its mean query. Text sees everything and is seen by
    everything. No weight changes. Patching again replaces the settings.

    Args:
        transformer: A `WanTransformer3DModel` or a `FluxTransformer2DModel`.
        keep: The share of the tiles that each attends to. With 1 the results are the stock model's.
        block_size: The tokens in a tile: a multiple of 64.
        summarize: Let one more key, made from their means, stand for the tiles that were dropped.
        fp8: Run the sparse attention's products in e4m3. A backward then raises.
        dense_layers: How many of the first layers keep their dense attention.
        dense_above: The noise level, from 0 to 1, above which all layers are dense. Sampling starts
            at 1, so 0.9 keeps the first steps dense. It is the scheduler's timestep over 1000.

    Raises:
        TypeError, ValueError: For another model, a wrong setting, context parallelism, or a layer
            with a processor of its own, such as an IP-Adapter's.
    """
    kind, model = _hooks_for(transformer), transformer
    modules = kind.self_attention(model)
    _check("keep", keep, Real, "a share above 0 and at most 1", lambda x: 0 < x <= 1)
    _check("block_size", block_size, Integral, "a multiple of 64", lambda x: x > 0 and x % 64 == 0)
    layers = f"a number of layers from 0 to {len(modules)}"
    _check("dense_layers", dense_layers, Integral, layers, lambda x: 0 <= x <= len(modules))
    if dense_above is not None:
        _check("dense_above", dense_above, Real, "a noise level from 0 to 1", lambda x: 0 <= x <= 1)
    refuse_context_parallelism(model)
    for attn in modules:
        if type(attn.processor) not in (kind.stock, kind.sparse):
            raise ValueError(
                f"patch needs the stock {kind.stock.__name__}, but would lose the work of "
                f"{type(attn.processor).__name__}"
            )

    unpatch(model)
    size = int(block_size)
    processors = {
        attn: kind.sparse(
            attn.processor,
            None if layer < dense_layers else float(keep),
            size,
            bool(summarize),
            bool(fp8),
        )
        for layer, attn in enumerate(modules)
    }
    _set_processors(model, processors)
    vars(model)["_sparse_hooks"] = kind(model, size, dense_above)
    return transformer


def unpatch(transformer: Model) -> Model:
    """Give a transformer its stock attention back, and return it. It need not be patched."""
    kind = _hooks_for(transformer)
    if (hooks := vars(transformer).pop("_sparse_hooks", None)) is not None:
        for handle in hooks.handles:
            handle.remove()
    ours = [x for x in kind.self_attention(transformer) if isinstance(x.processor, SparseProcessor)]
    _set_processors(transformer, {attn: attn.processor.stock or kind.stock() for attn in ours})
    return transformer
