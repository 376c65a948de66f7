"""One sparse step of a `SparseMLA` layer, and how much attention a choice of keys captures."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from mla_topk_kernels import MLAConfig, SparseMLA, attention_target, dense_attention_target

TOKENS, TOPK = 512, 64


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = MLAConfig(256, 8, q_lora_rank=96, kv_lora_rank=64, qk_rope_head_dim=16)
    layer, x = SparseMLA(config).to(device), torch.randn(TOKENS, 256, device=device)
    angles = torch.outer(torch.arange(TOKENS), 10000 ** -(torch.arange(8) / 8)).repeat(1, 2)
    rope = angles.cos().to(device), angles.sin().to(device)

    with torch.autocast(device, torch.bfloat16):
        q, kv, _ = layer.project(x, rope)
        # The dense target stands in for an indexer: it names the keys that one should learn.
        dense = dense_attention_target(q, kv, sm_scale=layer.sm_scale)
        captured, indices = dense.topk(TOPK)
        out, lse = layer.attend(q, kv, indices)
        target = attention_target(q, kv, indices, lse, sm_scale=layer.sm_scale)
    out.square().mean().backward()

    print(f"The top {TOPK} keys hold {captured.sum(1).mean():.0%} of the dense attention")
    print(
        f"The indexer's target is {list(target.shape)}, with rows summing to {target[-1].sum():.2f}"
    )


if __name__ == "__main__":
    main()
