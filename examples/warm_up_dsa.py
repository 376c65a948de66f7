"""Add DSA to a pretrained model, warm up its indexers, and see what an eighth of the keys costs."""

import argparse
import sys
from pathlib import Path

import checkout  # noqa: F401
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attn_kernels_shared.demo.corpus import TextError, load_text
from attn_kernels_transformers import Comparison, compare_with_dense, convert, patch, warm_up


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", help="the text's. By default it is detected")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--held-out", type=int, default=24, help="windows, from the text's end")
    parser.add_argument("--repeats", type=int, default=4, help="recall prompts of a kind and depth")
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="recall at longer contexts too")
    args = parser.parse_args()
    if args.plot and args.held_out < 5:
        parser.error("--plot needs --held-out of at least 5, for four times the context")
    return args


def plot(results: list[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=True):
        for name, scores, style in ("Dense", result.dense, "s--"), ("DSA", result.sparse, "o-"):
            panel.plot(*zip(*scores.recall_by_depth.items(), strict=True), style, label=name)
        title = f"{result.topk} of {result.context} keys"
        panel.set(title=title, xlabel="Depth of the fact (0 is the start)", ylim=(-0.05, 1.05))
    panels[0].set_ylabel("Recall")
    panels[0].legend()
    figure.savefig(path, dpi=120)


def run(args: argparse.Namespace) -> None:
    text, _ = load_text(args.text, args.encoding)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text.decode(), add_special_tokens=False, verbose=False).input_ids
    kept_back = args.held_out * args.context
    training, held_out = map(tokenizer.decode, (tokens[:-kept_back], tokens[-kept_back:]))

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    convert(model.to("cuda" if torch.cuda.is_available() else "cpu"), "dsa", topk=args.context // 8)
    sizes = {"windows": args.held_out, "repeats": args.repeats}
    recipe = {"context": args.context, "steps": args.steps, "learning_rate": args.learning_rate}
    results = [warm_up(model, training, tokenizer, eval_dataset=held_out, **recipe, **sizes)]
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    if args.plot:
        for context in 2 * args.context, 4 * args.context:
            patch(model, topk=context // 8)
            results.append(compare_with_dense(model, held_out, tokenizer, context=context, **sizes))
            print(f"\n{results[-1]}")
        plot(results, args.plot)


if __name__ == "__main__":
    try:
        run(parse())
    except (TextError, ValueError) as error:
        sys.exit(f"error: {error}")
