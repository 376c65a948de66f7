"""Under deterministic algorithms, two trainings of a model with every layer give the same bits."""

from copy import deepcopy

import pytest
import torch
from every_layer import TOKENS, WIDTH, EveryLayer

from attn_kernels_shared.dev.testing import assert_repeats


@pytest.mark.gpu
def test_two_runs_end_in_the_same_weights(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    start, batches = EveryLayer().cuda(), torch.randn(10, 8, TOKENS, WIDTH, device="cuda")

    def train():
        model = deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for x in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert not any(map(torch.equal, model.parameters(), start.parameters()))
        return list(model.parameters())

    assert_repeats(train, times=1)
