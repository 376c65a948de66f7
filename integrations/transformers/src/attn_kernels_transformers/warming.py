"""`warm_up`: teaching new indexers to imitate the dense attention of the frozen model.

Ordinary text seldom makes a head look far back, so an indexer that is trained on it alone learns to
look nearby, and the model loses its recall. The training windows therefore repeat spans.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange

from .decoder import decoder_of
from .evaluation import Benchmark, Comparison, dsa_plan, running
from .patching import indexer_parameters
from .refusals import check_counts
from .texts import Dataset, opening, read_tokens

_SPAN = 6, 20  # the least and the most tokens that are repeated at once
_TOKENS_PER_REPEAT = 64
_REACH = 4  # positions stretch to this many times the context


def _window(tokens: Tensor, context: int, tokenizer: Any, draw: random.Random) -> Tensor:
    """A piece of the text. In three of four, some spans stand twice."""

    def piece(length: int) -> Tensor:
        start = draw.randint(0, len(tokens) - length)
        return tokens[start : start + length]

    window = torch.cat([tokens.new_tensor(opening(tokenizer)), piece(context)])[:context]
    for _ in range(max(1, context // _TOKENS_PER_REPEAT) if draw.random() < 0.75 else 0):
        length = min(draw.randint(*_SPAN), context // 4)
        first = draw.randint(1, context - 2 * length)
        second = draw.randint(first + length, context - length)
        # What the model cannot predict, it must copy. Low ids are the common tokens.
        noise = tokens.new_tensor([int(len(tokenizer) ** draw.random()) for _ in range(length)])
        span = draw.choice([noise, piece(length), window[first : first + length].clone()])
        window[first : first + length] = window[second : second + length] = span
    return window


def _positions(context: int, limit: int, draw: random.Random) -> Tensor:
    """In half of the windows they skip ahead once, so the indexers meet longer distances too."""
    positions = torch.arange(context, device="cpu")
    if draw.random() < 0.5:
        room = max(0, min(_REACH * context, limit) - context)
        positions[draw.randrange(1, context) :] += draw.randint(0, room)
    return positions


def _train(
    model: Any, batches: Callable[[], tuple[Tensor, Tensor]], steps: int, learning_rate: float
) -> None:
    decoder, weights = decoder_of(model), indexer_parameters(model)
    in_fp32 = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    optimizer = torch.optim.AdamW(in_fp32, learning_rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step / steps)
    )
    for _ in (progress := trange(steps, desc="Warming up")):
        ids, positions = (x.to(model.device) for x in batches())
        # Under a mask, a skip in the positions does not start a new sequence.
        loss = decoder(ids, torch.ones_like(ids), positions, use_cache=False).indexer_loss
        grads = torch.autograd.grad(loss, weights, allow_unused=True)
        for copy, grad in zip(in_fp32, grads, strict=True):
            copy.grad = None if grad is None else grad.float()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            for weight, copy in zip(weights, in_fp32, strict=True):
                weight.copy_(copy)
        progress.set_postfix(indexer_loss=f"{loss.item():.2f}", refresh=False)


def warm_up(
    model: Any,
    dataset: Dataset,
    tokenizer: Any,
    *,
    eval_dataset: Dataset | None = None,
    context: int | None = None,
    steps: int = 1000,
    batch_size: int = 1,
    learning_rate: float | None = None,
    windows: int = 24,
    repeats: int = 4,
    seed: int = 0,
) -> Comparison:
    """Train the indexers of a model converted to DSA, and print what sparse attention then costs.

    It runs in one process. No other weight changes, and the model is left in the sparse stage.

    Args:
        model: A language model that is converted to DSA.
        dataset: A string, or an iterable of strings or of rows with a "text", such as a split from
            `datasets`. Only as much is read as the steps can use.
        tokenizer: The model's.
        eval_dataset: Held-out text. By default it is cut from the end of what is read.
        context: The tokens in a window. The default is 8 times the model's `topk`.
        steps, batch_size: The optimiser's steps, and the windows in each.
        learning_rate: AdamW's at its peak. The default is 3.5 / `hidden_size`, up to 0.01.
        windows, repeats: As for `compare_with_dense`.
        seed: Chooses the training windows.

    Returns:
        The perplexity and recall, beside those with dense attention.

    Raises:
        ValueError: For another model, too little text, or a context too short for a prompt.
        TypeError: For a row that has no text.
    """
    plan = dsa_plan(model)
    context = 8 * plan.covered if context is None else context
    check_counts(context=context, steps=steps, batch_size=batch_size)
    check_counts(windows=windows, repeats=repeats)
    kept_back = windows * context if eval_dataset is None else 0
    tokens = read_tokens(dataset, tokenizer, steps * batch_size * context + kept_back)
    if len(tokens) < kept_back + context:
        raise ValueError(
            f"dataset has {len(tokens)} tokens, and needs {kept_back + context}. Give more text, "
            "or lower context or windows"
        )
    training, held_out = tokens.tensor_split([len(tokens) - kept_back])
    if eval_dataset is not None:
        held_out = read_tokens(eval_dataset, tokenizer, windows * context)
    benchmark, draw = Benchmark(tokenizer, held_out, context, repeats), random.Random(seed)
    limit = getattr(plan.config, "max_position_embeddings", context)

    def batches() -> tuple[Tensor, Tensor]:
        ids = [_window(training, context, tokenizer, draw) for _ in range(batch_size)]
        return torch.stack(ids), torch.stack([_positions(context, limit, draw) for _ in ids])

    rate = min(0.01, 3.5 / plan.config.hidden_size) if learning_rate is None else learning_rate
    trained = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        model.requires_grad_(False)
        for weight in indexer_parameters(model):
            weight.requires_grad_()
        with running(model, "warmup", training=True), torch.enable_grad():
            _train(model, batches, steps, rate)
    finally:
        for weight, flag in trained.items():
            weight.requires_grad_(flag)
    plan.train_indexers("sparse", plan.indexer_loss_weight)
    print(comparison := benchmark.compare(model))
    return comparison
