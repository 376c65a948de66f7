"""Converting a real pretrained model, which is downloaded by name."""

import copy

import pytest
import torch
from tiny import error
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from attn_kernels_transformers import convert

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@torch.no_grad()
def test_converting_leaves_logits_and_text_unchanged(tmp_path):
    try:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError as failure:
        pytest.skip(f"cannot download {NAME}: {failure}")
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    greedy = {"max_new_tokens": 10, "do_sample": False}
    logits, tokens = stock(**inputs).logits, stock.generate(**inputs, **greedy)
    assert "Paris" in tokenizer.decode(tokens[0])
    for method, options in (("deltaformer", {}), ("dsa", {"topk": 64})):
        model = convert(copy.deepcopy(stock), method, **options)
        assert error(model(**inputs).logits, logits) < 1e-5
        assert torch.equal(model.generate(**inputs, **greedy), tokens)

    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    chat = pipeline("text-generation", str(tmp_path), device="cpu")
    assert type(chat.model) is type(model)
    assert "Paris" in chat(QUESTION, **greedy)[0]["generated_text"][-1]["content"]
