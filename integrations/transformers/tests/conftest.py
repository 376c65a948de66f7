import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parent))

from tiny import DSA

from attn_kernels_transformers.requirements import COUNTS_TOKENS


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def earlier_keys_win_ties(monkeypatch):
    """They do in our indexers. The stock ones leave ties to `torch.topk`, unless told otherwise."""
    for name in DSA if COUNTS_TOKENS else ():
        stock = import_module(f"transformers.models.{name}.modeling_{name}")
        stable = partial(stock.select_topk_indices, deterministic=True)
        monkeypatch.setattr(stock, "select_topk_indices", stable)
