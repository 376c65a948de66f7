"""The examples that use `integrations/transformers`, which has its own tests."""

import copy
import re
from pathlib import Path

import pytest
import torch

from attn_kernels_shared.accuracy import get_err_ratio
from attn_kernels_shared.dev.tiny_models import tiny_config

transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_patch_dsa(model_type):
    from patch_dsa import patch_dsa

    config = tiny_config(model_type, topk=8, layers=2, initializer_range=0.2)
    stock, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randperm(60)[None]
    half, whole = patch_dsa(copy.deepcopy(stock), 0.5), patch_dsa(copy.deepcopy(stock))
    ours, doubled, theirs = (x(tokens, labels=tokens) for x in (half, whole, stock))
    assert get_err_ratio(ours.logits, theirs.logits) < 1e-5
    torch.testing.assert_close(ours.loss, theirs.loss + doubled.indexer_loss / 2)
    with pytest.raises(ValueError, match="already patched"):
        patch_dsa(half)


def test_the_layer_that_patch_dsa_offers_gives_the_stock_result_and_trains_its_indexer():
    from patch_dsa import IndexerLosses, PatchedAttention

    from mla_topk_kernels import causal_key_ranges

    config = tiny_config("deepseek_v32", topk=8, layers=1, initializer_range=0.2)
    model, seen = transformers.AutoModel.from_config(config), []
    stock = model.layers[0].self_attn
    stock.register_forward_hook(lambda _, __, *call: seen.extend(call), with_kwargs=True)
    model(torch.randperm(60)[None], use_cache=False)
    (call, (expected, *_)), layer = seen, PatchedAttention(stock)
    inputs = call["hidden_states"], call["position_embeddings"], causal_key_ranges(60)
    out, _ = layer(*inputs, IndexerLosses(1.0, gradient=1.0))
    assert get_err_ratio(out, expected) < 1e-5
    out.sum().backward()
    assert stock.indexer.wk.weight.grad.any()
    with pytest.raises(ValueError, match="keeps no cache"):
        layer(*inputs, cache=transformers.DynamicCache())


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
