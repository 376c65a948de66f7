"""`shared`'s parts import in one direction, and a package links to those that it uses."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = ROOT / "shared/src/attn_kernels_shared"
PARTS = re.findall(
    r"^\| `([a-z_]+)(?:/|\.py)` \|", (ROOT / "shared/README.md").read_text("utf-8"), re.M
)


def parts_imported_by(part):
    for path in [*SHARED.glob(f"{part}.py"), *SHARED.glob(f"{part}/*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(
                path.relative_to(SHARED).parts
            ):
                yield node.module.split(".")[0]


def parts_in(folder):
    return {path.stem for path in folder.glob("[a-z]*") if path.name != "py.typed"}


def test_each_part_imports_only_from_those_above_it_in_the_readme():
    assert set(PARTS) == parts_in(SHARED)
    for place, part in enumerate(PARTS):
        assert set(parts_imported_by(part)) <= set(PARTS[:place]), part


@pytest.mark.parametrize(
    "package", sorted(ROOT.glob("packages/*/src/*_kernels")), ids=lambda p: p.name
)
def test_a_package_links_to_what_it_uses(package):
    own = [p for p in package.rglob("*.py") if "_shared" not in p.parts]
    used = set(
        re.findall(r"\._shared(?:\.| import )(\w+)", "".join(p.read_text("utf-8") for p in own))
    )
    for part in reversed(PARTS):
        used |= set(parts_imported_by(part) if part in used else [])
    assert parts_in(package / "_shared") == used


def test_examples_use_public_names():
    examples = [*ROOT.glob("examples/*.py"), *ROOT.glob("packages/*/examples/*.py")]
    assert examples
    assert [path for path in examples if "._shared" in path.read_text("utf-8")] == []
