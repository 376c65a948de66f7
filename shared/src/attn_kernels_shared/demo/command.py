"""The demo's command line: train one method and sample from it, or train all and compare them."""

import argparse
import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..figures import markdown_table, plot_curves
from .corpus import TextError, load_text
from .model import LanguageModel, Method
from .training import Plan, Run, autocast, train
from .world import World, join_world

PLANS = {
    "cuda": Plan(4, 256, 512, 16, 1000, dropout=0.2, learning_rate=2e-3, autocast=torch.bfloat16),
    "cpu": Plan(2, 96, 128, 12, 700, dropout=0.0, learning_rate=6e-3),
}
MAX_EPOCHS = 25  # past this a short text is only memorised

Methods = Mapping[str, tuple[Method, Method]]
"""By name: a method on its kernels, and the same on its dense definition."""


def make_parser(names: list[str]) -> argparse.ArgumentParser:
    """The options, with the first of `names` as the default method."""
    parser = argparse.ArgumentParser(description="Train a byte-level language model.")
    parser.add_argument("--method", choices=[*names, "all"], default=names[0])
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", help="of FILE (default: detected)")
    parser.add_argument("--steps", type=int, help="default: up to about a minute's worth")
    parser.add_argument(
        "--compare", action="store_true", help="train on the dense reference too, and print both"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: in build/")
    return parser


def split_text(text: bytes, device: str) -> list[Tensor]:
    """The bytes to train on, and the last tenth, which is held out."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    return list(data.tensor_split([len(data) * 9 // 10]))


def _plan_for(data: Tensor, held_out: Tensor, steps: int | None, world: World) -> Plan:
    plan = PLANS[world.device]
    batch = math.ceil(plan.batch / world.size) * world.size
    context = min(plan.context, len(held_out) - 1)
    enough = math.ceil(MAX_EPOCHS * len(data) / (batch * context))
    return replace(
        plan, batch=batch, context=context, steps=steps or min(plan.steps, max(enough, 50))
    )


def _sample(model: LanguageModel, held_out: Tensor, plan: Plan) -> str:
    # Start from the stretch with the most letters: one inside a table continues as whitespace.
    stretches = held_out.unfold(0, plan.context // 4, plan.context // 4)
    prompt = stretches[(stretches >= ord("a")).sum(1).argmax()][None].long()
    with autocast(held_out, plan):
        tokens = model.eval().generate(prompt, plan.context - prompt.shape[1])
    text = bytes(tokens[0].tolist()).decode(errors="replace")
    printable = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return printable.encode(encoding, "replace").decode(encoding)


def _describe(run: Run, steps: int) -> str:
    lines = [
        f"Held-out loss: {run.curve[steps]:.3f} nats per byte (guessing gives 5.545)",
        f"Speed: {run.tokens_a_second:,.0f} tokens a second",
    ]
    for name, values in run.measures.items():
        lines.append(f"{name}, by step: " + ", ".join(f"{s}: {x:.1%}" for s, x in values.items()))
    return "\n".join(lines)


def _compare_methods(runs: dict[str, Run], steps: int, path: Path) -> None:
    rows = [
        {
            "case": name,
            "held-out loss": f"{run.curve[steps]:.3f}",
            "tokens a second": f"{run.tokens_a_second:,.0f}",
            "peak MiB": run.peak_mib,
        }
        for name, run in runs.items()
    ]
    print(markdown_table(rows).replace("case", "method", 1))
    curves = [
        {"case": step, "implementation": name, "held-out loss": loss}
        for name, run in runs.items()
        for step, loss in run.curve.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    plot_curves({"step": curves}, "held-out loss", "Nats per byte", path)
    print(f"Wrote {path}")


def run_demo(methods: Methods, args: argparse.Namespace) -> None:
    """Do what the options of `make_parser` say. It runs under `torchrun` as it is."""
    if args.steps is not None and args.steps < 1:
        sys.exit(f"error: --steps must be at least 1, got {args.steps}")
    try:
        text, source = load_text(args.text, args.encoding)
    except TextError as error:
        sys.exit(f"error: {error}")

    with join_world() as world:
        data, held_out = split_text(text, world.device)
        plan, runs = _plan_for(data, held_out, args.steps, world), {}
        world.print(f"Text: {source}, {len(text):,} bytes, the last tenth held out")
        if data.is_cuda:
            world.print(f"Running the GPU kernels on {torch.cuda.get_device_name()}, in bf16")
        else:
            world.print("No GPU found: running a smaller model on the CPU path")
        for name in methods if args.method == "all" else [args.method]:
            ours, reference = methods[name]
            run = runs[name] = train(name, ours, data, held_out, plan, world)
            world.print(_describe(run, plan.steps))
            if args.compare:
                curve = train("reference", reference, data, held_out, plan, world).curve
                world.print(f"{'step':>6} {'ours':>7} {'reference':>10}")
                for step, loss in run.curve.items():
                    world.print(f"{step:6} {loss:7.3f} {curve[step]:10.3f}")
        if world.rank == 0 and args.method == "all":
            _compare_methods(runs, plan.steps, args.plot or Path("build", "demo.png"))
        elif world.rank == 0:
            how = "" if run.model.mixers[0].new_cache() is None else ", generated through the cache"
            print(f"Sample{how}:\n{_sample(run.model, held_out, plan)}")
