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


def warmed_up(run_on_cpu, *options):
    """The perplexity and recall of the dense model, and of the sparse one."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as failure:
        pytest.skip(f"cannot download {name}: {failure}")
    output = run_on_cpu(EXAMPLES / "warm_up_dsa.py", *options)
    rows = re.findall(r"\| ([\d.]+) \| (\d+)% \|$", output, re.MULTILINE)
    return [[float(x) for x in row] for row in rows]


@pytest.mark.release
def test_warming_up_keeps_some_recall_and_the_perplexity(run_on_cpu):
    options = "--steps=400", "--context=128", "--held-out=8", "--repeats=2"
    (dense, dense_recall), (sparse, recall) = warmed_up(run_on_cpu, *options)
    assert dense < sparse < 1.3 * dense
    assert 0 < recall <= dense_recall
