"""Fine-tune a transformers DSA model on our kernels, save it, and load it into the stock class."""

import argparse
import sys
from pathlib import Path

import checkout  # noqa: F401
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from attn_kernels_shared.demo.corpus import TextError, load_text
from attn_kernels_shared.dev.tiny_models import tiny_config
from attn_kernels_transformers import patch

MODEL_TYPES = ("glm_moe_dsa", "deepseek_v32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default=MODEL_TYPES[0],
        help=f"a checkpoint with a tokenizer, or a tiny random {' or '.join(MODEL_TYPES)}",
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, help="default: 3e-3 if tiny, else 1e-5")
    parser.add_argument("--save", type=Path, default=Path("build/dsa-model"), metavar="FOLDER")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    try:
        text, _ = load_text(args.text)
    except TextError as error:
        sys.exit(f"error: {error}")

    torch.manual_seed(0)
    if args.model in MODEL_TYPES:
        model = AutoModelForCausalLM.from_config(tiny_config(args.model, topk=32, layers=2))
        tokens, rate = list(text), 3e-3
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokens, rate = tokenizer(text.decode()).input_ids, 1e-5
        tokenizer.save_pretrained(args.save)
    if not 1 < args.context <= len(tokens):
        sys.exit(f"error: --context must be from 2 to the text's {len(tokens)} tokens")
    windows = torch.tensor(tokens, device=device).unfold(0, args.context, 1)
    autocast = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")

    patch(model).to(device).train()
    # transformers renamed this between 5.17 and 5.27.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate or rate)
    for step in range(args.steps):
        batch = windows[torch.randint(len(windows), (4,))]
        with autocast:
            output = model(batch, labels=batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {output.loss:.3f}, indexers {output.indexer_loss:.3f}")

    model.save_pretrained(args.save)
    stock = AutoModelForCausalLM.from_pretrained(args.save).to(device)
    with torch.no_grad(), autocast:
        ours, theirs = (x.eval()(windows[:1]).logits.float() for x in (model, stock))
    print(f"Saved to {args.save}, and loaded into the stock {type(stock).__name__}")
    print(f"Relative difference of their logits: {(ours - theirs).norm() / theirs.norm():.1e}")


if __name__ == "__main__":
    main()
