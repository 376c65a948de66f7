"""Converted models: where they start, what they compute, and how they are saved."""

import copy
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
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from attn_kernels_transformers import convert, from_pretrained, patch, unpatch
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
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    q, k, v = (f(x).unflatten(2, (-1, layer.head_dim)).transpose(1, 2) for f in projections)
    q, k, v = (y[0] for y in (*apply_rotary_pos_emb(q, k, *rope), v))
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
    masking = {"attention_mask": kept, "seq_idx": (kept & (positions == 0)).cumsum(1)}
    logits = model(ids, position_ids=positions, **masking if padding else {}).logits[kept]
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
    assert (saved["method"], saved["format_version"]) == (method, 2)
    again = from_pretrained(tmp_path)
    again.save_pretrained(tmp_path / "again")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    for twin in (again, loaded, pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert torch.equal(twin(**inputs).logits, model(**inputs).logits)
        assert len(twin(**inputs, output_hidden_states=True).hidden_states) == 3
    with pytest.raises(Exception, match="load it with attn_kernels_transformers"):
        type(stock_model(name)).from_pretrained(tmp_path)


@each(*METHODS)
def test_the_saved_format(name, tmp_path):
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
    assert (config["model_type"], config["stock_model_type"]) == ("attn_kernels", "llama")
    assert config["attn_kernels"]["layers"] == [0, 1]
    assert config["architectures"] == ["AttnKernelsLlamaForCausalLM"]
    assert config["attn_kernels"]["options"] == METHODS[name] | stage
    saved, prefix = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn."
    added = {x for x in set(saved) - set(stock_model("llama").state_dict()) if x.startswith(prefix)}
    assert {x.removeprefix(prefix): list(saved[x].shape) for x in added} == weights[name]


@each(*METHODS)
def test_format_1_loads_with_every_layer_converted(name, tmp_path):
    """That includes layers with a sliding window, which a new conversion leaves stock."""
    window = {"sliding_window": 40, "use_sliding_window": True, "max_window_layers": 1}
    model = convert(build("qwen2", **window), name, layers=[0, 1], **METHODS[name])
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text("utf-8"))
    del config["stock_model_type"], config["attn_kernels"]["layers"]
    config["attn_kernels"]["format_version"] = 1
    notice = " (a converted model: load it with attn_kernels_transformers.from_pretrained)"
    config.update(model_type="attn_kernels_qwen2", num_hidden_layers=2, hidden_act="silu" + notice)
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8")
    tokens = text(2, 30)
    for load in from_pretrained, transformers.AutoModelForCausalLM.from_pretrained:
        loaded = load(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_without_this_package_it_does_not_load(tmp_path):
    converted("drop").save_pretrained(tmp_path)
    program = "import sys, transformers; transformers.AutoConfig.from_pretrained(sys.argv[1])"
    child = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )
    assert child.returncode != 0
    assert "attn_kernels" in child.stderr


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
    config.write_text(config.read_text("utf-8").replace('version": 2', 'version": 3'), "utf-8")
    with pytest.raises(ValueError, match="format_version must be 1 or 2, got 3"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("mosaic", {}, "method must be one of dsa, deltaformer, hash, drop"),
        ("dsa", {}, "missing a required.*'topk'"),
        ("dsa", {"topk": 0}, "topk must be an integer of at least 1"),
        ("dsa", {"topk": 10000}, "topk must be at most 8192"),
        ("dsa", {"topk": 8, "index_n_heads": 129}, "index_n_heads must be at most 128"),
        ("hash", {"num_buckets": 2**34}, "num_buckets must be at most"),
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
    with pytest.raises(ValueError, match=r"no layer to convert among .*indexed_attention"):
        convert(stock_model("deepseek_v32"), "deltaformer")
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
    stock = build("mistral", sliding_window=12)
    if name in ("dsa", "hash"):
        stock = build("qwen2", sliding_window=12, use_sliding_window=True, max_window_layers=1)
    model = convert(stock, name, layers=[0, 1], **METHODS[name])
    tokens, options = text(1, 9), {"max_new_tokens": 4, "cache_implementation": cache}
    expected = model.generate(tokens, max_new_tokens=4, use_cache=False)
    assert torch.equal(model.generate(tokens, **options), expected)
    with pytest.raises(
        ValueError, match="no sliding_window, so it takes at most 12 tokens, got 13"
    ):
        model.generate(text(1, 10), **options)
    model.config.sliding_window = None
    assert model.generate(text(1, 20), **options).shape == (1, 24)


JUMP = torch.cat([torch.arange(15), torch.arange(100, 115)])[None]
REPEAT = torch.cat([torch.arange(15), torch.arange(14, 29)])[None]


@pytest.mark.parametrize(("method", "options"), UNCHANGED)
@pytest.mark.parametrize("positions", [JUMP, REPEAT], ids=["jump", "repeat"])
@pytest.mark.parametrize(
    "call", [{}, {"use_cache": False}, {"use_cache": False, "attention_mask": torch.ones(1, 30)}]
)
def test_positions_start_sequences_as_in_the_stock_class(method, options, positions, call):
    models, tokens = (
        (convert(stock_model("llama"), method, **options), stock_model("llama")),
        text(1, 30),
    )
    assert error(*(x(tokens, position_ids=positions, **call).logits for x in models)) < 1e-5


def test_positions_that_start_again_under_a_mask_are_ambiguous():
    with pytest.raises(ValueError, match="leave the mask out, or give seq_idx"):
        converted("dsa")(text(1, 30), torch.ones(1, 30), torch.arange(30)[None] % 15)


class Parent(transformers.LlamaPreTrainedModel):
    def __init__(self, child):
        super().__init__(child.config)
        self.child = child
        self.post_init()


@each(*METHODS)
def test_a_parents_post_init_keeps_the_weights(name, tmp_path):
    converted(name).save_pretrained(tmp_path)
    for model in converted(name), from_pretrained(tmp_path):
        for weight in model.state_dict().values():
            weight += 1
        expected = copy.deepcopy(model.state_dict())
        torch.testing.assert_close(Parent(model).child.state_dict(), expected)


@each(*METHODS)
def test_init_weights_after_the_meta_device(name):
    stock = stock_model("llama")
    fresh = convert(stock_model("llama"), name, **METHODS[name])
    with torch.device("meta"):
        models = (
            type(fresh)(fresh.config),
            convert(type(stock)(stock.config), name, **METHODS[name]),
        )
    for model in models:
        for weight in model.to_empty(device="cpu").state_dict().values():
            weight.fill_(torch.nan)
        model.init_weights()
        for key in set(fresh.state_dict()) - set(stock.state_dict()):
            assert torch.equal(model.state_dict()[key], fresh.state_dict()[key])
        assert model(text(1, 9)).logits.isfinite().all()


def test_models_built_on_one_config_keep_their_own_options(tmp_path):
    config = converted("dsa").config
    first, second = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    patch(first, stage="warmup")
    for model, stage in (first, "warmup"), (second, "sparse"):
        model.save_pretrained(tmp_path / stage)
        assert from_pretrained(tmp_path / stage).model.attn_kernels.stage == stage


@each(*LLAMAS)
def test_tools_see_the_stock_name_and_type(name, tmp_path):
    converted("drop", name).save_pretrained(tmp_path)
    for model in converted("drop", name), from_pretrained(tmp_path):
        assert type(model).__name__ == type(stock_model(name)).__name__
        assert model.config.model_type == name
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == name
