"""Time patched models against the stock ones: two sparse layers, at each family's real sizes."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[3]
sys.path.extend(map(str, [*ROOT.glob("*/*/src"), ROOT / "shared/src"]))

from attn_kernels_shared.dev import bench  # noqa: E402
from attn_kernels_shared.figures import Row  # noqa: E402
from attn_kernels_shared.runtime.card import peak_mib  # noqa: E402
from attn_kernels_transformers import patch  # noqa: E402

LENGTHS = [2**n for n in range(11, 18)]
DEVICE, VOCAB, LAYERS = "cuda", 256, 2
DENSE = {"intermediate_size": 128, "mlp_layer_types": ["dense"] * LAYERS}
INDEXED = {"layer_types": ["indexed_attention"] * LAYERS}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 1}
# The configs' defaults are the released sizes. All but the attention is made small.
FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": DENSE,
    "glm_moe_dsa": DENSE,
    "hy_v4": DENSE,
    "mistral_large4_text": DENSE,
    "glm5_next_text": DENSE | INDEXED,
    "deepseek_v4": {
        **EXPERTS,
        "n_routed_experts": 2,
        "layer_types": ["compressed_sparse_attention"] * LAYERS,
        "mlp_layer_types": ["moe"] * LAYERS,
    },
    "qwen4_text": INDEXED | {"intermediate_size": 128},
    "qwen4_moe_text": INDEXED | EXPERTS | {"num_experts": 2},
}
Step = Callable[[], object]


def both_models(model_type: str) -> dict[str, Any]:
    fields = {"vocab_size": VOCAB, "num_hidden_layers": LAYERS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **fields | FAMILIES[model_type])
    with torch.device(DEVICE):
        stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    models = {"stock": stock, "patched": patch(copy.deepcopy(stock))}
    ids = torch.randint(VOCAB, (1, 512), device=DEVICE)  # few enough that every key is chosen
    with torch.no_grad():
        expected, ours = (x.eval()(ids).last_hidden_state for x in models.values())
    bench.check(model_type, [ours], [expected])
    return models


def attention(model: Any, ids: torch.Tensor, patched: Any) -> Step:
    """The first layer's attention alone, on what a prefill gives it."""
    layer, calls = model.eval().layers[0].self_attn, []
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        prefill(model, ids, patched)()
    return torch.no_grad()(lambda: layer(*calls[0][0], **calls[0][1]))


def prefill(model: Any, ids: torch.Tensor, patched: Any) -> Step:
    return torch.no_grad()(lambda: model.eval()(ids, use_cache=False))


def training(model: Any, ids: torch.Tensor, patched: Any) -> Step:
    """Only the patched model trains its indexers too."""

    def step() -> None:
        model.train()(ids, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    return step


def decoding(model: Any, ids: torch.Tensor, patched: Any) -> Step:
    """The patched model fills the cache, which the stock one has no room to do."""
    with torch.no_grad():
        cache = patched.eval()(ids, use_cache=True).cache
    model.eval()
    return torch.no_grad()(lambda: model(ids[:, :1], cache=cache))


def fitting(make_step: Callable[[], Step]) -> tuple[Step, float] | None:
    """A step and its peak memory, or None if the card has too little."""
    try:
        (step := make_step())()
        return step, peak_mib(step)
    except torch.OutOfMemoryError:
        return None


def compare(kind: Callable[..., Step], families: list[str]) -> Iterator[Row]:
    for model_type in families:
        models = both_models(model_type)
        patched = models["patched"]
        for tokens in LENGTHS:
            torch.cuda.empty_cache()
            ids = torch.randint(VOCAB, (1, tokens), device=DEVICE)
            tried = {name: fitting(partial(kind, x, ids, patched)) for name, x in models.items()}
            steps = {name: result for name, result in tried.items() if result is not None}
            if not (models := {name: models[name] for name in steps}):
                break
            case = f"{model_type.removesuffix('_text')}, {tokens // 1024}k"
            times = bench.medians_ms(*(step for step, _ in steps.values()))
            for name, ms in zip(steps, times, strict=True):
                yield {"case": case, "implementation": name, "ms": ms, "peak MiB": steps[name][1]}
            del tried, steps


if __name__ == "__main__":
    suites = {"attention": partial(compare, attention, ["deepseek_v32"])}
    suites |= {x.__name__: partial(compare, x, [*FAMILIES]) for x in (prefill, training, decoding)}
    bench.main(__file__, suites, ("attention", "ms"), ["transformers", "triton", "tilelang"])
