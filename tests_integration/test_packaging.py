"""Each package installs alone, by every route, and runs outside the checkout."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from commands import ROOT, run, succeed

PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
each_package = pytest.mark.parametrize("folder", PACKAGES)


def module_of(folder):
    return f"{folder.replace('-', '_')}_kernels"


def build_command(project, outdir, kind):
    return sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "-o", outdir, project


def build(project, outdir, kind):
    succeed(*build_command(project, outdir, kind))
    (artifact,) = outdir.iterdir()
    return artifact


def install(site, *requirement):
    """Install into a folder of its own. PyTorch and the rest come from this environment."""
    pip = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"
    succeed(*pip, "--target", site, *requirement)


def assert_readme_runs(folder, site):
    """Run the README's examples, which call the op, against what is installed in `site`."""
    readme = (ROOT / "packages" / folder / "README.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert examples
    program = "\n".join([*examples, f"import {module_of(folder)} as m; print(m.__file__)"])
    output = succeed(sys.executable, "-c", program, cwd=site.parent, PYTHONPATH=str(site))
    assert Path(output.splitlines()[-1]).is_relative_to(site)
    assert [path.name for path in site.glob("*_kernels")] == [module_of(folder)]
    assert (site / module_of(folder) / "py.typed").exists()
    assert not list(site.rglob("bench.py"))


def copy_checkout(destination):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, destination, symlinks=True, ignore=ignore)


@each_package
@pytest.mark.parametrize("kind", ["wheel", pytest.param("sdist", marks=pytest.mark.release)])
def test_from_a_built_file(folder, kind, tmp_path):
    install(tmp_path / "site", build(ROOT / "packages" / folder, tmp_path / "dist", kind))
    assert_readme_runs(folder, tmp_path / "site")


@pytest.mark.release
@each_package
def test_by_name_from_a_folder_of_wheels(folder, tmp_path):
    build(ROOT / "packages" / folder, tmp_path / "dist", "wheel")
    by_name = "--no-index", "--find-links", tmp_path / "dist", f"{folder}-kernels"
    # With dependencies resolved, and no sibling to be found.
    plan = succeed(
        sys.executable, "-m", "pip", "install", "--dry-run", "-q", "--report=-", *by_name
    )
    assert {item["metadata"]["name"] for item in json.loads(plan)["install"]} == {by_name[-1]}
    install(tmp_path / "site", *by_name)
    assert_readme_runs(folder, tmp_path / "site")


@pytest.mark.release
@each_package
def test_from_a_git_url(folder, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        succeed("git", *identity, *command, cwd=repo)
    install(tmp_path / "site", f"git+{repo.as_uri()}#subdirectory=packages/{folder}")
    assert_readme_runs(folder, tmp_path / "site")


@each_package
def test_a_clone_without_symlinks_fails_to_build(folder, tmp_path):
    project = copy_checkout(tmp_path / "repo") / "packages" / folder
    for link in list((project / "src" / module_of(folder) / "_shared").iterdir()):
        if link.is_symlink():
            target = os.readlink(link)
            link.unlink()
            link.write_text(target)  # what git leaves when core.symlinks is false
    child = run(*build_command(project, tmp_path / "dist", "wheel"))
    assert child.returncode != 0
    assert "_shared" in child.stdout + child.stderr


def test_all_the_wheels_share_one_environment(tmp_path):
    wheels = [build(ROOT / "packages" / name, tmp_path / name, "wheel") for name in PACKAGES]
    site, modules = tmp_path / "site", [module_of(name) for name in PACKAGES]
    install(site, *wheels)
    for order in (modules, modules[::-1]):  # every pair in both orders
        program = f"import {', '.join(order)}; print({order[0]}.__file__)"
        output = succeed(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
        assert Path(output.strip()).is_relative_to(site)
    program = "import test_one_model; test_one_model.test_every_layer_in_one_graph('cpu')"
    path = os.pathsep.join(map(str, [site, ROOT / "tests_integration", ROOT / "shared/src"]))
    succeed(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=path)


def test_shared_installs_on_its_own(tmp_path):
    install(tmp_path / "site", ROOT / "shared")
    program = "import torch, attn_kernels_shared as s; print(s.get_abs_err(*torch.eye(2)))"
    output = succeed(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert float(output) == 1


def test_a_new_package_gets_its_session(tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    (repo / "packages" / "new").mkdir()
    (repo / "packages" / "new" / "pyproject.toml").touch()
    listing = succeed(sys.executable, "-m", "nox", "--list", cwd=repo)
    assert all(f" test-{name} " in listing for name in ("new", *PACKAGES))


@pytest.mark.parametrize("ci", ["true", ""])
def test_only_ci_removes_the_environment_of_a_session(ci, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    with (repo / "noxfile.py").open("a") as noxfile:
        noxfile.write("@nox.session\n@removed_in_ci\ndef fails(session): session.error('ran')\n")
    child = run(sys.executable, "-m", "nox", "-s", "fails", cwd=repo, CI=ci)
    assert "Session fails aborted: ran" in child.stderr
    assert (repo / ".nox" / "fails").exists() != bool(ci)
