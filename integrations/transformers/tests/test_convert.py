"""Converted models: where they start, what they compute, and how they are saved."""

import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    LLAMAS,
    METHODS,
    build,
    converted,
    each,
    error,
    padded,
    stock_model,
    text,
    train_step,
)

from attn_kernels_transformers import convert, from_pretrained, patch, unpatch
from attn_kernels_transformers.methods.llama import project
from attn_kernels_transformers.methods.qksparse import Drop

UNCHANGED = [
    ("dsa", {"topk": 30}),
    ("dsa", {"topk": 2, "stage": "warmup"}),
    ("deltaformer", {}),
    ("drop", {"sparsity": 0}),
]


@each(*LLAMAS)
@pytest.mark.parametrize(("method", "options"), UNCHANGED)
def test_it_starts_from_the_pretrained_behaviour(name, method, options):
    stock, model, inputs = stock_model(name), stock_model(name), padded()
    before = dict(model.named_parameters())
    assert convert(model, method, **options) is model
    assert all(model.get_parameter(key) is weight for key, weight in before.items())
    (ours, grads), (theirs, expected) = (train_step(x, **inputs) for x in (model, stock))
    kept = inputs["attention_mask"] != 0
    assert error(ours.logits[kept], theirs.logits[kept]) < 1e-5
    assert max(error(grads[key], grad) for key, grad in expected.items()) < 1e-4
    assert all(grads[key].any() for key, _ in model.named_parameters())


def by_definition(method, layer, x, rope):
    """One sequence through one layer, with a `[T,T]` matrix for each head."""
    q, k, v = (y[0].transpose(0, 1) for y in project(layer, x, rope))
    position = torch.arange(x.shape[1])
    seen = position <= position[:, None]
    if method == "hash":
        turned = q @ layer.rotations.repeat_interleave(2, 0), k @ layer.rotations
        of_q, of_k = (torch.cat([y, -y], -1).argmax(-1) for y in turned)
        seen = seen & (of_q[..., None] == of_k.repeat_interleave(2, 0)[:, None])
    if method == "drop":
        of_q, of_k = (
            Drop.buckets(layer, y.transpose(0, 1)[None], position[None], y is k, False)[0].T >= 0
            for y in (q, k)
        )
        seen = seen & of_q[..., None] & of_k.repeat_interleave(2, 0)[:, None]
    if method == "dsa":
        index_q, weights, index_k = layer.indexer.project(x[0], x[0], [y[0] for y in rope])
        scores = (weights[..., None] * (index_q @ index_k.T).relu()).sum(1)
        order = scores.masked_fill(~seen, -torch.inf).argsort(descending=True, stable=True)
        seen = seen & (order.argsort() < METHODS["dsa"]["topk"])
    scores, v = layer.scaling * q @ k.repeat_interleave(2, 0).mT, v.repeat_interleave(2, 0)
    if method == "deltaformer":
        earlier = scores.masked_fill(~seen.tril(-1), -torch.inf).softmax(-1).nan_to_num()
        v = torch.linalg.solve(torch.eye(len(seen)) + layer.b_proj(x).mT[0, ..., None] * earlier, v)
    out = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num() @ v
    return layer.o_proj(out.transpose(0, 1).flatten(1))[None]


@each(*METHODS)
def test_a_layer_against_its_definition(name):
    model, errors = converted(name), []

    def compare(layer, args, call, output):
        expected = by_definition(name, layer, call["hidden_states"], call["position_embeddings"])
        errors.append(error(output[0], expected))

    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(compare, with_kwargs=True)
    tokens = text(1, 40)
    assert error(model(tokens).logits, stock_model("llama")(tokens).logits) > 0.05
    assert len(errors) == 2
    assert max(errors) < 1e-5


@each(*METHODS)
@pytest.mark.parametrize("padding", [False, True])
def test_packed_rows(name, padding):
    model, tokens = converted(name), text(4, 15)
    kept = torch.ones(2, 33 if padding else 30, dtype=torch.bool)
    if padding:
        kept[0, :3] = kept[1, 20:23] = False
    ids, positions = (kept.long().masked_scatter(kept, x) for x in (tokens, torch.arange(60) % 15))
    logits = model(ids, kept if padding else None, positions).logits[kept]
    assert error(logits.view(4, 15, -1), model(tokens).logits) < 1e-5


@pytest.mark.parametrize("training", [False, True])
def test_dropping_is_independent_and_at_its_rate(training):
    model, x = converted("drop").train(training), torch.empty(1, 20000, 4, 1)
    sides = [(layer.self_attn, is_key) for layer in model.model.layers for is_key in (False, True)]
    position = torch.arange(20000)[None]
    dropped = torch.cat(
        [Drop.buckets(a, x, position, b, False)[0] < 0 for a, b in sides], 1
    ).float()
    assert (dropped.mean(0) - 0.3).abs().max() < 0.015
    neighbours = torch.cat([dropped[1:], dropped[:-1]], 1)
    assert neighbours.T.corrcoef().tril(-1).abs().max() < 0.035
    if not training:  # saved models rely on the pattern
        assert dropped[:16, 0].nonzero().flatten().tolist() == [1, 7, 8, 11]


