"""The demo with every method, and whether each learns as its dense definition does."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from methods import METHODS

from attn_kernels_shared.demo import command, corpus, training
from attn_kernels_shared.demo.world import World
from mosaic_kernels import MosaicAttention, MosaicConfig
from mosaic_kernels.testing import mixture_by_definition

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def curves(name, plan, device):
    texts = command.split_text(corpus.load_text(None)[0], device)
    runs = [training.train(name, method, *texts, plan, World(device)) for method in METHODS[name]]
    return runs[0], *(list(run.curve.values()) for run in runs)


@pytest.mark.parametrize("name", METHODS)
def test_the_cpu_path_trains_as_the_definition_does(name):
    _, ours, definition = curves(name, training.Plan(1, 64, 32, 4, 20, 0.1, 6e-3), "cpu")
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(definition, rel=1e-3)


@pytest.mark.gpu
@HALVES
@pytest.mark.parametrize("name", [name for name in METHODS if name != "dense"])
def test_the_kernels_converge_as_the_definition_does(name, half):
    plan = replace(command.PLANS["cuda"], layers=2, steps=300, autocast=half)
    run, ours, definition = curves(name, plan, "cuda")
    print(name, half, ours, definition, run.measures)
    assert ours[-1] < min(ours[0] - 0.2, 2.4)
    assert ours == pytest.approx(definition, rel=0.02)
    for recall in run.measures.values():
        assert recall[300] > 0.6  # choosing at random gives 0.38


class MosaicByDefinition(MosaicAttention):
    def forward(self, x):
        q, k, v = self.project(x)
        logits = self.to_strategy_combine_mlp(x).unflatten(-1, (-1, 3))
        weights = logits.float().softmax(-1).permute(3, 1, 0, 2)[..., None]
        sizes = self.block_attn_size, self.sparse_block_size, self.sparse_block_count
        out = mixture_by_definition([q.detach(), k.detach()], *sizes)(q, k, v, weights)
        return self.to_o(out.transpose(0, 1).flatten(2))


def denoising_curve(kind, half):
    """Each run of 32 tokens is one vector under noise, which attention can average away."""
    torch.manual_seed(0)
    layer = kind(MosaicConfig(256, 4, 2, 1, True, 100, 128, 128, 2), False).cuda()
    for rope in (layer.q_rope, layer.k_rope):
        rope.initialize_rope(torch.linspace(-90, 90, 2048).view(1024, 2))
    optimizer, losses = torch.optim.AdamW(layer.parameters(), 1e-3), []
    scaler = torch.GradScaler(enabled=half == torch.float16)
    for _ in range(300):
        clean = torch.randn(32, 8, 256, device="cuda").repeat_interleave(32, 0)
        with torch.autocast("cuda", half):
            loss = F.mse_loss(layer(clean + torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses).view(6, 50).mean(1).tolist()


@pytest.mark.gpu
@HALVES
def test_mosaic_converges_as_the_definition_does(half):
    ours, definition = (denoising_curve(x, half) for x in (MosaicAttention, MosaicByDefinition))
    print("mosaic", half, ours, definition)
    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(definition, rel=0.02)


def test_all_methods_give_one_table_and_a_plot(run_on_cpu, tmp_path):
    (tmp_path / "text").write_bytes(Path(__file__).read_bytes())
    output = run_on_cpu(
        Path(__file__).parents[1] / "examples/demo.py", "--method=all", "--steps=2", "--text=text"
    )
    assert "| method | held-out loss | tokens a second | peak MiB |" in output
    assert re.findall(r"^\| (\w+) \| \d\.\d+ \| [\d,]+ \| [\d.]+ \|$", output, re.M) == list(
        METHODS
    )
    assert "recall of the attention mass" in output
    assert (tmp_path / "build/demo.png").stat().st_size > 5000
