import sys
from pathlib import Path

sys.path.extend(map(str, Path(__file__).parents[1].glob("packages/*/src")))

from mla_topk_kernels._shared.pytest_hooks import *  # noqa: F403
