import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_sphere_example_learns_and_draws(device, tmp_path):
    for module in ("astropy_healpix", "matplotlib"):
        pytest.importorskip(module)
    script, plot = Path(__file__).parents[1] / "examples" / "sphere.py", tmp_path / "sphere.png"
    env = (
        {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        if device == "cpu"
        else None
    )
    command = [sys.executable, script, "--steps", "100", "--plot", plot]
    output = subprocess.check_output(command, env=env, text=True)
    loss, guess = map(float, re.search(r"Held-out loss: (\S+) .*: (\S+)\)", output).groups())
    assert loss < 0.95 * guess
    assert plot.stat().st_size > 5000
