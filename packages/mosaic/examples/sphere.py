"""Learn to fill in masked parts of the Earth's land and sea, and draw what one query selects.

The field is the land mask of NOAA's GLOBE elevation model, on a HEALPix grid in nested order, where
a run of tokens is a patch of the sphere. Each sample turns the globe at random and hides patches.
"""

import argparse
import math
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from astropy import units
from astropy_healpix import HEALPix
from matplotlib.figure import Figure
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from mosaic_kernels import MosaicAttention, MosaicConfig, attn_topk, reference
from mosaic_kernels.demo import World, join_world


@dataclass(frozen=True)
class Plan:
    nside: int  # the grid has 12·nside² pixels
    config: MosaicConfig
    layers: int
    batch: int
    steps: int


PLANS = {
    "cuda": Plan(32, MosaicConfig(256, 4, 2, 1, True, 100.0, 256, 128, 8), 4, 8, 600),
    "cpu": Plan(8, MosaicConfig(48, 2, 2, 1, True, 100.0, 64, 16, 4), 2, 4, 400),
}
PATCH, HIDDEN_SHARE = 4, 0.4  # pixels are hidden in runs of this many


class Globe:
    """A grid of pixels, and the land that lies under them."""

    def __init__(self, nside: int, device: str) -> None:
        from global_land_mask import globe  # it takes a few seconds and 1 GB to load

        self.grid = HEALPix(nside, order="nested")
        places = self.grid.healpix_to_lonlat(np.arange(self.grid.npix))
        lon, lat = (torch.tensor(x.rad, dtype=torch.float32, device=device) for x in places)
        self.degrees = torch.stack([lon, lat], dim=1).rad2deg()
        self.points = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], dim=1)
        self.map_lon, self.map_lat = np.meshgrid(
            np.arange(-179.75, 180, 0.5), np.arange(-89.75, 90, 0.5)
        )
        self.land = torch.tensor(globe.is_land(self.map_lat, self.map_lon), device=device)

    def sample(self, count: int, turned: bool = True) -> tuple[Tensor, Tensor]:
        """Return the land and which pixels are hidden, each `[T,count]`."""
        device = self.points.device
        skew = torch.randn(count, 3, 3) * turned
        x, y, z = (self.points @ (skew - skew.mT).matrix_exp().to(device)).permute(2, 1, 0)
        row = (z.clamp(-1, 1).asin().rad2deg() + 90) * 2
        column = (y.atan2(x).rad2deg() + 180) * 2
        land = self.land[row.long().clamp(max=359), column.long() % 720].float()
        hidden = torch.rand(len(land) // PATCH, count, device=device) < HIDDEN_SHARE
        return land, hidden.repeat_interleave(PATCH, 0)


class Block(nn.Module):
    def __init__(self, config: MosaicConfig, degrees: Tensor) -> None:
        super().__init__()
        dim = config.dim
        self.norm, self.attention = nn.LayerNorm(dim), MosaicAttention(config, False)
        self.attention.q_rope.initialize_rope(degrees)
        self.attention.k_rope.initialize_rope(degrees)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Filler(nn.Module):
    """Gives each pixel's logit for land. A hidden pixel knows only where it is."""

    def __init__(self, plan: Plan, globe: Globe) -> None:
        super().__init__()
        dim = plan.config.dim
        waves = globe.points @ torch.randn(3, dim // 2, device=globe.points.device) * plan.nside / 2
        self.register_buffer("place", torch.cat([waves.sin(), waves.cos()], dim=1)[:, None])
        self.embedding = nn.Embedding(3, dim)  # sea, land, hidden
        self.blocks = nn.Sequential(
            *(Block(plan.config, globe.degrees) for _ in range(plan.layers))
        )
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 1))

    def embed(self, land: Tensor, hidden: Tensor) -> Tensor:
        return self.embedding(torch.where(hidden, 2, land.long())) + self.place

    def forward(self, land: Tensor, hidden: Tensor) -> Tensor:
        with torch.autocast(land.device.type, torch.bfloat16, enabled=land.is_cuda):
            return self.head(self.blocks(self.embed(land, hidden)))[..., 0].float()


def hidden_loss(logits: Tensor, land: Tensor, hidden: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, land, hidden / hidden.float().mean())


def train(model: Filler, globe: Globe, plan: Plan, world: World) -> None:
    torch.manual_seed(1 + world.rank)
    replica = world.replicate(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.3 / plan.config.dim, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1) * (1 - step / plan.steps)
    )
    for step in range(1, plan.steps + 1):
        sample = globe.sample(math.ceil(plan.batch / world.size))
        loss = hidden_loss(replica(*sample), *sample)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % math.ceil(plan.steps / 5) == 0:
            world.print(f"step {step}: loss {loss.item():.3f}")


@torch.no_grad()
def draw(model: Filler, globe: Globe, config: MosaicConfig, path: Path) -> None:
    """Draw the upright Earth: masked, filled in, and with one query's blocks in the last layer."""
    land, hidden = globe.sample(1, turned=False)
    filled = torch.where(hidden, model(land, hidden).sigmoid(), land)
    last, size = model.blocks[-1], config.sparse_block_size
    with torch.autocast(land.device.type, torch.bfloat16, enabled=land.is_cuda):
        q, k, _ = last.attention.project(last.norm(model.blocks[:-1](model.embed(land, hidden))))
    chosen = attn_topk(*(reference.pool(x, size) for x in (q, k)), config.sparse_block_count)
    query = int(globe.grid.lonlat_to_healpix(5 * units.deg, 45 * units.deg)) // size
    block = torch.arange(len(land), device=land.device)[:, None] // size
    selection = torch.where(torch.isin(block, chosen[0, query, 0]), 0.6, 0.25 * land)
    panels = {
        "Input": torch.where(hidden, 0.5, land),
        "Filled in": filled,
        "A block of queries (white) and those it selects": selection.masked_fill(block == query, 1),
    }
    pixel = globe.grid.lonlat_to_healpix(globe.map_lon * units.deg, globe.map_lat * units.deg)
    figure = Figure(figsize=(12, 2.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.imshow(values[:, 0].cpu().numpy()[pixel], "bone", origin="lower", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def run(steps: int | None, plot: Path | None) -> None:
    """Train, judge and draw. It runs under `torchrun` as it is."""
    if steps is not None and steps < 1:
        sys.exit(f"error: --steps must be at least 1, got {steps}")
    with join_world() as world:
        plan = replace(PLANS[world.device], steps=steps or PLANS[world.device].steps)
        torch.manual_seed(0)
        globe = Globe(plan.nside, world.device)
        model, start = Filler(plan, globe).to(world.device), time.perf_counter()
        world.print(f"Filling in {globe.grid.npix:,} pixels, on {world.device}")
        train(model, globe, plan, world)
    if world.rank > 0:
        return
    with torch.no_grad():
        land, hidden = globe.sample(16)
        loss = hidden_loss(model(land, hidden), land, hidden)
        guess = hidden_loss(land.mean().logit().expand_as(land), land, hidden)
    print(f"Trained for {time.perf_counter() - start:.0f} s")
    print(f"Held-out loss: {loss:.3f} nats per hidden pixel (the share of land alone: {guess:.3f})")
    plot = plot or Path("build", "sphere.png")
    draw(model, globe, plan.config, plot)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="default: about a minute's worth")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="default: build/sphere.png")
    run(**vars(parser.parse_args()))
