"""Turning a list of calls on tensors into a Python function that makes the same calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class Later(NamedTuple):
    """An argument of a call that is computed anew each time, as `function(*args)`."""

    function: Callable[..., Any]
    args: Sequence[Any]


class Address(NamedTuple):
    """An argument of a call that is a tensor's `data_ptr()`."""

    tensor: Tensor


class _Statement(NamedTuple):
    source: str
    makes: list[str]
    uses: list[str]
    has_effect: bool


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


class Program:
    """The source of a function that is being written. Tensors are `x0…`, and all else `c0…`.

    Attributes:
        complete: Whether every tensor so far is an input or was made from them.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.complete = True
        self._names = WeakTensorKeyDictionary()  # weak, so that no memory is held on to
        self._count = 0
        self._views: dict[str, tuple[str, int]] = {}  # a view's base, and its bytes from there
        self._constants: dict[str, Any] = {}
        self._statements: list[_Statement] = []
        self._inputs = self._name(inputs)

    def add(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: object,
        has_effect: bool,
    ) -> None:
        """Append a call. One without an effect is left out if nothing uses its result."""
        uses: list[str] = []
        source, makes = self._call(function, args, kwargs, uses), []
        if isinstance(result, Tensor):
            makes = self._name([result])
            source = f"{makes[0]} = {source}"
        elif isinstance(result, (tuple, list)):
            makes = self._name(result)
            source = f"[{', '.join(makes)}] = {source}"
        self._statements.append(_Statement(source, makes, uses, has_effect))

    def note_view(self, view: Tensor, of: Tensor) -> None:
        """Let the view's address be worked out from its base's, so that it need not be made."""
        if self.complete and view is not of and view.numel():  # an empty tensor's address is 0
            base, distance = self._place(self._names[of])
            self._views[self._names[view]] = base, distance + _start(view) - _start(of)

    def returning(self, result: Any) -> Callable[..., Any] | None:
        """Make the function, if it is complete. It frees each tensor after its last use."""
        returned: list[str] = []
        lines = [f"return {self._expression(result, returned)}"]
        if not self.complete:
            return None
        needed = set(returned)
        for source, makes, uses, has_effect in reversed(self._statements):
            if has_effect or needed.intersection(makes):
                spent = sorted({*makes, *uses} - needed)
                lines.append(f"{source}; del {', '.join(spent)}" if spent else source)
                needed.update(uses)
        lines.append(f"def replay({', '.join(self._inputs)}):")
        exec("\n ".join(reversed(lines)), self._constants)
        function: Callable[..., Any] = self._constants.pop("replay")
        return function

    def _name(self, tensors: Sequence[Tensor]) -> list[str]:
        names = [f"x{self._count + i}" for i in range(len(tensors))]
        self._count += len(names)
        for x, name in zip(tensors, names, strict=True):
            self._names[x] = name
        return names

    def _place(self, name: str) -> tuple[str, int]:
        return self._views.get(name, (name, 0))

    def _call(
        self, function: object, args: Sequence[Any], kwargs: Mapping[str, Any], uses: list[str]
    ) -> str:
        items = [self._expression(value, uses) for value in args]
        items += [f"{key}={self._expression(value, uses)}" for key, value in kwargs.items()]
        return f"{self._expression(function, uses)}({', '.join(items)})"

    def _expression(self, value: Any, uses: list[str]) -> str:
        """Return source for `value`, and append the tensors that it names to `uses`."""
        if isinstance(value, Later):
            return self._call(value.function, value.args, {}, uses)
        if isinstance(value, Address):
            base, distance = self._place(self._expression(value.tensor, []))
            uses.append(base)
            return f"{base}.data_ptr() + {distance}" if distance else f"{base}.data_ptr()"
        if isinstance(value, Tensor):
            self.complete &= value in self._names
            uses.append(self._names.get(value, "unknown"))
            return uses[-1]
        if type(value) in (tuple, list):
            items = "".join(f"{self._expression(item, uses)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name
