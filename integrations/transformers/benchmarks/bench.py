"""Time patched models against the stock ones: two sparse layers, at each family's real sizes."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.attention import sdpa_kernel
from torch.profiler import ProfilerActivity, profile

ROOT = Path(__file__).resolve().parents[3]
sys.path.extend(map(str, [*ROOT.glob("*/*/src"), ROOT / "shared/src"]))

from converted import WITHOUT_CUDNN, against_stock  # noqa: E402

from attn_kernels_shared.dev import bench  # noqa: E402
from attn_kernels_shared.figures import Row  # noqa: E402
from attn_kernels_shared.runtime.card import peak_mib  # noqa: E402
from attn_kernels_transformers import patch  # noqa: E402

LENGTHS = [2**n for n in (11, 12, 13, 15, 17)]
CHECKPOINTED = 2**17  # training this long takes activation checkpointing, and trains the indexers
DEVICE, VOCAB, LAYERS = "cuda", 256, 2
DENSE = {"intermediate_size": 128, "mlp_layer_types": ["dense"] * LAYERS}
INDEXED = {"layer_types": ["indexed_attention"] * LAYERS}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}  # both, so none flips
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
RUN = 4  # deepseek_v4 pools its keys in one decoding step of this many
STOCK = "stock", "no cuDNN"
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
    model.eval()
    return torch.no_grad()(lambda: model(ids, use_cache=False))


def training(model: Any, ids: torch.Tensor, patched: Any, weight: float | None = None) -> Step:
    """The stock model cannot train its indexers. With a `weight`, the patched one does."""
    model.train()
    if ids.shape[1] >= CHECKPOINTED:
        model.activation_checkpointing_enable()

    def step() -> None:
        if model is patched:
            model.attn_kernels.indexer_loss_weight = weight
        output = model(ids, use_cache=False)
        (output.last_hidden_state.sum() + output.get("indexer_loss", 0)).backward()
        model.zero_grad()

    return step


def decoding(model: Any, ids: torch.Tensor, patched: Any) -> Step:
    """The patched model fills the cache, which the stock one has no room to do."""
    with torch.no_grad():
        cache = patched.eval()(ids, use_cache=True).cache
    model.eval()
    return torch.no_grad()(lambda: model(ids[:, :1], cache=cache))


def without_cudnn(make_step: Callable[..., Step], *args: Any) -> Step:
    return sdpa_kernel(WITHOUT_CUDNN)(make_step(*args))


def overflows(stock: Any, tokens: int) -> bool:
    """Whether PyTorch's memory-efficient attention would read outside the expanded latents.

    It finds a token's values by multiplying its position and their stride in int32.
    """
    strides = [x.kv_b_proj.out_features for x in stock.modules() if hasattr(x, "kv_b_proj")]
    return any(tokens * stride >= 2**31 for stride in strides)


def fitting(make_step: Callable[[], Step]) -> tuple[Step, float] | None:
    """A step and its peak memory, or None if the card has too little."""
    try:
        return (step := make_step()), peak_mib(step)
    except torch.OutOfMemoryError:
        return None


def from_idle(step: Step, count: int = 1) -> Step:
    """Otherwise the step before it, while it ran, would hide this one's time on the host."""
    return lambda: [(torch.cuda.synchronize(), step()) for _ in range(count)]


def makers_for(kind: Callable[..., Step], models: dict[str, Any]) -> dict[str, Callable[..., Step]]:
    """For each column, what makes its step from the ids and the patched model."""
    stock, patched = (partial(kind, x) for x in models.values())
    makers = {"stock": stock}
    if kind is decoding:
        makers["no cuDNN"] = partial(without_cudnn, stock)
    makers["patched"] = patched
    if kind is training:
        makers["with indexers"] = partial(patched, weight=1.0)
    return makers


def steps_to_average(kind: Callable[..., Step], model_type: str) -> int:
    return RUN if kind is decoding and model_type == "deepseek_v4" else 1


def row_for(model_type: str, tokens: int) -> Row:
    return {"case": f"{model_type.removesuffix('_text')}, {tokens // 1024}k"}


def compare(kind: Callable[..., Step], families: list[str]) -> Iterator[Row]:
    for model_type in families:
        models = both_models(model_type)
        makers, count = makers_for(kind, models), steps_to_average(kind, model_type)
        for tokens in LENGTHS:
            ids = torch.randint(VOCAB, (1, tokens), device=DEVICE)
            if overflows(models["stock"], tokens):
                makers = {name: x for name, x in makers.items() if name not in STOCK}
            if kind is training and tokens >= CHECKPOINTED:
                makers = {name: x for name, x in makers.items() if name == "with indexers"}
            tried = {
                name: fitting(partial(x, ids, models["patched"])) for name, x in makers.items()
            }
            steps = {name: result for name, result in tried.items() if result is not None}
            if not (makers := {name: makers[name] for name in steps}):
                break
            calls = (from_idle(x, count) for x, _ in steps.values())
            times = [ms / count for ms in bench.medians_ms(*calls, budget_ms=100, compiled=True)]
            row = row_for(model_type, tokens)
            row |= {f"{name} ms": ms for name, ms in zip(steps, times, strict=True)}
            yield row | {f"{name} MiB": peak for name, (_, peak) in steps.items()}
            del tried, steps
        torch.cuda.empty_cache()


def busy_ms(step: Step) -> float:
    """The time that a step's kernels take, without the gaps in which the GPU waits for the host."""
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as events:
        step()
        torch.cuda.synchronize()
    return float(sum(x.device_time_total for x in events.key_averages())) / 1e3


def kernels_alone(kind: Callable[..., Step], tokens: int) -> Iterator[Row]:
    for model_type in FAMILIES:
        models, count = both_models(model_type), steps_to_average(kind, model_type)
        ids, row = torch.randint(VOCAB, (1, tokens), device=DEVICE), row_for(model_type, tokens)
        for name, make in makers_for(kind, models).items():
            row[f"{name}, GPU ms"] = busy_ms(from_idle(make(ids, models["patched"]), count)) / count
        yield row


def one_layer() -> Iterator[Row]:
    for row in compare(attention, ["deepseek_v32"]):
        for name in ("stock", "patched"):
            if f"{name} ms" in row:
                figures = {"ms": row[f"{name} ms"], "peak MiB": row[f"{name} MiB"]}
                yield {"case": row["case"], "implementation": name, **figures}


if __name__ == "__main__":
    suites = {"attention": one_layer}
    suites |= {x.__name__: partial(compare, x, [*FAMILIES]) for x in (prefill, training, decoding)}
    # These come last, so that the profiler cannot slow the launches of the others.
    suites["short training"] = partial(kernels_alone, training, 2**11)
    suites["long decoding"] = partial(kernels_alone, decoding, 2**15)
    suites["converted"] = against_stock
    peers = ["transformers", "triton", "tilelang"]
    bench.main(__file__, suites, ("attention", "ms"), peers, page="benchmarks/README.md")
