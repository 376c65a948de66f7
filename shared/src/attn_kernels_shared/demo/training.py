"""Train a `LanguageModel` on bytes, and measure it."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from ..runtime.card import peak_mib
from .model import LanguageModel, Method
from .world import World

HEADS, CHECKPOINTS = 4, 5


@dataclass(frozen=True)
class Plan:
    layers: int
    width: int
    context: int
    batch: int  # sequences a step, over all processes
    steps: int
    dropout: float
    learning_rate: float
    autocast: torch.dtype | None = None  # fp16 brings a gradient scaler with it


@dataclass
class Run:
    model: LanguageModel
    peak_mib: float  # of a forward and backward, beyond the weights
    tokens_a_second: float = 0.0
    curve: dict[int, float] = field(default_factory=dict)  # held-out loss, by step
    measures: dict[str, dict[int, float]] = field(default_factory=dict)  # the mixers' own


def autocast(data: Tensor, plan: Plan) -> torch.autocast:
    return torch.autocast(data.device.type, plan.autocast, enabled=plan.autocast is not None)


def losses(model: nn.Module, windows: Tensor, plan: Plan) -> tuple[Tensor, Tensor | float]:
    """The loss of predicting each window's next bytes, in nats a byte, and the mixers' own."""
    with autocast(windows, plan):
        logits, own_loss = model(windows[:, :-1].long())
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long()), own_loss


@torch.no_grad()
def _evaluate(run: Run, step: int, data: Tensor, plan: Plan) -> None:
    """Record the means over up to 128 windows spread through `data`."""
    windows = data.unfold(0, plan.context + 1, plan.context)
    windows, run.curve[step] = windows[:: math.ceil(len(windows) / 128)], 0.0
    run.model.eval()
    for part in windows.split(plan.batch):
        share = len(part) / len(windows)
        run.curve[step] += share * losses(run.model, part, plan)[0].item()
        for mixer in run.model.mixers:
            for name, value in mixer.measures.items():
                means = run.measures.setdefault(name, {})
                means[step] = means.get(step, 0) + share * value.item() / plan.layers
    run.model.train()


def _peak_mib_on_cpu(call: Callable[[], object]) -> float:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 2**20


def train(
    name: str, method: Method, data: Tensor, held_out: Tensor, plan: Plan, world: World
) -> Run:
    """Train from a fixed seed. The batches are the same for any number of processes."""
    torch.manual_seed(0)
    mixers = [method(plan.width, HEADS, plan.context) for _ in range(plan.layers)]
    model = LanguageModel(mixers, plan.width, plan.dropout).to(world.device)
    torch.manual_seed(1 + world.rank)  # for dropout, and for masks and hashes drawn at random
    windows = data.unfold(0, plan.context + 1, 1)
    seeded = torch.Generator().manual_seed(0)
    starts = torch.randint(len(windows), (plan.steps, plan.batch), generator=seeded)
    starts = starts[:, world.rank :: world.size].to(world.device)

    def rehearse() -> None:
        loss, own_loss = losses(model, windows[starts[0]], plan)
        (loss + own_loss).backward()
        model.zero_grad()

    rehearse()  # compiles the kernels, off the clock
    run = Run(model, (peak_mib if data.is_cuda else _peak_mib_on_cpu)(rehearse))
    replica, scaler = (
        world.replicate(model),
        torch.GradScaler(world.device, enabled=plan.autocast == torch.float16),
    )
    optimizer = torch.optim.AdamW(model.parameters(), plan.learning_rate, (0.9, 0.95), fused=True)
    checkpoints = {math.ceil(plan.steps * (i + 1) / CHECKPOINTS) for i in range(CHECKPOINTS)}
    seconds, resumed = 0.0, time.perf_counter()

    for step in (bar := trange(plan.steps, desc=name, unit="step", disable=world.rank > 0)):
        for mixer in mixers:
            mixer.progress = step / plan.steps
        rate = min((step + 1) / 30, 1) * (1 - step / plan.steps)
        optimizer.param_groups[0]["lr"] = plan.learning_rate * rate
        optimizer.zero_grad()
        loss, own_loss = losses(replica, windows[starts[step]], plan)
        scaler.scale(loss + own_loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if step % 20 == 0 or step + 1 in checkpoints:
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)  # also waits for the GPU
        if step + 1 in checkpoints:
            seconds += time.perf_counter() - resumed
            _evaluate(run, step + 1, held_out, plan)
            resumed = time.perf_counter()
    run.tokens_a_second = plan.steps * plan.batch * plan.context / seconds
    return run
