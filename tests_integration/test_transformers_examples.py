"""The examples that use `integrations/transformers`, which has its own tests."""

import re
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[1] / "examples"


def test_finetuning_trains_saves_and_loads_into_the_stock_class(run_on_cpu):
    output = run_on_cpu(EXAMPLES / "finetune_dsa.py", "--steps=11", "--context=48")
    first, last = map(float, re.findall(r"loss (\S+),", output))
    assert last < first - 1
    assert float(re.search(r"logits: (\S+)", output)[1]) < 1e-5


def test_warming_up_improves_on_the_untrained_indexer(run_on_cpu):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as failure:
        pytest.skip(f"cannot download {name}: {failure}")
    output = run_on_cpu(EXAMPLES / "warm_up_dsa.py", "--steps=8", "--context=64", "--held-out=2")
    dense, _, untrained, trained = map(float, re.findall(r"\| ([\d.]+) \|$", output, re.MULTILINE))
    assert dense < trained < untrained
