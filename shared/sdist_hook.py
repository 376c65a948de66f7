"""A Hatch hook for the packages' sdists, which would otherwise keep links to files as links."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LinkedFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        for path in [*root.glob("*.py"), *root.glob("src/*/_shared/**/*.py")]:
            if path.is_symlink():
                build_data["force_include"][str(path.resolve())] = str(path.relative_to(root))
