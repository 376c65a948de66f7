"""Benchmarks that need several packages: DSA's step, a whole model, and every op side by side."""

import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.extend(map(str, [*ROOT.glob("*/*/src"), ROOT / "shared/src", ROOT / "examples"]))
sys.path.append(str(ROOT / "integrations/transformers/benchmarks"))

import dsa_layer  # noqa: E402
import dsa_step  # noqa: E402
import every_op  # noqa: E402
import llama  # noqa: E402
import untuned  # noqa: E402
import whole_model  # noqa: E402

from attn_kernels_shared.dev import bench  # noqa: E402
from attn_kernels_shared.dev.report import side_by_side  # noqa: E402

if __name__ == "__main__":
    layers = {f"tokens, at {n} heads": partial(dsa_layer.steps, n) for n in (16, 128)}
    lengths = [2**n for n in range(13, 18)]
    layers["tokens, in Llama-3.2-1B"] = partial(llama.steps, llama.training, lengths)
    suites = {
        **layers,
        "prefill": lambda: side_by_side(llama.steps(llama.prefill, lengths[::2])),
        "steps": dsa_step.steps,
        "stages": dsa_step.stages,
        "warm-up": dsa_step.warm_up,
        "context": dsa_step.context_parallel,
        "model": whole_model.training_steps,
        "scaling": every_op.scaling,
        "untuned": untuned.untuned,
        "modes": every_op.modes,
        "host": every_op.host_times,
    }
    bench.main(
        __file__,
        suites,
        ("model", "ms"),
        ["triton", "tilelang", "transformers"],
        list(layers),
        page="docs/performance.md",
    )
