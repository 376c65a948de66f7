"""What DSA costs a converted model: its perplexity and recall beside the dense model's.

Perplexity hardly notices an indexer that only looks nearby. Recall does: a fact is hidden in a
text, and the model is asked for it at the end.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .decoder import decoder_of
from .refusals import check_counts
from .texts import Dataset, encode, opening, read_tokens

DEPTHS = 0.0, 0.2, 0.4, 0.6, 0.8  # where the fact stands, as a share of the text
_NAMES = "Anna", "Boris", "Chloe", "David", "Elena", "Farid", "Grace", "Hiro"
_KINDS = "code", "word", "lookup"


@dataclass
class Scores:
    """One model's results.

    Attributes:
        perplexity: On the held-out text.
        recall_by_depth: The share of exact answers, for each place of the fact in the text, from
            0 (its start) to 0.8.
    """

    perplexity: float
    recall_by_depth: dict[float, float]

    @property
    def recall(self) -> float:
        """The share of exact answers."""
        return sum(self.recall_by_depth.values()) / len(self.recall_by_depth)


@dataclass
class Comparison:
    """A model's `Scores` with dense attention, and with `topk` of `context` keys."""

    context: int
    topk: int
    dense: Scores
    sparse: Scores

    def __str__(self) -> str:
        rows = ["| Attention | Keys a query | Perplexity | Recall |", "| --- | --- | --- | --- |"]
        for name, keys, x in ("Dense", self.context, self.dense), ("DSA", self.topk, self.sparse):
            rows.append(f"| {name} | {keys} | {x.perplexity:.2f} | {x.recall:.0%} |")
        return "\n".join(rows)


def dsa_plan(model: Any) -> Any:
    """The plan of a language model that is converted to DSA."""
    plan = getattr(decoder_of(model), "attn_kernels", None)
    if getattr(plan, "name", None) != "dsa":
        raise ValueError('model must be converted to DSA: call convert(model, "dsa", topk=...)')
    if model.get_output_embeddings() is None:
        raise ValueError(f"model must have a language-model head, got {type(model).__name__}")
    return plan


@contextmanager
def running(model: Any, stage: str, training: bool) -> Iterator[None]:
    """Run in this stage and mode for a while, under autocast if the kernels need it."""
    plan, modes = dsa_plan(model), {module: module.training for module in model.modules()}
    before = plan.stage, plan.indexer_loss_weight
    casts = model.device.type == "cuda" and model.dtype == torch.float32
    plan.train_indexers(stage, 1.0)
    model.train(training)
    try:
        # Autocast's cache would keep the indexers' first weights.
        with torch.autocast(model.device.type, torch.bfloat16, casts, cache_enabled=False):
            yield
    finally:
        plan.train_indexers(*before)
        for module, mode in modes.items():
            module.training = mode


def _facts(kind: str, draw: random.Random) -> list[tuple[str, str]]:
    """Questions and their answers. The first is asked, and any others are there to mislead."""
    if kind == "code":
        return [("\nThe secret code is", f" {draw.randrange(10_000, 100_000)}")]
    if kind == "word":
        word = "".join(draw.choice("bdfklmnprstvz") + draw.choice("aeiou") for _ in range(3))
        return [("\nThe name of my cat is", f" {word.title()}")]
    names = draw.sample(_NAMES, 3)
    return [(f"\n{name} lives in room", f" {draw.randrange(100, 1000)}") for name in names]


def _prompt(
    tokenizer: Any, filler: list[int], kind: str, depth: float, draw: random.Random
) -> tuple[list[int], int]:
    """As many tokens as `filler` has, which end with the answer, and the answer's length."""
    facts = [[encode(tokenizer, x) for x in fact] for fact in _facts(kind, draw)]
    stop, start, (question, answer) = encode(tokenizer, ".\n"), opening(tokenizer), facts[0]
    statements = [[*asked, *answered, *stop] for asked, answered in facts]
    room = len(filler) - sum(map(len, [start, *statements, question, answer]))
    if room < 0:
        raise ValueError(f"context must be at least {len(filler) - room} to hold a recall prompt")
    places = [int(room * depth), *(draw.randint(0, room) for _ in facts[1:])]
    text = filler[:room]
    for place, statement in sorted(zip(places, statements, strict=True), reverse=True):
        text[place:place] = statement
    return [*start, *text, *question, *answer], len(answer)


class Benchmark:
    """Windows of held-out text, and prompts that hide a fact in them."""

    def __init__(self, tokenizer: Any, tokens: Tensor, context: int, repeats: int) -> None:
        if len(tokens) < context:
            raise ValueError(f"the held-out text has {len(tokens)} tokens, and needs {context}")
        texts, draw = tokens.unfold(0, context, context).tolist(), random.Random(0)
        self.windows = [[*opening(tokenizer), *text][:context] for text in texts]
        self.prompts = {
            depth: [
                _prompt(tokenizer, draw.choice(texts), x, depth, draw) for x in _KINDS * repeats
            ]
            for depth in DEPTHS
        }

    @torch.no_grad()
    def _scores(self, model: Any, progress: Any) -> Scores:
        def loss(tokens: list[int]) -> float:
            x = torch.tensor([tokens], device=model.device)
            progress.update()
            return float(model(x, labels=x, use_cache=False).loss)

        def answers(tokens: list[int], length: int) -> bool:
            """Whether greedy decoding would give the answer."""
            x = torch.tensor([tokens[:-1]], device=model.device)
            logits = model(x, use_cache=False, logits_to_keep=length).logits[0, -length:]
            progress.update()
            return logits.argmax(-1).tolist() == tokens[-length:]

        recall = {
            depth: sum(answers(*prompt) for prompt in prompts) / len(prompts)
            for depth, prompts in self.prompts.items()
        }
        return Scores(float(torch.tensor([*map(loss, self.windows)]).mean().exp()), recall)

    def compare(self, model: Any) -> Comparison:
        calls, scores = len(self.windows) + sum(map(len, self.prompts.values())), []
        with tqdm(desc="Evaluating", total=2 * calls, leave=False) as progress:
            for stage in "warmup", "sparse":  # the warm-up's attention is dense
                with running(model, stage, training=False):
                    scores.append(self._scores(model, progress))
        return Comparison(len(self.windows[0]), dsa_plan(model).covered, *scores)


def compare_with_dense(
    model: Any,
    dataset: Dataset,
    tokenizer: Any,
    *,
    context: int,
    windows: int = 24,
    repeats: int = 4,
) -> Comparison:
    """Measure the perplexity and recall of a model converted to DSA, beside dense attention's.

    Recall is the share of prompts whose hidden fact greedy decoding gives back exactly. There are
    three kinds of fact: a five-digit code, an invented name, and one of three people's room
    numbers. Each is hidden at five depths.

    Args:
        model: A language model that is converted to DSA. Its stage and mode are left as they are.
        dataset: Held-out text, as `warm_up` takes it.
        tokenizer: The model's.
        context: The tokens in each window and prompt.
        windows: Perplexity is measured on at most this many, from the dataset's start.
        repeats: The number of prompts of each kind at each depth.

    Raises:
        ValueError: For another model, too little text, or a context too short for a prompt.
    """
    dsa_plan(model)
    check_counts(context=context, windows=windows, repeats=repeats)
    tokens = read_tokens(dataset, tokenizer, windows * context)
    return Benchmark(tokenizer, tokens, context, repeats).compare(model)
