"""Tiny random transformers models with DSA: oracles for tests."""

from types import SimpleNamespace
from typing import Any

import torch

SIZES = {
    "hidden_size": 48,
    "num_attention_heads": 3,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}


def tiny_config(model_type: str, topk: int, layers: int = 1, **options: Any) -> Any:
    """A config of `deepseek_v32` or `glm_moe_dsa`, small enough for a CPU."""
    import transformers

    return transformers.AutoConfig.for_model(
        model_type,
        **SIZES,
        **options,
        num_key_value_heads=3,
        num_hidden_layers=layers,
        first_k_dense_replace=layers,
        vocab_size=1000,
        intermediate_size=16,
        index_topk=topk,
        index_n_heads=16,
        index_head_dim=16,
        max_position_embeddings=163840,
    )


def trace_attention(model_type: str, tokens: int, topk: int, **options: Any) -> SimpleNamespace:
    """Run a one-layer `deepseek_v32` or `glm_moe_dsa` on one sequence.

    Returns:
        Its `config` and `attention`; that layer's input `x`, `rope` and `out`; the query `latent`;
        and the indexer's `indices` and `scores`, the latter -inf for keys that are not visible.
    """
    import transformers

    config = tiny_config(model_type, topk, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    seen = SimpleNamespace(config=config, attention=model.layers[0].self_attn)
    for weight in seen.attention.parameters():
        torch.nn.init.normal_(weight, std=0.2 if weight.ndim == 2 else 1.0)

    def keep(module: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        seen.x, seen.out = kwargs["hidden_states"][0].detach(), result[0][0]
        seen.rope = [part[0] for part in kwargs["position_embeddings"]]

    class KeepScores(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func in (torch.topk, torch.Tensor.topk):  # the indexer returns no scores
                seen.scores = args[0][0]
            return func(*args, **(kwargs or {}))

    seen.attention.register_forward_hook(keep, with_kwargs=True)
    for name, module in (("indices", "indexer"), ("latent", "q_a_layernorm")):
        seen.attention.get_submodule(module).register_forward_hook(
            lambda *call, name=name: setattr(seen, name, call[-1][0])
        )
    with KeepScores():
        model(torch.randperm(1000)[None, :tokens], use_cache=False)
    return seen
