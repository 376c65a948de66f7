"""`nox -s fork` makes a package that installs, and whose every path follows an edit of maths.py."""

import re
import sys
from pathlib import Path

import pytest
from commands import ROOT, run, succeed

EDITS = {path.stem: path for path in sorted(ROOT.glob("examples/forks/*.diff"))}
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
PYTEST = sys.executable, "-m", "pytest", "-qx"


def fork(package, folder):
    succeed(sys.executable, "-m", "nox", "-s", "fork", "--", package, folder, cwd=ROOT)
    return folder


def edited_fork(edit, tmp_path):
    (package,) = (name for name in PACKAGES if edit.startswith(name))
    folder = fork(package, tmp_path / "my-method")
    succeed("git", "apply", "-p0", EDITS[edit], cwd=folder / "src/my_method_kernels")
    return folder


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_is_a_few_lines_of_two_files_at_most(edit, tmp_path):
    diff = EDITS[edit].read_text("utf-8")
    files = re.findall(r"^\+\+\+ (.*)", diff, re.MULTILINE)
    assert files in (["maths.py"], ["maths.py", "layers.py"])
    assert len(re.findall(r"^[-+] ", diff, re.MULTILINE)) <= 25
    source = edited_fork(edit, tmp_path) / "src/my_method_kernels"
    added = {line[1:] for line in diff.splitlines() if line.startswith("+ ")}
    assert added <= {x for name in files for x in (source / name).read_text("utf-8").splitlines()}


def test_the_guide_shows_the_edit_that_is_tested():
    (shown,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text("utf-8"), re.S)
    assert shown == EDITS["qksparse-alibi"].read_text("utf-8")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_fork_installs_for_editing_under_its_new_name(package, tmp_path):
    folder, site = fork(package, tmp_path / "my-method"), tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"
    succeed(*pip, "--target", site, "--editable", folder)
    program = (
        "import site; site.addsitedir('site'); import my_method_kernels as m; print(m.__file__)"
    )
    assert Path(succeed(sys.executable, "-c", program, cwd=tmp_path).strip()).is_relative_to(folder)
    assert list(site.glob("my_method_kernels-*.dist-info"))


def test_a_fork_does_not_overwrite_a_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    child = run(
        sys.executable, "-m", "nox", "-s", "fork", "--", "mosaic", tmp_path / "mine", cwd=ROOT
    )
    assert child.returncode != 0
    assert "already exists" in child.stderr


def test_a_forks_tests_find_a_wrong_slope(tmp_path):
    folder = fork("qksparse", tmp_path / "my-method")
    maths = folder / "src/my_method_kernels/maths.py"
    maths.write_text(maths.read_text("utf-8").replace("return s\n", "return 2 * s\n"), "utf-8")
    tests = "-m", "interpreted and not gpu", "tests/test_attention.py"
    child = run(*PYTEST, *tests, cwd=folder, TRITON_INTERPRET="1")
    assert child.returncode == 1
    assert re.search("grad_q.*the RMS error is", child.stdout)


@pytest.mark.release
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_fork_passes_its_own_tests(edit, tmp_path):
    """With a GPU, that includes its GPU tests."""
    succeed(*PYTEST, "-m", "gpu or not release", cwd=edited_fork(edit, tmp_path))
