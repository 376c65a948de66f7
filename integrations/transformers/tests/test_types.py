"""`convert` on every type that the README lists, with any head, and on some layers alone."""

import copy
import pickle

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tiny import (
    COMMON,
    GROUPED,
    LLAMAS,
    METHODS,
    OTHERS,
    build,
    converted,
    each,
    error,
    padded,
    stock_model,
    text,
    train_step,
)

from attn_kernels_transformers import convert, from_pretrained, patch

TYPES = [*LLAMAS, *OTHERS]
UNCHANGED = {"dsa": {"topk": 64}, "deltaformer": {}, "drop": {"sparsity": 0}}
REFUSED = {
    **{("gpt_oss", method): "attention sinks" for method in ("deltaformer", "hash", "drop")},
    **{("gemma2", method): "attn_logit_softcapping" for method in ("dsa", "deltaformer")},
}


def supported(methods):
    """Every type with one method on each run, and with the others before a release."""
    pairs = [[(name, x) for x in methods if (name, x) not in REFUSED] for name in TYPES]
    cases = [
        pytest.param(*pair, marks=[pytest.mark.release] if position != row % len(of_type) else [])
        for row, of_type in enumerate(pairs)
        for position, pair in enumerate(of_type)
    ]
    return pytest.mark.parametrize(("name", "method"), cases)


def assert_generates_as_without_a_cache(model):
    mask = torch.arange(14) >= torch.tensor([[0], [4]])
    inputs = {"input_ids": text(2, 14), "attention_mask": mask.long(), "max_new_tokens": 4}
    inputs.update(output_logits=True, return_dict_in_generate=True)
    expected = torch.stack(model.eval().generate(**inputs, use_cache=False).logits)
    for cache in "dynamic", "static":
        logits = model.generate(**inputs, cache_implementation=cache).logits
        assert error(torch.stack(logits), expected) < 1e-4


def assert_steps_alike(model, stock, **inputs):
    (ours, grads), (theirs, expected) = (train_step(x, **inputs) for x in (model, stock))
    kept = inputs.get("attention_mask", inputs["input_ids"]) != 0
    assert error(ours.logits[kept], theirs.logits[kept]) < 1e-5
    assert max(error(grads[key], grad) for key, grad in expected.items()) < 2e-4
    assert all(grads[key].any() for key in set(model.state_dict()) - set(stock.state_dict()))


@supported(UNCHANGED)
def test_logits_and_gradients_are_at_first_unchanged(name, method):
    model = convert(stock_model(name), method, **UNCHANGED[method])
    assert_steps_alike(model, stock_model(name), **padded())


@supported(METHODS)
def test_it_generates_saves_and_loads(name, method, tmp_path):
    model, stock, tokens = converted(method, name), stock_model(name), text(2, 30)
    expected = model(tokens).logits
    assert error(expected, stock(tokens).logits) > 1e-3
    assert_generates_as_without_a_cache(model)
    model.save_pretrained(tmp_path / "first")
    loaded = from_pretrained(tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    for twin in loaded, from_pretrained(tmp_path / "second"), pickle.loads(pickle.dumps(model)):
        assert type(twin) is type(model)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert error(twin(tokens).logits, expected) < 1e-5
    with pytest.raises(Exception, match="load it with attn_kernels_transformers"):
        type(stock).from_pretrained(tmp_path / "first")


@pytest.mark.parametrize(("name", "method"), REFUSED)
def test_a_feature_that_the_method_lacks_is_refused_by_name(name, method):
    model = stock_model(name)
    with pytest.raises(ValueError, match=REFUSED[name, method]):
        convert(model, method, **METHODS[method])
    assert not any("forward" in vars(module) for module in model.modules())


@each(*TYPES)
@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForSequenceClassification"])
def test_base_models_and_classifiers(name, head, tmp_path):
    auto, config, tokens = getattr(transformers, head), stock_model(name).config, text(2, 30)
    try:
        stock = auto.from_config(copy.deepcopy(config)).eval()
    except ValueError:
        pytest.skip("transformers has no such class")
    method = "drop" if (name, "dsa") in REFUSED else "dsa"
    model = convert(copy.deepcopy(stock), method, **UNCHANGED[method])
    assert error(model(tokens)[0], stock(tokens)[0]) < 1e-5
    model.save_pretrained(tmp_path)
    for loaded in auto.from_pretrained(tmp_path), from_pretrained(tmp_path):
        assert type(loaded) is type(model)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_saved_language_model_loads_as_a_classifier(tmp_path):
    model = converted("dsa", "mixtral")
    model.save_pretrained(tmp_path)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).train()
    torch.testing.assert_close(classifier.model.state_dict(), model.model.state_dict())
    output = classifier(text(2, 30), labels=torch.tensor([0, 1]))
    assert output.loss > output.indexer_loss > 0


def test_a_text_tower_that_is_saved_alone_stays_converted(tmp_path):
    tower, tokens = converted("dsa", "llava").get_decoder(), text(2, 30)
    tower.save_pretrained(tmp_path)
    assert error(from_pretrained(tmp_path)(tokens)[0], tower(tokens)[0]) < 1e-5


