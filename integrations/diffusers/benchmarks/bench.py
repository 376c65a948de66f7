"""Time one denoising step of Wan 1.3B and of Flux, stock and patched, with random weights in bf16.

The stock model gets cuDNN's attention. Random weights choose blocks at random, which shares fewer
keys between neighbouring blocks than trained weights do.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel, WanTransformer3DModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer

HERE = Path(__file__).resolve().parents[1]
sys.path[:0] = str(HERE / "src"), str(HERE.parents[1] / "packages/mosaic/src")

from attn_kernels_diffusers import patch, unpatch  # noqa: E402

SETTINGS: dict[str, Callable[[Any], Any]] = {
    "stock": unpatch,
    "keep=1/4": partial(patch, keep=1 / 4),
    "keep=1/8": partial(patch, keep=1 / 8),
    "keep=1/8, summarize=False": partial(patch, keep=1 / 8, summarize=False),
    "keep=1/8, fp8=True": partial(patch, keep=1 / 8, fp8=True),
}


def wan(frames: int, height: int, width: int) -> tuple[Any, dict[str, Any]]:
    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    latents = torch.randn(1, 16, frames // 4 + 1, height // 8, width // 8)
    inputs = {"hidden_states": latents, "encoder_hidden_states": torch.randn(1, 512, 4096)}
    return model, inputs | {"timestep": torch.tensor([500.0])}


def flux(pixels: int) -> tuple[Any, dict[str, Any]]:
    side = torch.arange(pixels // 16.0)
    return FluxTransformer2DModel(), {
        "hidden_states": torch.randn(1, len(side) ** 2, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": torch.zeros(512, 3),
    }


CASES = {
    "wan-480p": partial(wan, 81, 480, 832),
    "wan-720p": partial(wan, 81, 720, 1280),
    "flux-1024": partial(flux, 1024),
    "flux-2048": partial(flux, 2048),
}


@torch.no_grad()
def milliseconds(model: Any, inputs: dict[str, Any]) -> list[float]:
    """The median for each setting. They take turns, so that all meet the card equally warm."""
    step = partial(model.bfloat16(), **{name: x.bfloat16() for name, x in inputs.items()})
    expected = step().sample.float()
    patch(model, keep=1)
    if not (error := (step().sample - expected).norm() / expected.norm()) < 0.03:
        raise AssertionError(f"with keep=1 the result is {error:.1%} off the stock model's")

    def timed(setting: Callable[[Any], Any]) -> float:
        setting(model)
        return 1e3 * Timer("step()", globals={"step": step}).timeit(1).median

    rounds = [[timed(setting) for setting in SETTINGS.values()] for _ in range(3)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--case", action="append", choices=list(CASES), help="default: all")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "error: the benchmark needs a CUDA GPU, and PyTorch finds none\n")
    print(f"ms on {torch.cuda.get_device_name()}", *SETTINGS, sep=" | ")
    for name in args.case or CASES:
        with torch.device("cuda"):
            model, inputs = CASES[name]()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            times = milliseconds(model, inputs)
        print(name, *(f"{ms:.0f} ({times[0] / ms:.2f}×)" for ms in times), sep=" | ", flush=True)
        del model, inputs


if __name__ == "__main__":
    main()
