"""Benchmarks that need several packages: DSA's step, a whole model, and every op side by side."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.extend(map(str, [*ROOT.glob("packages/*/src"), ROOT / "shared/src", ROOT / "examples"]))

import dsa_step  # noqa: E402
import every_op  # noqa: E402
import whole_model  # noqa: E402

from attn_kernels_shared.dev import bench  # noqa: E402

if __name__ == "__main__":
    suites = {
        "steps": dsa_step.steps,
        "stages": dsa_step.stages,
        "context": dsa_step.context_parallel,
        "model": whole_model.training_steps,
        "scaling": every_op.scaling,
        "host": every_op.host_times,
    }
    bench.main(
        __file__, suites, ("model", "ms"), ["triton", "tilelang"], page="docs/performance.md"
    )
