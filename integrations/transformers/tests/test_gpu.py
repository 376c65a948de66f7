"""On the kernels: in bf16, our models err at most twice as much as they do in plain PyTorch."""

import copy
from itertools import pairwise, starmap

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from tiny import (
    DSA,
    METHODS,
    OTHERS,
    VOCAB,
    converted,
    corpus,
    each,
    error,
    first_window,
    of_indexers,
    ours,
    packable,
    padded,
    text,
    tokenizer,
    train_step,
    with_static_fp8,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.integrations.finegrained_fp8 import FP8Linear

from attn_kernels_transformers import log_indexer_loss, patch, unpatch, warm_up
from attn_kernels_transformers.methods.qksparse import Drop

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def in_bf16(call, model, inputs, device=DEVICE):
    model, inputs = copy.deepcopy(model).to(device), {k: x.to(device) for k, x in inputs.items()}
    with torch.autocast(device, torch.bfloat16):
        return call(model, **inputs)


def with_ties(model):
    """All keys then score zero, so rounding cannot change which are chosen."""
    for weight in of_indexers(dict(model.named_parameters())).values():
        weight.data.zero_()
    return model


def logits_and_gradients(model, **inputs):
    output, grads = train_step(model, **inputs)
    kept = inputs.get("attention_mask", inputs["input_ids"]) != 0
    flat = torch.cat([x.flatten() for name, x in grads.items() if "indexer" not in name])
    return output.logits[kept].float().cpu(), flat.cpu()


def assert_accurate_step(model, baseline, inputs, device):
    exact = logits_and_gradients(baseline, **inputs)
    got = in_bf16(logits_and_gradients, model, inputs)
    theirs = in_bf16(logits_and_gradients, baseline, inputs, device)
    for x, y, truth in zip(got, theirs, exact, strict=True):
        assert error(x, truth) < 2 * error(y, truth)


def assert_accurate_generation(patched, stock, inputs, rival=None):
    def prefill_and_step(model, input_ids):
        first = model(input_ids[:, :-1], use_cache=True)
        return first.logits.cpu(), model(input_ids[:, -1:], cache=first.cache).logits.cpu()

    exact = prefill_and_step(stock, **inputs)
    got, theirs = (in_bf16(prefill_and_step, model, inputs) for model in (patched, rival or stock))
    for x, y, truth in zip(got, theirs, exact, strict=True):
        assert error(x, truth) < 2 * error(y, truth) < 1


def median_error(logits, exact):
    """Rounding changes the choice of keys for some tokens."""
    return ((logits.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)).median()


@each(*DSA)
def test_padded_and_packed_steps(name):
    patched = with_ties(ours(name))
    assert_accurate_step(patched, unpatch(copy.deepcopy(patched)), padded(), DEVICE)
    if name != "deepseek_v4":
        stock = with_ties(packable(name))
        inputs = {
            "input_ids": text(1, 41),
            "position_ids": torch.cat([torch.arange(n) for n in (13, 7, 21)])[None],
            "cu_seq_lens_q": torch.tensor([0, 13, 20, 41]).int(),
        }
        assert_accurate_step(patch(copy.deepcopy(stock)), stock, inputs, DEVICE)


@each("dsa", "deltaformer")
def test_converted_steps(name):
    model = with_ties(ours(name))
    assert_accurate_step(model, model, padded(), "cpu")


@pytest.mark.parametrize(
    ("method", "name"), [("dsa", "gpt_oss"), ("dsa", "phi3"), ("deltaformer", "gemma3_text")]
)
def test_steps_of_other_converted_types(method, name):
    model = with_ties(converted(method, name))
    assert_accurate_step(model, model, padded(), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_warming_up_a_converted_model(dtype):
    model, tokens = ours("dsa").to(DEVICE, dtype), first_window().to(DEVICE)

    def loss():
        with torch.autocast(DEVICE, torch.bfloat16, dtype == torch.float32):
            return patch(model, stage="warmup").train()(tokens).indexer_loss.item()

    before = loss()
    result = warm_up(model, corpus(192), tokenizer(), steps=40, windows=2, repeats=1)
    assert loss() < 0.8 * before
    assert 0.5 < result.sparse.perplexity / result.dense.perplexity < 2


@each("glm_moe_dsa", "deltaformer")
def test_fsdp2_in_mixed_precision(name, tmp_path):
    def gradients(model, device):
        grads = train_step(model, **{key: x.to(device) for key, x in inputs.items()})[1].values()
        whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in grads]
        return torch.cat([x.flatten() for x in whole]).float().cpu()

    model, inputs = with_ties(ours(name)), padded()
    exact, on_cpu = gradients(model, "cpu"), gradients(copy.deepcopy(model).bfloat16(), "cpu")
    dist.init_process_group(init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for module in (*model.to(DEVICE).get_decoder().layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        assert error(gradients(model, DEVICE), exact) < 2 * error(on_cpu, exact)
    finally:
        dist.destroy_process_group()


def in_fp8(model):
    """Put transformers' block-scaled layer in the place of each of the attention's."""
    for name, linear in list(model.named_modules()):
        if "self_attn" in name and isinstance(linear, torch.nn.Linear):
            layer = FP8Linear(linear.in_features, linear.out_features, (8, 8))
            blocks = linear.weight.detach().unflatten(0, (-1, 8)).unflatten(2, (-1, 8))
            scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-9) / 448
            layer.weight.data.copy_((blocks / scale).view_as(linear.weight))
            layer.weight_scale_inv.data.copy_(scale[:, 0, :, 0])
            model.set_submodule(name, layer.requires_grad_(False))
    return model


@each("glm_moe_dsa")
@torch.no_grad()
def test_block_scaled_fp8_layers(name, monkeypatch):
    """Their product is a download from the hub, so it is done here in plain PyTorch."""

    def product(x, weight, scale, *options):
        if x.dtype != torch.float32 or torch.is_autocast_enabled(x.device.type):
            groups = x.float().unflatten(-1, (-1, 8))
            unit = groups.abs().amax(-1, keepdim=True) / 448  # not every kernel guards against 0
            x = ((groups / unit).to(weight.dtype).float() * unit).flatten(-2)
        return x @ (weight.float() * scale.kron(scale.new_ones(8, 8))).T

    monkeypatch.setattr("transformers.integrations.finegrained_fp8.fp8_linear", product)
    patched, inputs = in_fp8(with_ties(ours(name))), {"input_ids": text(8, 30)}
    assert_accurate_generation(patched, unpatch(copy.deepcopy(patched)), inputs)


@each("mistral_large4", "hy_v4")
@pytest.mark.parametrize("activation_scale", [0.0527, 0.012], ids=["rounds 16", "clips 16"])
@torch.no_grad()
def test_fp8_with_a_static_activation_scale(name, activation_scale, monkeypatch):
    stock, model = map(with_ties, with_static_fp8(name, activation_scale, monkeypatch))
    inputs = {"input_ids": text(8, 30)}
    assert_accurate_generation(patch(copy.deepcopy(model)), stock, inputs, rival=model)


@each("deepseek_v32", "deepseek_v4", "qwen4")
def test_the_warm_up_trains_the_indexers(name):
    def gradients(model, **inputs):
        grads = of_indexers(train_step(model, **inputs)[1])
        return torch.cat([x.flatten() for x in grads.values()]).cpu()

    model, inputs = patch(ours(name), stage="warmup"), padded()
    exact = gradients(model, **inputs)
    got, on_cpu = (in_bf16(gradients, model, inputs, device) for device in (DEVICE, "cpu"))
    assert error(got, exact) < 2 * error(on_cpu, exact)


@each(*DSA, *METHODS, "gemma3_text")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_generating(name, cache, monkeypatch):
    """transformers compiles the steps on a static cache. Its tokens are judged by one long call."""
    if cache == "static":
        monkeypatch.setattr("attn_kernels_transformers.layout.COPIED", 0)  # as on a long cache
    model = converted("dsa", name) if name in OTHERS else ours(name)
    mask = torch.ones(4, 22, dtype=torch.long)
    mask[0, :7] = 0
    if name == "qwen4_moe":  # with fp32 weights, its default experts cannot be captured
        model.set_experts_implementation("batched_mm")

    def generate(model, **inputs):
        details = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 10}
        return model.generate(**inputs, **details, cache_implementation=cache)

    def at_once(model, **inputs):
        return model(**inputs, use_cache=False).logits[:, 12:]

    output = in_bf16(generate, model, {"input_ids": text(4, 13), "attention_mask": mask[:, :13]})
    whole = {
        "input_ids": output.sequences[:, :-1].cpu(),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }
    exact, on_cpu = at_once(model, **whole), in_bf16(at_once, model, whole, "cpu")
    assert median_error(torch.stack(output.logits, 1), exact) < 2 * median_error(on_cpu, exact)


@each("hash", "drop")
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_continuing_by_one_token_a_few_and_many(name, static):
    def in_steps(model, input_ids, attention_mask):
        cache = transformers.StaticCache(model.config, 70) if static else None
        positions, logits = (attention_mask.cumsum(1) - 1).clamp(min=0), []
        for part in starmap(slice, pairwise([0, 8, 9, 22, 60])):
            call = {"attention_mask": attention_mask[:, : part.stop], "use_cache": True}
            output = model(input_ids[:, part], position_ids=positions[:, part], cache=cache, **call)
            cache = output.cache
            logits.append(output.logits[attention_mask[:, part] != 0].cpu())
        return logits

    model, inputs = ours(name), padded(60)
    exact = in_steps(model, **inputs)
    got, on_cpu = (in_bf16(in_steps, model, inputs, device) for device in (DEVICE, "cpu"))
    for x, y, truth in zip(got, on_cpu, exact, strict=True):
        assert median_error(x, truth) < 2 * median_error(y, truth)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling_leaves_the_pattern_of_drops_as_it_is(dynamic):
    def pattern(x):
        positions = torch.arange(x.shape[1], device=x.device)[None]
        return Drop.buckets(layer, x, positions, True, True)

    layer, x = ours("drop").model.layers[1].self_attn, torch.empty(1, 70000, 2, 1)
    assert torch.equal(torch.compile(pattern, dynamic=dynamic)(x.to(DEVICE)).cpu(), pattern(x))


@each("glm_moe_dsa", "qwen4", *METHODS)
def test_trainer_with_adapters_and_checkpointing(name, tmp_path):
    rows = [{"input_ids": x, "labels": x} for x in (torch.arange(160) % VOCAB + 1).view(8, 20)]
    own = ["b_proj"] if name == "deltaformer" else None
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=own
    )
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_cpu=DEVICE == "cpu",
        bf16=True,
        max_steps=10,
        logging_steps=1,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        save_strategy="no",
    )
    model = peft.get_peft_model(ours(name), adapters)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    log_indexer_loss(trainer)
    trainer.train()
    first, *_, last = trainer.state.log_history[:10]
    assert last["loss"] < first["loss"] - 0.5
    assert ("indexer_loss" in last) == (name in (*DSA, "dsa"))
