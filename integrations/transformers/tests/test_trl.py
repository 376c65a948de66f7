"""With TRL's trainers, which load a tokenizer and a reference model by the model's path."""

import copy
import math

import pytest
import torch
from tiny import METHODS, stock_model, tokenizer

from attn_kernels_transformers import convert, from_pretrained, scale_indexer_loss

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

WORDS = " ".join(map(str, range(3, 30)))


def first_dpo_loss(model, folder, **options):
    pairs = [{"prompt": WORDS, "chosen": " 40 41 ", "rejected": " 50 51 "}] * 2
    settings = trl.DPOConfig(folder, use_cpu=True, bf16=False, max_steps=1, save_strategy="no")
    data = datasets.Dataset.from_list(pairs)
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=data, **options)
    scale_indexer_loss(trainer)
    return trainer.train().training_loss


def test_the_reference_is_never_the_dense_model(tmp_path):
    stock = stock_model("llama")
    stock.save_pretrained(tmp_path / "dense")
    model = convert(type(stock).from_pretrained(tmp_path / "dense"), "dsa", **METHODS["dsa"])
    with pytest.raises((OSError, ValueError), match="no path until it is saved"):
        first_dpo_loss(model, tmp_path, processing_class=tokenizer())

    for part in model, tokenizer():
        part.save_pretrained(tmp_path / "converted")
    given = {"processing_class": tokenizer(), "ref_model": copy.deepcopy(model)}
    for policy, options in (from_pretrained(tmp_path / "converted"), {}), (model, given):
        assert first_dpo_loss(policy, tmp_path, **options) == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("method", ["dsa", "deltaformer"])
@pytest.mark.parametrize("packing", [False, True])
def test_fine_tuning_teaches_the_next_token(method, packing, tmp_path):
    model = convert(stock_model("llama"), method, **METHODS[method])
    options = {"max_steps": 25, "learning_rate": 1e-2, "packing": packing, "max_length": 64}
    settings = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, save_strategy="no", **options)
    data = datasets.Dataset.from_list([{"text": WORDS + " "}] * 2)
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer())
    scale_indexer_loss(trainer)
    trainer.train()
    assert model.eval()(torch.tensor([[3, 4, 5, 6]])).logits.argmax(-1).tolist() == [[4, 5, 6, 7]]
