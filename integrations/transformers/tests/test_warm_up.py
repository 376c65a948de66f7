"""`warm_up` and `compare_with_dense`."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from tiny import converted, corpus, each, first_window, stock_model, tokenizer

from attn_kernels_transformers import compare_with_dense, convert, patch, warm_up
from attn_kernels_transformers.evaluation import Benchmark
from attn_kernels_transformers.texts import read_tokens
from attn_kernels_transformers.warming import _window

SHORT = {"steps": 2, "windows": 2, "repeats": 1}


@each("llama", "gpt_oss", "llava")
def test_it_trains_the_indexers_alone_and_reports(name, capsys):
    model, tokens = patch(converted("dsa", name), stage="warmup"), first_window()
    before, first_loss = copy.deepcopy(model.state_dict()), model.train()(tokens).indexer_loss
    model.eval().lm_head.requires_grad_(False)
    result = warm_up(model, corpus(192), tokenizer(), **SHORT | {"steps": 40})
    assert (result.context, result.topk) == (64, 8)
    assert f"| DSA | 8 | {result.sparse.perplexity:.2f} |" in capsys.readouterr().out
    for key, weight in model.named_parameters():
        assert torch.equal(weight, before[key]) != ("indexer" in key), key
        assert (weight.grad, weight.requires_grad) == (None, "lm_head" not in key)
    assert not any(module.training for module in model.modules())
    assert model.config.get_text_config().attn_kernels["options"]["stage"] == "sparse"
    assert patch(model, stage="warmup").train()(tokens).indexer_loss < 0.8 * first_loss


def test_the_dense_figure_is_the_stock_models():
    tokens = torch.tensor(tokenizer()(corpus(128)).input_ids).view(2, 64)
    result = compare_with_dense(converted("dsa"), corpus(128), tokenizer(), context=64, repeats=1)
    for scores, model in (result.dense, stock_model("llama")), (result.sparse, converted("dsa")):
        assert scores.perplexity == pytest.approx(model(tokens, labels=tokens).loss.exp().item())
    assert result.dense.perplexity != pytest.approx(result.sparse.perplexity)


def test_a_dataset_may_be_text_rows_or_a_stream():
    def read(dataset):
        return read_tokens(dataset, tokenizer(), 5).tolist()

    assert read("\ufeff5 6\r\n7") == [5, 6, 7]
    assert read(["5 6", "7"]) == read([{"text": "5 6"}, {"text": "7"}]) == [5, 6, 1, 7]
    assert read(itertools.repeat("5 6")) == [5, 6, 1, 5, 6]


def test_most_training_windows_repeat_a_span():
    draw, tokens, words = random.Random(0), torch.arange(1000, 3000), tokenizer()
    windows = [_window(tokens, 128, words, draw).unfold(0, 5, 1) for _ in range(100)]
    assert 60 < sum(len(x.unique(dim=0)) < len(x) for x in windows) < 90


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": corpus(100)}, "dataset has 100 tokens, and needs 192"),
        ({"eval_dataset": corpus(10)}, "held-out text has 10 tokens"),
        ({"dataset": [{"content": "5"}]}, "the fields .'content'"),
        ({"dataset": {"train": ["5"]}}, "one split"),
        ({"context": 8}, "context must be at least"),
        ({"steps": 0}, "steps must be an integer of at least 1"),
    ],
)
def test_bad_input_is_refused_before_training(changes, message):
    model = converted("dsa")
    with pytest.raises((TypeError, ValueError), match=message):
        warm_up(model, tokenizer=tokenizer(), **{"dataset": corpus()} | SHORT | changes)
    torch.testing.assert_close(model.state_dict(), converted("dsa").state_dict())


def test_models_that_it_refuses():
    with pytest.raises(ValueError, match="must be converted to DSA"):
        warm_up(converted("deltaformer"), corpus(), tokenizer())
    with pytest.raises(ValueError, match="language-model head, got LlamaModel"):
        warm_up(convert(stock_model("llama").model, "dsa", topk=8), corpus(), tokenizer())


def test_a_prompt_holds_its_answer_at_its_depth():
    try:
        words = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as failure:
        pytest.skip(f"cannot download the tokenizer: {failure}")
    filler = read_tokens("the sky is blue and " * 200, words, 512)
    for depth, prompts in Benchmark(words, filler, 512, 1).prompts.items():
        for tokens, length in prompts:
            assert len(tokens) == 512
            prompt, answer = words.decode(tokens[:-length]), words.decode(tokens[-length:])
            fact = prompt[prompt.rindex("\n") :] + answer
            assert prompt.index(fact) / len(prompt) == pytest.approx(depth, abs=0.07)
