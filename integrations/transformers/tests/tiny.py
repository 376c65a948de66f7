"""Tiny random models of every family, and what the tests do with them."""

import copy
import random
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.integrations import finegrained_fp8

from attn_kernels_transformers import convert, patch

VOCAB, TOPK = 300, 8
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# With 16 heads, hardly a key scores exactly zero, so ties do not decide the choice.
INDEXER = {"index_topk": TOPK, "index_n_heads": 16, "index_head_dim": 16}
LATENT = {
    **INDEXER,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "mlp_layer_types": ["dense"] * 3,
}
SHARED = {"q_lora_rank": 24, "indexer_types": ["full", "shared", "full"]}
QWEN = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "indexer_n_heads": 16,
    "indexer_head_dim": 16,
    "indexer_budget": TOPK,
    "indexer_compress_ratio": 2,
    "hc_lowrank": 8,
    **{f"linear_{x}_head_dim": 8 for x in ("key", "value")},
    **{f"linear_num_{x}_heads": 2 for x in ("key", "value")},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
DSA = {
    "deepseek_v32": LATENT | {"q_lora_rank": 24},
    "glm_moe_dsa": LATENT | SHARED,
    "hy_v4": LATENT | SHARED,
    "mistral_large4": LATENT
    | {
        "num_hidden_layers": 4,
        "mlp_layer_types": ["dense"] * 4,
        "indexer_types": ["full", "shared", "full", "full"],
        "kv_source_layers": [0, 0, 2, 0],
        "no_rope_layers": [1, 1, 0, 1],
    },
    "glm5_next": LATENT
    | {
        "num_hidden_layers": 4,
        "mlp_layer_types": ["dense"] * 4,
        "layer_types": ["linear_attention", *["indexed_attention"] * 3],
        "indexer_types": ["full", "full", "shared", "full"],
        "q_lora_rank": 24,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "hc_sinkhorn_iters": 2,
    },
    "deepseek_v4": INDEXER
    | EXPERTS
    | {
        "layer_types": [f"{x}_attention" for x in ("compressed_sparse", "heavily_compressed") * 2],
        "num_hidden_layers": 4,
        "mlp_layer_types": ["moe"] * 4,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "index_topk": TOPK // 2,
        "sliding_window": 5,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 8,
        "n_routed_experts": 2,
        "hc_sinkhorn_iters": 2,
    },
    "qwen4": QWEN,
    "qwen4_moe": QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8},
}
LLAMAS = {
    name: {"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2}
    for name in ("llama", "qwen2", "qwen3", "mistral")
}
GROUPED = LLAMAS["llama"]
WINDOWED = GROUPED | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
OTHERS = {  # the further types that `convert` takes
    "qwen3_moe": GROUPED | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "mixtral": GROUPED | {"num_local_experts": 2},
    "phi3": GROUPED | {"partial_rotary_factor": 0.5},
    "olmo2": GROUPED,
    "granite": GROUPED | {"attention_multiplier": 0.1},
    "smollm3": GROUPED | {"no_rope_layers": [1, 0]},
    "gemma3_text": WINDOWED | {"query_pre_attn_scalar": 7},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": GROUPED
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}},
    "llava": GROUPED | {"model_type": "llama"},
    "qwen2_5_vl": GROUPED
    | {"hidden_size": 64, "rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}},
}
OTHERS["qwen3_5"] = OTHERS["qwen3_5_text"]
METHODS = {
    "dsa": {"topk": TOPK, "index_n_heads": 16},
    "deltaformer": {},
    "hash": {"num_buckets": 4},
    "drop": {"sparsity": 0.3},
}
VISION = {  # these have no class for text alone
    "mistral_large4": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "glm5_next": {"hidden_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48},
    "qwen3_5": {"hidden_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48},
    "qwen2_5_vl": {"hidden_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
    "llava": {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
}


def build(model_type, **changes):
    fields = copy.deepcopy(COMMON | (DSA | LLAMAS | OTHERS)[model_type] | changes)
    auto = transformers.AutoModelForCausalLM
    if model_type in VISION:
        fields = {
            "text_config": fields,
            "vision_config": VISION[model_type] | {"intermediate_size": 8},
        }
        auto = transformers.AutoModelForImageTextToText
    name = f"{model_type}_text" if model_type.startswith("qwen4") else model_type
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **fields)
        model = auto.from_config(config, attn_implementation="eager")
        for name, weight in model.named_parameters():
            if "self_attn" in name and weight.std() == 0:  # or a sink or scale could be ignored
                weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


_built = cache(build)


def stock_model(model_type):
    return copy.deepcopy(_built(model_type))


def tokenizer():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB)}, "2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def corpus(tokens=3000):
    """Text for `tokenizer`, which would split a word at a 0 or a 1."""
    words = [word for word in map(str, range(3, VOCAB)) if not {"0", "1"} & set(word)]
    return " ".join(random.Random(0).choices(words, k=tokens))


def first_window():
    """All that a warm-up with two held-out windows trains on, in `corpus(192)`."""
    return torch.tensor([tokenizer()(corpus(64)).input_ids])


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm().clamp(min=1e-20)).item()


