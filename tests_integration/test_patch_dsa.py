"""`examples/patch_dsa.py` against the stock transformers classes."""

import copy
import re
from pathlib import Path

import pytest
import torch
from patch_dsa import patch_dsa

from attn_kernels_shared.accuracy import get_err_ratio
from attn_kernels_shared.dev.tiny_models import tiny_config

transformers = pytest.importorskip("transformers")
SHARED = {"indexer_types": ["full", "shared", "full", "shared"]}
pytestmark = pytest.mark.filterwarnings("ignore:.*checkpointing_enable")


@pytest.fixture(params=[("deepseek_v32", {}), ("glm_moe_dsa", SHARED)], ids=lambda param: param[0])
def stock(request):
    model_type, options = request.param
    config = tiny_config(model_type, topk=8, layers=4, initializer_range=0.2, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def gradients(model, tokens, scale=1.0):
    model.zero_grad()
    output = model.train()(tokens, labels=tokens, use_cache=False)
    (scale * output.loss).backward()
    return output, {n: x.grad / scale for n, x in model.named_parameters() if x.grad is not None}


def test_logits_with_padding_and_packing(stock):
    tokens, mask = torch.randperm(1000)[:90].view(3, 30), torch.ones(3, 30, dtype=torch.bool)
    mask[0, :7] = mask[1, 22:] = False
    patched = patch_dsa(copy.deepcopy(stock)).eval()
    ours, theirs = (x(tokens, attention_mask=mask).logits[mask] for x in (patched, stock.eval()))
    assert get_err_ratio(ours, theirs) < 1e-5
    packed = patched(tokens.view(1, 90), position_ids=torch.arange(30).repeat(3)[None]).logits
    assert get_err_ratio(packed.view(3, 30, -1), stock(tokens).logits) < 1e-5


def test_the_indexers_loss_is_added_and_trains_them_alone(stock):
    tokens, patched = torch.randperm(1000)[:60].view(2, 30), patch_dsa(copy.deepcopy(stock))
    (ours, our_grads), (theirs, their_grads) = gradients(patched, tokens), gradients(stock, tokens)
    assert ours.indexer_loss > 0.01
    torch.testing.assert_close(ours.loss, theirs.loss + ours.indexer_loss)
    for name, _ in stock.named_parameters():
        if "indexer" not in name:
            assert get_err_ratio(our_grads[name], their_grads[name]) < 1e-4, name
    # The first indexer's gradient against a difference of the loss, which keeps its choice of keys.
    name = "model.layers.0.self_attn.indexer.weights_proj.weight"
    weight = patched.get_parameter(name)
    slope = (our_grads[name] * weight).sum().item()
    weight.data *= 1.001
    change = gradients(patched, tokens)[0].indexer_loss - ours.indexer_loss
    assert change.item() == pytest.approx(0.001 * slope, rel=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_a_loss_scale_change_no_gradient(stock, reentrant):
    tokens, patched = torch.randperm(1000)[:60].view(2, 30), patch_dsa(stock)
    _, expected = gradients(patched, tokens)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(patched, tokens, scale=8.0)[1], expected)
    assert list(expected) == [name for name, _ in patched.named_parameters()]


def indexers(grads):
    return {name: grad for name, grad in grads.items() if "indexer" in name}


def gradients_from(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def test_packing_by_cu_seq_lens_q(stock):
    tokens, offsets = torch.randperm(1000)[:60].view(2, 30), torch.tensor([0, 30, 60])
    expected = stock.eval()(tokens).logits
    packed = patch_dsa(stock)(tokens.view(1, 60), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert get_err_ratio(packed.logits.view(2, 30, -1), expected) < 1e-4


def test_the_loss_is_a_mean_over_tokens_however_many_have_labels(stock):
    tokens, patched = torch.randperm(1000)[:60].view(2, 30), patch_dsa(stock).train()
    labels = tokens.masked_fill(torch.arange(30) < 27, -100)
    expected = patched(tokens, labels=tokens).indexer_loss
    for items, share in ((None, 1), (6, 1), (24, 0.25)):
        output = patched(tokens, labels=labels, num_items_in_batch=items)
        torch.testing.assert_close(output.indexer_loss, share * expected)


@pytest.mark.parametrize("reentrant", [None, True])
def test_every_way_to_a_loss_trains_the_indexers(stock, reentrant):
    tokens, patched = torch.randperm(1000)[:60].view(2, 30), patch_dsa(stock, 0.5)
    expected = indexers(gradients(patched, tokens)[1])
    if reentrant:
        patched.gradient_checkpointing_enable({"use_reentrant": True})
    ways = [
        (lambda: patched.forward(tokens, labels=tokens).loss, 1),
        (lambda: patched(tokens, None, None, None, None, tokens, return_dict=False)[0], 1),
        (lambda: patched(tokens).logits.square().mean(), 1),
        (lambda: (out := patched(tokens)).logits.square().mean() + 3 * out.indexer_loss, 3),
        (lambda: patched(tokens).indexer_loss, 1),
        (lambda: patched.model(tokens).last_hidden_state.sum(), 1),
    ]
    for loss, factor in ways:
        grads = indexers(gradients_from(patched, loss()))
        torch.testing.assert_close({name: x / factor for name, x in grads.items()}, expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_trains_the_indexers(stock, smoothing, tmp_path):
    pytest.importorskip("accelerate")
    before = indexers(copy.deepcopy(stock.state_dict()))
    options = {"max_steps": 1, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, label_smoothing_factor=smoothing, **options
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (16, 20))]
    trainer = transformers.Trainer(patch_dsa(stock), arguments, train_dataset=data)
    trainer.train()
    assert not any(torch.equal(x, stock.get_parameter(name)) for name, x in before.items())
    assert trainer.evaluate(data)["eval_loss"] > 0


@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_on_every_linear_layer(stock, patched_first):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    tokens, own = torch.randperm(1000)[:60].view(2, 30), copy.deepcopy(stock)
    patched = with_lora(patch_dsa(own)) if patched_first else patch_dsa(with_lora(own))
    theirs = with_lora(stock)
    patched.load_state_dict(theirs.state_dict())
    (out, grads), (expected, their_grads) = gradients(patched, tokens), gradients(theirs, tokens)
    assert get_err_ratio(out.logits, expected.logits) < 1e-4
    assert max(get_err_ratio(grads[name], grad) for name, grad in their_grads.items()) < 1e-3
    assert any("weights_proj.lora" in name for name in grads)
    assert all(grad.any() for grad in grads.values())


def test_a_decoding_loop_is_refused(stock):
    tokens, patched = torch.ones(1, 5, dtype=torch.long), patch_dsa(stock).eval()
    with pytest.warns(UserWarning, match="use_cache=True has no effect"):
        first = patched(tokens, use_cache=True)
    for output in (first, patched(tokens)):
        with pytest.raises(ValueError, match="keeps no cache"):
            patched(tokens[:, :1], past_key_values=output.past_key_values)


def test_what_it_refuses(stock):
    tokens, patched = torch.ones(1, 5, dtype=torch.long), patch_dsa(stock)
    with pytest.raises(ValueError, match="has a gap"):
        patched(tokens, attention_mask=torch.tensor([[1, 1, 0, 1, 1]]))
    with pytest.raises(ValueError, match="use_cache=False"):
        patched.generate(tokens, max_new_tokens=2)
    assert patched.generate(tokens, max_new_tokens=2, min_new_tokens=2, use_cache=False).shape == (
        1,
        7,
    )
    with pytest.raises(ValueError, match="already patched"):
        patch_dsa(patched)


@pytest.mark.gpu
def test_on_the_kernels(stock):
    """Every key is chosen, so that rounding cannot change the choice."""
    tokens = torch.randperm(1000, device="cuda")[:64].view(8, 8)
    patched = patch_dsa(copy.deepcopy(stock.cuda()))
    exact = gradients(stock, tokens)[0].logits
    with torch.autocast("cuda", torch.bfloat16):
        (ours, grads), (theirs, _) = gradients(patched, tokens), gradients(stock, tokens)
    assert get_err_ratio(ours.logits, exact) < 2 * get_err_ratio(theirs.logits, exact)
    assert all(grad.isfinite().all() and grad.any() for grad in grads.values())


def test_the_example_trains_saves_and_loads_into_the_stock_class(run_on_cpu):
    script = Path(__file__).parents[1] / "examples/finetune_dsa.py"
    output = run_on_cpu(script, "--steps=11", "--context=48")
    first, last = map(float, re.findall(r"loss (\S+),", output))
    assert last < first - 1
    assert float(re.search(r"logits: (\S+)", output)[1]) < 1e-5