@each("llava", "qwen2_5_vl")
def test_an_image_in_the_prompt(name):
    stock, tokens = stock_model(name), text(1, 20).clamp(max=290)
    stock.config.image_token_id, stock.config.vision_start_token_id = 299, 298
    tokens[0, 4], tokens[0, 5:9] = 298, 299
    inputs = {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 28, 28)}
    if name == "qwen2_5_vl":
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": tokens // 299}
        inputs.update(grid, pixel_values=torch.randn(16, 1176))
    model = convert(copy.deepcopy(stock), "dsa", topk=64)
    assert error(model(**inputs).logits, stock(**inputs).logits) < 1e-5
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=4) for x in (model, stock)))


@each("gemma3_text", "gpt_oss", "qwen3_5")
def test_layers_with_a_window_or_linear_attention_stay_stock(name):
    layers = converted("dsa", name).get_decoder().layers
    assert [any("indexer" in key for key in x.state_dict()) for x in layers] == [False, True]


@each("llama", "qwen2")
@pytest.mark.parametrize("layers", [[0], [1]])
@pytest.mark.parametrize("method", ["dsa", "deltaformer"])
def test_choosing_the_layers(name, layers, method, tmp_path):
    model = convert(stock_model(name), method, layers=layers, **UNCHANGED[method])
    assert_steps_alike(model, stock_model(name), **padded())
    model = converted(method, name, layers=layers)
    assert_generates_as_without_a_cache(model)
    model.save_pretrained(tmp_path)
    added = set(from_pretrained(tmp_path).state_dict()) - set(stock_model(name).state_dict())
    assert {int(key.split(".")[2]) for key in added} == set(layers)


@pytest.mark.parametrize(
    ("layers", "message"),
    [([2], "below 2"), ([-1], "at least 0"), ([], "no layer"), (1, "list"), ([0], "linear_att")],
)
def test_layers_that_cannot_be_converted(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(stock_model("qwen3_5_text"), "deltaformer", layers=layers)


@each("llama", "gemma3_text", "gpt_oss", "qwen2_5_vl")
def test_stock_layers_see_the_same_packed_sequences(name):
    model, tokens = converted("dsa", name, layers=[1]), text(2, 15)
    positions, row = torch.arange(30)[None] % 15, tokens.view(1, 30)
    given = positions.expand(4, 1, 30) if name == "qwen2_5_vl" else positions
    logits = model(row, position_ids=given).logits
    assert error(logits.view(2, 15, -1), model(tokens).logits) < 1e-5
    with pytest.raises(ValueError, match="packs sequences only by position_ids"):
        model(row, cu_seq_lens_q=torch.tensor([0, 15, 30]))


def test_linear_attention_refuses_packed_sequences():
    with pytest.raises(ValueError, match="linear_attention layers cannot pack"):
        converted("dsa", "qwen3_5_text")(text(1, 30), position_ids=torch.arange(30)[None] % 15)


def unlisted(name, **fields):
    config = transformers.AutoConfig.for_model(name, **COMMON | GROUPED | fields)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@each("cohere", "gemma", "olmo", "starcoder2")
def test_an_unlisted_type_works(name):
    stock, tokens = unlisted(name), text(2, 30)
    model = convert(copy.deepcopy(stock), "dsa", topk=64)
    assert error(model(tokens).logits, stock(tokens).logits) < 1e-5
    assert_generates_as_without_a_cache(patch(model, topk=8))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bloom", "does not attend through transformers' AttentionInterface"),
        ("gpt2", "does not keep its decoder layers"),
        ("doge", "an attention mask of its own|does not attend through"),
        ("diffllama", "AttentionInterface once|keys other than those that it caches"),
    ],
)
def test_an_unlisted_type_is_refused_by_its_cause(name, message):
    with pytest.raises(ValueError, match=message):
        convert(unlisted(name), "deltaformer")(text(1, 9))


def test_bidirectional_attention_is_refused():
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        convert(build("gemma3_text", use_bidirectional_attention=True), "deltaformer")


def test_changing_the_budget(tmp_path):
    model, tokens = patch(converted("dsa"), topk=5), text(2, 30)
    expected = converted("dsa", topk=5)(tokens).logits
    assert error(converted("dsa")(tokens).logits, expected) > 1e-3
    model.save_pretrained(tmp_path)
    for twin in model, from_pretrained(tmp_path):
        assert torch.equal(twin(tokens).logits, expected)
    with pytest.raises(ValueError, match="topk must be at most 8192"):
        patch(model, topk=10000)
    with pytest.raises(ValueError, match="index_topk"):
        patch(stock_model("deepseek_v32"), topk=5)


def test_adapters_record_their_base(tmp_path):
    model, tokens = converted("deltaformer", "phi3"), text(2, 30)
    model.save_pretrained(tmp_path / "base")
    options = {"modules_to_save": ["b_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(model, LoraConfig(target_modules=["qkv_proj"], **options))
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert error(loaded(tokens).logits, adapted(tokens).logits) < 1e-5
