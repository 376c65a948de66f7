"""Train a byte-level language model with DeltaFormerAttention, then sample from it."""

import argparse
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from corpus import TextError, load_text
from model import LanguageModel, ReferenceAttention

from deltaformer_kernels import DeltaFormerAttention


@dataclass(frozen=True)
class Plan:
    layers: int
    width: int
    context: int
    batch: int
    steps: int
    dropout: float
    learning_rate: float


PLANS = {
    "cuda": Plan(4, 256, context=512, batch=16, steps=1000, dropout=0.2, learning_rate=2e-3),
    "cpu": Plan(2, 96, context=128, batch=12, steps=700, dropout=0.0, learning_rate=6e-3),
}
MAX_EPOCHS = 25  # past this a short text is only memorised
CHECKPOINTS = 5


def autocast(data: Tensor) -> torch.autocast:
    return torch.autocast(data.device.type, torch.bfloat16, enabled=data.is_cuda)


def loss_of(model: LanguageModel, windows: Tensor) -> Tensor:
    with autocast(windows):
        logits = model(windows[:, :-1].long())
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long())


@torch.no_grad()
def held_out_loss(model: LanguageModel, data: Tensor, plan: Plan) -> float:
    """The mean loss, in nats per byte, over up to 128 windows spread through `data`."""
    windows = data.unfold(0, plan.context + 1, plan.context)
    windows = windows[:: math.ceil(len(windows) / 128)]
    model.eval()
    total = sum(loss_of(model, part).item() * len(part) for part in windows.split(plan.batch))
    return total / len(windows)


def train(
    attention: type[DeltaFormerAttention], data: Tensor, held_out: Tensor, plan: Plan
) -> tuple[LanguageModel, dict[int, float], float]:
    """Return the model, its held-out loss at a few steps, and tokens a second once compiled."""
    torch.manual_seed(0)
    model = LanguageModel(attention, plan.layers, plan.width, plan.dropout).to(data.device)
    optimizer = torch.optim.AdamW(model.parameters(), plan.learning_rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1) * (1 - step / plan.steps)
    )
    windows = data.unfold(0, plan.context + 1, 1)
    loss_of(model, windows[: plan.batch]).backward()  # compiles the kernels, off the clock
    checkpoints = {math.ceil(plan.steps * (i + 1) / CHECKPOINTS) for i in range(CHECKPOINTS)}
    curve, seconds, resumed = {}, 0.0, time.perf_counter()

    for step in (bar := trange(1, plan.steps + 1, desc=attention.__name__, unit="step")):
        model.train()
        optimizer.zero_grad()
        loss = loss_of(
            model, windows[torch.randint(len(windows), [plan.batch], device=data.device)]
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 20 == 0 or step in checkpoints:
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # also waits for the GPU
        if step in checkpoints:
            seconds += time.perf_counter() - resumed
            curve[step] = held_out_loss(model, held_out, plan)
            resumed = time.perf_counter()
    return model, curve, plan.steps * plan.batch * plan.context / seconds


def sample(model: LanguageModel, held_out: Tensor, plan: Plan) -> str:
    # Start from the stretch with the most letters: one inside a table continues as whitespace.
    stretches = held_out.unfold(0, plan.context // 4, plan.context // 4)
    prompt = stretches[(stretches >= ord("a")).sum(1).argmax()][None].long()
    with autocast(held_out):
        tokens = model.eval().generate(prompt, plan.context - prompt.shape[1])
    text = bytes(tokens[0].tolist()).decode(errors="replace")
    printable = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return printable.encode(encoding, "replace").decode(encoding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", help="of FILE (default: detected)")
    parser.add_argument("--steps", type=int, help="default: up to about a minute's worth")
    parser.add_argument(
        "--compare", action="store_true", help="train on the dense reference too, and print both"
    )
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        sys.exit(f"error: --steps must be at least 1, got {args.steps}")
    try:
        text, source = load_text(args.text, args.encoding)
    except TextError as error:
        sys.exit(f"error: {error}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
    data, held_out = data.tensor_split([len(data) * 9 // 10])
    plan = replace(PLANS[device], context=min(PLANS[device].context, len(held_out) - 1))
    enough = math.ceil(MAX_EPOCHS * len(data) / (plan.batch * plan.context))
    plan = replace(plan, steps=args.steps or min(plan.steps, max(enough, 50)))

    print(f"Text: {source}, {len(text):,} bytes, the last tenth held out")
    if device == "cuda":
        print(f"Running the Triton kernels on {torch.cuda.get_device_name()}, in bf16")
    else:
        print("No GPU found: running a smaller model on the CPU path")
    model, curve, rate = train(DeltaFormerAttention, data, held_out, plan)
    print(f"Held-out loss: {curve[plan.steps]:.3f} nats per byte (guessing gives 5.545)")
    print(f"Speed: {rate:,.0f} tokens a second")
    if args.compare:
        _, reference_curve, _ = train(ReferenceAttention, data, held_out, plan)
        print(f"{'step':>6} {'ours':>7} {'reference':>10}")
        for step, loss in curve.items():
            print(f"{step:6} {loss:7.3f} {reference_curve[step]:10.3f}")
    print(f"Sample, generated through the cache:\n{sample(model, held_out, plan)}")


if __name__ == "__main__":
    main()
