"""DDP, FSDP2, tensor and context parallelism, and the demo: on two gloo ranks, on the CPU."""

import re
from pathlib import Path

import pytest
from on_two_ranks import CHECKS

ROOT = Path(__file__).parents[1]


def test_each_kind_of_parallelism_gives_one_processs_gradients(run_on_cpu):
    output = run_on_cpu(ROOT / "tests_integration/on_two_ranks.py", ranks=2)
    assert re.findall(r"^\w+$", output, re.MULTILINE) == [check.__name__ for check in CHECKS]


def test_the_demo_under_torchrun_trains_as_it_does_alone(run_on_cpu, tmp_path):
    (tmp_path / "text").write_bytes(Path(__file__).read_bytes() * 3)
    command = ROOT / "examples/demo.py", "--method=dsa", "--steps=6", "--text=text"
    alone, shared = (
        re.findall(r"Held-out loss: (\S+)", run_on_cpu(*command, ranks=n)) for n in (1, 2)
    )
    assert len(shared) == 1
    assert float(shared[0]) == pytest.approx(float(alone[0]), abs=1e-3)


def test_the_sphere_under_torchrun(run_on_cpu, tmp_path):
    pytest.importorskip("astropy_healpix")
    output = run_on_cpu(ROOT / "examples/demo.py", "--method=mosaic", "--steps=2", ranks=2)
    assert output.count("Held-out loss") == 1
    assert (tmp_path / "build/sphere.png").exists()
