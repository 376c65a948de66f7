"""A fork's edit of the score, as `docs/forking.md` gives it, reaches its kernels' tests."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text("utf-8"), re.DOTALL)


def apply(diff, package):
    """Each diff names its file, then has pairs of an old line and a new one."""
    header, *lines = diff.splitlines()
    path = package / header.removeprefix("# ")
    text = path.read_text("utf-8")
    for old, new in zip(lines[::2], lines[1::2], strict=True):
        assert text.count(old[1:]) == 1, old
        text = text.replace(old[1:], new[1:])
    path.write_text(text, "utf-8")


def test_the_kernels_tests_follow_an_edit_of_the_score(tmp_path):
    fork = shutil.copytree(ROOT / "packages/qksparse", tmp_path / "fork")

    def run(tests, **env):
        command = sys.executable, "-m", "pytest", "-qx", "-m", "not gpu", "-k", tests, "tests"
        child = subprocess.run(
            command, cwd=fork, env={**os.environ, **env}, capture_output=True, text=True
        )
        return child.returncode, child.stdout[-3000:]

    in_the_reference, in_the_kernels = DIFFS
    apply(in_the_reference, fork / "src/qksparse_kernels")
    code, output = run("test_attention and softcap", TRITON_INTERPRET="1")
    assert code == 1
    assert "out: the RMS error is" in output, "the kernels must be found to lag behind"

    apply(in_the_kernels, fork / "src/qksparse_kernels")
    for code, output in (
        run("test_attention and softcap", TRITON_INTERPRET="1"),
        run("test_attention and softcap or test_a_softcap_compiles"),
    ):
        assert code == 0, output
