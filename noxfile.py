"""`nox` lints and tests everything; `nox -s demo` trains a model; `nox -l` lists the rest."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.reuse_venv = "yes"
nox.options.default_venv_backend = "venv"

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
PROJECTS = [ROOT / "shared", *PACKAGES]

# Tests are pinned so that they repeat. The packages themselves take any newer release.
TORCH = "torch==2.13.0"
LINTERS = ("ruff==0.17.8", "mypy==2.5.0")
OLDEST_TRITON = "triton==3.6.0"


def install_wheel(session: nox.Session, project: Path, extra: str, *others: str) -> None:
    """Build a project's wheel and install it afresh, with one of its extras."""
    wheels = Path(session.create_tmp(), project.name)
    shutil.rmtree(wheels, ignore_errors=True)
    session.run("pip", "wheel", "--no-deps", f"--wheel-dir={wheels}", str(project), silent=True)
    (wheel,) = wheels.glob("*.whl")
    session.install(f"{wheel}[{extra}]", *others)
    session.install("--force-reinstall", "--no-deps", str(wheel))


def pytest(
    session: nox.Session, folder: Path, *args: str, env: dict[str, str] | None = None
) -> None:
    """Test what is installed, not the checkout's source."""
    workers = f"--numprocesses={min(os.cpu_count() or 1, 8)}"
    options = ["-q", "-o", "pythonpath=", workers, "--dist=worksteal"]
    session.run("pytest", *options, str(folder), *args, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on everything and mypy on the source."""
    session.install(*LINTERS, TORCH, "numpy", "einops", "matplotlib", "hypothesis", "pytest")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for project in PROJECTS:
        session.run("mypy", "--config-file=pyproject.toml", str(project / "src"))


def add_test_session(project: Path) -> None:
    def test(session: nox.Session) -> None:
        install_wheel(session, project, "test", TORCH)
        pytest(session, project / "tests")
        compiles = any("mark.compiles" in p.read_text("utf-8") for p in project.glob("tests/*.py"))
        uses_triton = '"triton' in (project / "pyproject.toml").read_text("utf-8")
        if compiles and uses_triton and sys.platform == "linux" and not session.posargs:
            oldest = session.cache_dir.resolve() / f"{OLDEST_TRITON}-{sys.implementation.cache_tag}"
            if not oldest.exists():
                session.install("--no-deps", f"--target={oldest}", OLDEST_TRITON)
            pytest(session, project / "tests", "-m", "compiles", env={"PYTHONPATH": str(oldest)})

    test.__doc__ = f"Test {project.name} alone, installed from its wheel."
    nox.session(test, name=f"test-{project.name}")


for _project in PROJECTS:
    add_test_session(_project)


@nox.session(name="test-integration")
def test_integration(session: nox.Session) -> None:
    """Test the packaging, and the packages together."""
    needs = {
        requirement
        for package in PACKAGES
        for requirement in nox.project.load_toml(package / "pyproject.toml")["project"][
            "dependencies"
        ]
    }
    session.install(
        TORCH,
        *sorted(needs),
        "build",
        "hatchling",
        "hypothesis",
        "nox",
        "pytest-xdist",
        "transformers>=5.17,<6",
    )
    pytest(session, ROOT / "tests_integration")


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Train a small language model. Its options follow `--`, such as `-- --text FILE`."""
    package = ROOT / "packages" / "deltaformer"
    install_wheel(session, package, "demo")
    session.chdir(session.invoked_from)  # where a relative FILE was meant
    session.run("python", str(package / "examples" / "demo.py"), *session.posargs)


@nox.session(name="bench-dsa", default=False)
def bench_dsa(session: nox.Session) -> None:
    """Time a whole DSA training step through both of its packages, on a GPU."""
    for folder in ("mla-topk", "dsa-indexer"):
        install_wheel(session, ROOT / "packages" / folder, "bench")
    session.run("python", str(ROOT / "tests_integration/benchmarks/bench.py"), *session.posargs)


@nox.session(default=False)
@nox.parametrize("package", PACKAGES, ids=[package.name for package in PACKAGES])
def bench(session: nox.Session, package: Path) -> None:
    """Time a package against its peers, on a GPU."""
    install_wheel(session, package, "bench")
    session.run("python", str(package / "benchmarks" / "bench.py"), *session.posargs)
