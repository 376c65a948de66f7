"""Add DSA to a pretrained Llama, warm up its indexers, and see what an eighth of the keys costs."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from attn_kernels_shared.demo.corpus import TextError, load_text
from attn_kernels_transformers import convert, indexer_parameters, patch

SINKS = 4  # the first tokens, which a sliding window keeps


@torch.no_grad()
def perplexity(model: Any, windows: Tensor, mask: Tensor | None = None) -> float:
    model.eval()
    losses = [model(x, mask, labels=x, use_cache=False).loss for x in windows.split(1)]
    return torch.stack(losses).mean().exp().item()


def window_with_sinks(context: int, budget: int, device: str) -> Tensor:
    key = torch.arange(context, device=device)
    age = key[:, None] - key
    return ((age >= 0) & ((age < budget - SINKS) | (key < SINKS)))[None, None]


def warm_up(model: Any, tokens: Tensor, args: argparse.Namespace) -> None:
    """Train the indexers alone, to imitate the dense attention of the frozen model."""
    patch(model, stage="warmup").train().requires_grad_(False)
    indexers = [weight.requires_grad_() for weight in indexer_parameters(model)]
    optimizer = torch.optim.AdamW(indexers, args.learning_rate, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    windows, start = tokens.unfold(0, args.context, 1), time.perf_counter()
    for step in range(args.steps):
        batch = windows[torch.randint(len(windows), (1,))]
        loss = model(batch, logits_to_keep=1).indexer_loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0 or step == args.steps - 1:
            seconds = time.perf_counter() - start
            print(
                f"step {step}: the indexers' loss is {loss:.2f}, after {seconds:.0f} s", flush=True
            )
    patch(model, stage="sparse")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", help="the text's. By default it is detected")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--held-out", type=int, default=24, help="windows, from the text's end")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    if args.context // 8 <= SINKS or min(args.steps, args.held_out) < 1:
        parser.error(f"--context must be at least {8 * SINKS + 8}; --steps and --held-out, 1")
    return args


def main() -> None:
    args, device = parse(), "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text, _ = load_text(args.text, args.encoding)
    except TextError as error:
        sys.exit(f"error: {error}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text.decode(), verbose=False).input_ids, device=device)
    kept_back, topk = args.held_out * args.context, args.context // 8
    if len(tokens) < kept_back + args.context:
        sys.exit(
            f"error: the text has {len(tokens)} tokens, and needs {kept_back + args.context}. "
            "Lower --held-out or --context"
        )
    training, held_out = tokens[:-kept_back], tokens[-kept_back:].view(-1, args.context)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    # Its cache would keep the indexers' first weights.
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
        rows = {"Dense": perplexity(model, held_out)}
        mask = window_with_sinks(args.context, topk, device)
        rows[f"Sliding window with {SINKS} sinks"] = perplexity(model, held_out, mask)
        convert(model, "dsa", topk=topk)
        rows["DSA, untrained indexer"] = perplexity(model, held_out)
        warm_up(model, training, args)
        rows["DSA, trained indexer"] = perplexity(model, held_out)

    print("\n| Attention | Keys a query | Held-out perplexity |\n| --- | --- | --- |")
    for name, value in rows.items():
        print(f"| {name} | {args.context if name == 'Dense' else topk} | {value:.2f} |")
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
