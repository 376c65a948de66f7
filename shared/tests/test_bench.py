import json

import pytest
import torch

from attn_kernels_shared.dev import bench, report
from attn_kernels_shared.dev.testing import random_indices

README = "<!-- speed -->\nold\n<!-- /speed -->\nend"
ROWS = [
    {"case": "small", "implementation": "ours", "ms": 0.5},
    {"case": "small", "implementation": "peer", "ms": 123.4},
]
RESULTS = {"environment": {"gpu": "A card", "torch": "2"}, "suites": {"speed": ROWS}}


def test_report(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "README.md").write_text(README)
    stored = tmp_path / "benchmarks" / "results.json"
    report.write_report(RESULTS, stored, "speed", "ms")
    text = (tmp_path / "README.md").read_text()
    table = "| small | ours | 0.500 |\n|  | peer | 123 |\n"
    assert text.endswith(f"{table}\nMeasured on A card, torch 2.\n<!-- /speed -->\nend")
    assert json.loads(stored.read_text()) == RESULTS
    assert stored.with_suffix(".png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "README.md").write_text(f"{text}\n<!-- more -->\n<!-- /more -->")
    for suite in ("more", "speed"):
        report.write_report(
            {"environment": {"gpu": "B"}, "suites": {suite: ROWS}}, stored, "speed", "ms"
        )
        text = (tmp_path / "README.md").read_text()
        assert ("Measured on A card" in text) == (suite == "more")
        assert text.endswith("Measured on B.\n<!-- /more -->")
        assert text.count("Measured on B.") == 1 + (suite == "speed")


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_result_is_not_timed(factor):
    with pytest.raises(AssertionError, match="peer: result 0"):
        bench.check("peer", [torch.ones(3) * factor], [torch.ones(3)])


def test_overlapping_indices_are_valid_and_alike():
    visible, shared = torch.arange(1, 2001), []
    for overlapping in (False, True):
        indices = random_indices(visible, 64, overlapping)
        ordered = indices.sort().values
        assert torch.equal((indices >= 0).sum(1), visible.clamp(max=64))
        assert (ordered[:, -1] < visible).all()
        assert (ordered[64:].diff() > 0).all()
        shared.append((indices[1000:, :, None] == indices[999:-1, None]).any(2).float().mean())
    assert shared[0] < 0.06 < 0.5 < shared[1]


@pytest.mark.gpu
def test_measuring():
    x = torch.ones(2**20, device="cuda")
    assert bench.peak_mib(x.clone) == 4
    assert bench.median_ms(x.clone, budget_ms=1) > 0