def text(batch, tokens):
    """No token is repeated, because two equal keys would tie."""
    return 1 + torch.randperm(VOCAB - 1)[: batch * tokens].view(batch, tokens)


def padded(tokens=30):
    """Rows that are padded at the start, at the end, and in the middle."""
    mask = torch.ones(3, tokens, dtype=torch.long)
    mask[0, :7] = mask[1, tokens - 8 :] = mask[2, 9:12] = 0
    return {"input_ids": text(3, tokens), "attention_mask": mask}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def train_step(model, input_ids, **inputs):
    """The output and the gradients. Padding neither predicts nor is predicted."""
    kept = inputs.get("attention_mask", torch.ones_like(input_ids)) != 0
    labels = input_ids.masked_fill(~(kept & kept.roll(1, 1)), -100)
    output = model.train()(input_ids, labels=labels, use_cache=False, **inputs)
    return output, gradients(model, output.loss)


def of_indexers(named):
    return {name: x for name, x in named.items() if "indexer" in name}


def converted(method, model_type="llama", **options):
    """A converted model whose β, if it has one, is no longer zero."""
    model = convert(stock_model(model_type), method, **METHODS[method] | options)
    for name, weight in model.named_parameters():
        if "b_proj" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def ours(name):
    """A patched model of a type, or a Llama converted to a method."""
    return converted(name) if name in METHODS else patch(stock_model(name))


def with_static_fp8(model_type, activation_scale, monkeypatch):
    """Two stock models with the same weights. The second's `kv_b_proj` rounds its input to FP8."""

    def product(x, weight, weight_scale, block_size, bias, scale, *options):
        rounded = (x / scale).clamp(-448, 448).to(weight.dtype).float() * scale
        return rounded @ (weight.float() * weight_scale).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", product)
    stock, model = stock_model(model_type), stock_model(model_type)
    for key, plain in stock.named_modules():
        if key.endswith("kv_b_proj"):
            sizes = plain.in_features, plain.out_features
            layer = finegrained_fp8.FP8Linear(*sizes, activation_scheme="static")
            layer.requires_grad_(False).activation_scale.fill_(activation_scale)
            plain.weight.data.copy_(layer.weight.copy_(plain.weight.detach()))
            model.set_submodule(key, layer)
    return stock, model


def each(*names):
    return pytest.mark.parametrize("name", names)


def packable(model_type):
    """The stock linear layers need kernels of their own to keep packed sequences apart."""
    if "linear_attention" not in (kinds := DSA[model_type].get("layer_types", [])):
        return stock_model(model_type)
    return build(model_type, layer_types=["indexed_attention"] * len(kinds))
