"""The benchmark's steps, on a tiny model, since a run without a GPU would not notice them break."""

import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
from tiny import build, of_indexers, text

from attn_kernels_transformers import patch

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("weight", [None, 1.0])
def test_a_timed_step_trains_the_indexers_only_with_a_weight(weight, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    training = runpy.run_path(str(FOLDER / "bench.py"))["training"]
    model = patch(build("deepseek_v32").model)
    monkeypatch.setattr(model, "zero_grad", Mock())
    training(model, text(1, 30), model, weight)()
    indexers = of_indexers(dict(model.named_parameters()))
    assert {x.grad is not None for x in indexers.values()} == {weight is not None}
