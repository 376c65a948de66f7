import subprocess
import sys

import pytest

from attn_kernels_shared.dev.testing import subprocess_env

MARK = "@pytest.mark." + "compiles"


@pytest.mark.parametrize("required", ["", "1"])
def test_a_skipped_compile_test_fails_where_compiling_is_required(tmp_path, required):
    files = {
        "conftest": "from attn_kernels_shared.dev.pytest_hooks import *",
        "test_inside": f"{MARK}\ndef test(): pytest.skip()",
        "test_on_import": f"pytest.importorskip('absent')\n{MARK}\ndef test(): pass",
        "test_other": "def test(): pytest.skip()",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(f"import pytest\n{text}\n")
    command = sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"
    env = subprocess_env(ATTN_KERNELS_MUST_COMPILE=required)
    child = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ("1 failed, 1 skipped, 1 error" if required else "3 skipped") in child.stdout
