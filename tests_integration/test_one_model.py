"""All five packages in one compiled model. `test_packaging.py` also runs this on their wheels."""

from copy import deepcopy

import torch
from every_layer import TOKENS, WIDTH, EveryLayer

from attn_kernels_shared import assert_accurate


def loss_and_gradients(model, x):
    loss = model(x)
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def test_every_layer_in_one_graph(device):
    on_gpu = device == "cuda"
    dtype, backend = (torch.bfloat16, "inductor") if on_gpu else (torch.float32, "aot_eager")
    model = EveryLayer(selects=not on_gpu).to(dtype)
    x, names = torch.randn(2, TOKENS, WIDTH, dtype=dtype), ["loss", *dict(model.named_parameters())]
    exact = loss_and_gradients(deepcopy(model).double(), x.double())
    baseline = loss_and_gradients(model, x)
    for call in (model.to(device), torch.compile(model, fullgraph=True, backend=backend)):
        results = loss_and_gradients(call, x.to(device))
        for name, result, ref, low in zip(names, results, exact, baseline, strict=True):
            assert_accurate(result.to(dtype), ref, low, name)
