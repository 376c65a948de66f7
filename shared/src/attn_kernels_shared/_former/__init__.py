"""Keeps the modules of version 0.5 importable under their names. No package's wheel has this."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ROOT = __name__.rpartition(".")[0]

MODULES = {
    "addressing": "_former.addressing",
    "bench": "dev.bench",
    "compiling": "dev.compiling",
    "dispatch": "_former.calling",
    "launching": "_former.calling",
    "masked_attention": "_former.masked_attention",
    "masks": "_former.masks",
    "offsets_kernels": "offsets.kernels",
    "operators": "_former.calling",
    "pytest_hooks": "dev.pytest_hooks",
    "recording": "_former.calling",
    "replay": "_former.calling",
    "report": "dev.report",
    "sharding": "runtime.sharding",
    "sizes": "runtime.sizes",
    "softmax": "_former.softmax",
    "testing": "_former.testing",
    "tilelang_tools": "gathering.compiling",
    "tiles": "_former.tiles",
    "tiny_models": "dev.tiny_models",
}


def module_attribute(name: str) -> ModuleType:
    """The package's `__getattr__`."""
    if name not in MODULES:
        raise AttributeError(f"module {_ROOT!r} has no attribute {name!r}")
    return import_module(f"{_ROOT}.{MODULES[name]}")


class _Importer(MetaPathFinder, Loader):
    """Imports on demand, because some of the modules need Triton, TileLang or pytest."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        return ModuleSpec(name, self) if package == _ROOT and module in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = module_attribute(module.__name__.rpartition(".")[2])


sys.meta_path.append(_Importer())
