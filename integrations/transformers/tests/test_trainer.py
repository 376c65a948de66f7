"""With transformers' `Trainer`, and with trainers that compute a loss of their own."""

import copy

import pytest
import torch
import transformers
from tiny import VOCAB, each, error, of_indexers, ours, stock_model, train_step

from attn_kernels_transformers import log_indexer_loss, scale_indexer_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*checkpointing")
DATA = [
    {"input_ids": row, "labels": row} for row in (torch.arange(160) % (VOCAB - 1) + 1).view(8, 20)
]


def trainer_for(model, folder, batch=8, kind=transformers.Trainer, **options):
    options = {"max_steps": 2, "logging_steps": 1, "save_strategy": "no", "optim": "sgd"} | options
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        learning_rate=0.1,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=8 // batch,
        **options,
    )
    return kind(model, arguments, train_dataset=DATA, eval_dataset=DATA)


@each("glm_moe_dsa", "mistral_large4", "qwen4", "dsa", "deltaformer", "hash")
def test_trainer_with_accumulation_and_checkpointing(name, tmp_path):
    start, runs = ours(name), []
    for options in ({}, {"batch": 2, "gradient_checkpointing": True}):
        trainer = trainer_for(copy.deepcopy(start), tmp_path, **options)
        log_indexer_loss(trainer)
        trainer.train()
        logs = [[x["loss"], x.get("indexer_loss", 0.0)] for x in trainer.state.log_history[:2]]
        runs.append((trainer.model.state_dict(), logs))
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-3)
    first = train_step(start, torch.stack([row["labels"] for row in DATA]))[0]
    expected = [first.loss.item(), float(first.get("indexer_loss", 0))]
    assert logs[0] == pytest.approx(expected, abs=1e-3)
    for key, weight in of_indexers(dict(start.named_parameters())).items():
        assert not torch.equal(weight, runs[1][0][key]), key
    assert trainer.evaluate()["eval_loss"] < expected[0] - expected[1]


@each("deepseek_v32", "dsa", "drop")
def test_trainer_resumes_with_a_smoothed_loss_under_autocast(name, tmp_path):
    options = {
        "label_smoothing_factor": 0.1,
        "bf16": True,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    start = ours(name)
    whole, resumed = (trainer_for(copy.deepcopy(start), tmp_path, **options) for _ in range(2))
    scale_indexer_loss(whole)
    scale_indexer_loss(resumed)
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    for key, weight in of_indexers(start.state_dict()).items():
        assert not torch.equal(weight, whole.model.get_parameter(key))


class OnTheDecoder(transformers.Trainer):
    """As TRL's trainers do, it calls the decoder alone and applies the head itself."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **unused):
        hidden = model.model(inputs["input_ids"]).last_hidden_state
        return model.lm_head(hidden).square().mean()


class FromTheLogits(transformers.Trainer):
    """The model is told its batch's share, which must not count twice."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **counts):
        return model(**inputs, **counts).logits.square().mean()


class FromTheHiddenStates(transformers.Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **unused):
        return model(inputs["input_ids"], output_hidden_states=True).hidden_states[-1].mean()


LOSSES = {
    "the model's": {},
    "smoothed": {"label_smoothing_factor": 0.1},
    "on the decoder": {"kind": OnTheDecoder},
    "from the logits": {"kind": FromTheLogits},
    "from the hidden states": {"kind": FromTheHiddenStates},
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_any_loss_moves_the_indexers_as_one_whole_batch_does(loss, scale, tmp_path):
    model, tokens = ours("dsa"), torch.stack([row["labels"] for row in DATA])
    start = copy.deepcopy(model)
    expected = of_indexers(train_step(start, tokens)[1])
    trainer = trainer_for(model, tmp_path, 2, max_steps=1, max_grad_norm=0, **LOSSES[loss])
    trainer.args.gradient_accumulation_steps = 6  # the epoch ends after four
    if scale:  # accelerate makes one only for a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale)
    scale_indexer_loss(trainer)
    trainer.train()
    for key, grad in expected.items():
        assert error((start.get_parameter(key) - model.get_parameter(key)) / 0.1, grad) < 1e-3, key

    with pytest.raises(RuntimeError, match="is unknown"):  # outside the trainer
        model(tokens).logits.sum().backward()


@pytest.mark.oldest
def test_accumulating_a_loss_that_lacks_the_indexers_is_refused(tmp_path):
    trainer = trainer_for(ours("deepseek_v32"), tmp_path, 4, OnTheDecoder, max_steps=1)
    with pytest.raises(RuntimeError, match=r"scale_indexer_loss\(trainer\)"):
        trainer.train()


@pytest.mark.parametrize("call", [log_indexer_loss, scale_indexer_loss])
def test_a_stock_models_trainer_is_refused(call, tmp_path):
    with pytest.raises(ValueError, match="must be patched or converted first"):
        call(trainer_for(stock_model("llama"), tmp_path))


@each("deltaformer", "dsa")
def test_a_smoothed_loss_teaches_the_next_token(name, tmp_path):
    options = {"label_smoothing_factor": 0.1, "max_steps": 40, "optim": "adamw_torch"}
    trainer = trainer_for(ours(name), tmp_path, **options)
    trainer.args.learning_rate = 0.01
    scale_indexer_loss(trainer)
    trainer.train()
    continued = trainer.model.eval().generate(torch.tensor([[1, 2, 3]]), max_new_tokens=3)
    assert continued.tolist() == [[1, 2, 3, 4, 5, 6]]
