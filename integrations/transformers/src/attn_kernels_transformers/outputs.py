"""A model's output class, with `indexer_loss` as one more field."""

from dataclasses import make_dataclass
from functools import cache
from typing import Any

from torch import Tensor


@cache
def _extended(kind: type) -> type:
    """It must be a real field, because DDP and FSDP rebuild an output from its fields."""

    def reduce(output: Any) -> tuple[Any, ...]:  # pickle cannot find this class by its name
        return with_indexer_loss, (kind, dict(output))

    fields = [("indexer_loss", Tensor | None, None)]
    return make_dataclass(kind.__name__, fields, bases=(kind,), namespace={"__reduce__": reduce})


def with_indexer_loss(kind: type, fields: dict[str, Any]) -> Any:
    """An output like `kind(**fields)`, where those include `indexer_loss`."""
    return _extended(kind)(**fields)
