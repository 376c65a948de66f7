"""Running a command as a user would."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None, **env):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True
    )


def succeed(*command, **options):
    child = run(*command, **options)
    assert child.returncode == 0, child.stdout[-3000:] + child.stderr[-3000:]
    return child.stdout
