"""All five packages in one compiled model. `test_packaging.py` also runs this on their wheels."""

import torch
from every_layer import TOKENS, WIDTH, EveryLayer

from mla_topk_kernels._shared.accuracy import get_err_ratio


def test_every_layer_in_one_graph(device):
    model, x = EveryLayer().to(device), torch.randn(2, TOKENS, WIDTH, device=device)
    on_gpu, results = device == "cuda", []
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for call in (model, compiled):
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = call(x)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    # Inductor rounds less often than eager bf16 does, which changes a few of the chosen keys.
    for name, eager, traced in zip(
        ["loss", *dict(model.named_parameters())], *results, strict=True
    ):
        assert get_err_ratio(traced, eager) < (0.1 if on_gpu else 1e-5), name
