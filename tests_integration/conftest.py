import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECTS = [*ROOT.glob("packages/*"), *ROOT.glob("integrations/*"), ROOT / "shared"]
SOURCES = [str(project / "src") for project in PROJECTS]
HELPERS = [str(ROOT / "examples"), str(ROOT / "tests_integration")]
sys.path.extend(SOURCES + HELPERS)

from attn_kernels_shared.dev.pytest_hooks import *  # noqa: E402, F403


@pytest.fixture
def run_on_cpu(tmp_path):
    """Run a script on the checkout's packages, alone or under torchrun, and give its output."""

    def run(*command, ranks=1):
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        path = os.pathsep.join([*SOURCES, *HELPERS, os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        child = subprocess.run(
            [sys.executable, *launcher, *map(str, command)],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-6000:]
        return child.stdout

    return run