@pytest.mark.parametrize(("method", "name"), [*zip(METHODS, LLAMAS, strict=True), ("dsa", "qwen3")])
@pytest.mark.oldest_with_cache
def test_saving_and_loading(method, name, tmp_path):
    model, inputs = converted(method, name), padded()
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text("utf-8"))["attn_kernels"]
    assert (saved["method"], saved["format_version"]) == (method, 1)
    again = from_pretrained(tmp_path)
    again.save_pretrained(tmp_path / "again")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    for twin in (again, loaded, pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert torch.equal(twin(**inputs).logits, model(**inputs).logits)
        assert len(twin(**inputs, output_hidden_states=True).hidden_states) == 3
    with pytest.raises(KeyError, match="load it with attn_kernels_transformers"):
        type(stock_model(name)).from_pretrained(tmp_path)


@each(*METHODS)
def test_format_1(name, tmp_path):
    """Saved models rely on these names and shapes."""
    indexer = {"wq_b": [256, 48], "wk": [16, 48], "k_norm": [16], "weights_proj": [16, 48]}
    weights = {
        "dsa": {f"indexer.{x}.weight": y for x, y in indexer.items()}
        | {"indexer.k_norm.bias": [16]},
        "deltaformer": {"b_proj.weight": [4, 48], "b_proj.bias": [4]},
        "hash": {"rotations": [2, 16, 2]},
        "drop": {},
    }
    stage = {"stage": "sparse", "indexer_loss_weight": 1.0} if name == "dsa" else {}
    converted(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text("utf-8"))
    assert config["attn_kernels"]["options"] == METHODS[name] | stage
    saved, prefix = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn."
    added = {x for x in set(saved) - set(stock_model("llama").state_dict()) if x.startswith(prefix)}
    assert {x.removeprefix(prefix): list(saved[x].shape) for x in added} == weights[name]


def test_without_this_package_it_does_not_load(tmp_path):
    converted("drop").save_pretrained(tmp_path)
    program = "import sys, transformers; transformers.AutoConfig.from_pretrained(sys.argv[1])"
    child = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )
    assert child.returncode != 0
    assert "attn_kernels_llama" in child.stderr


def test_its_config_declares_no_remote_code(tmp_path):
    """TRL asks, before it loads a model by its path."""
    converted("drop").save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).auto_map == {}
    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text("utf-8"))


def test_the_stage_is_saved(tmp_path):
    model, tokens = patch(converted("dsa"), stage="warmup", indexer_loss_weight=0.5), text(1, 30)
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path).train()
    torch.testing.assert_close(dict(loaded(tokens)), dict(model.train()(tokens)))
    patch(loaded).save_pretrained(tmp_path / "later")
    assert from_pretrained(tmp_path / "later").config.attn_kernels["options"]["stage"] == "sparse"


def test_what_loading_refuses(tmp_path):
    stock_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no converted model"):
        from_pretrained(tmp_path)
    converted("hash").save_pretrained(tmp_path)
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    weights = {key: x.clone() for key, x in load_file(file).items() if "rotations" not in key}
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(ValueError, match="lacks 2 of the method's weights"):
        from_pretrained(tmp_path)
    config.write_text(config.read_text("utf-8").replace('version": 1', 'version": 2'), "utf-8")
    with pytest.raises(ValueError, match="format_version must be 1, got 2"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("mosaic", {}, "method must be one of dsa, deltaformer, hash, drop"),
        ("dsa", {}, "missing a required.*'topk'"),
        ("dsa", {"topk": 0}, "topk must be an integer of at least 1"),
        ("deltaformer", {"topk": 8}, "takes no options.*'topk'"),
        ("hash", {"num_buckets": 3}, "num_buckets must be even"),
        ("drop", {"sparsity": 50}, "sparsity must be at least 0 and below 1"),
    ],
)
def test_a_refused_conversion_leaves_the_model_as_it_was(method, options, message):
    model = stock_model("llama")
    with pytest.raises((TypeError, ValueError), match=message):
        convert(model, method, **options)
    assert type(model.config) is transformers.LlamaConfig
    assert not any("forward" in vars(module) for module in model.modules())


def test_models_that_it_refuses():
    with pytest.raises(ValueError, match="got deepseek_v32"):
        convert(stock_model("deepseek_v32"), "deltaformer")
    with pytest.raises(ValueError, match="a plain LlamaForCausalLM, got LlamaModel"):
        convert(stock_model("llama").model, "deltaformer")
    model = converted("hash")
    with pytest.raises(ValueError, match="already converted"):
        convert(model, "deltaformer")
    with pytest.raises(ValueError, match="converted to hash has no indexers"):
        patch(model)
    with pytest.raises(ValueError, match="converted, not patched"):
        unpatch(model)


@each(*METHODS)
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_sliding_window_is_refused_once_it_matters(name, cache):
    model = convert(build("mistral", sliding_window=12), name, **METHODS[name])
    tokens, options = text(1, 9), {"max_new_tokens": 4, "cache_implementation": cache}
    expected = model.generate(tokens, max_new_tokens=4, use_cache=False)
    assert torch.equal(model.generate(tokens, **options), expected)
    with pytest.raises(
        ValueError, match="no sliding_window, so it takes at most 12 tokens, got 13"
    ):
        model.generate(text(1, 10), **options)
    model.config.sliding_window = None
    assert model.generate(text(1, 20), **options).shape == (1, 24)
