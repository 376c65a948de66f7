"""Warm an indexer up on a fixed attention pattern, and report the attention its top-k captures."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from dsa_indexer_kernels import IndexerConfig, LightningIndexer, dense_indexer_kl_loss

TOKENS, WIDTH, TOPK = 128, 32, 8


def main() -> tuple[float, float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = LightningIndexer(IndexerConfig(WIDTH, WIDTH, 5, 40, TOPK, qk_rope_head_dim=8)).to(
        device
    )
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    x = torch.randn(TOKENS, WIDTH, device=device)
    rope = torch.ones(TOKENS, 8, device=device), torch.zeros(TOKENS, 8, device=device)
    # A real model's target comes from mla-topk's `dense_attention_target`.
    target = F.normalize((x @ x.roll(1, 1).T / 2).exp().tril(), p=1)

    def captured() -> float:
        with torch.autocast(device, torch.bfloat16):
            indices, _ = layer(x, x, rope)
        return (target.gather(1, indices.long().clamp_min(0)) * (indices >= 0)).sum(1).mean().item()

    before = captured()
    for _ in range(60):
        with torch.autocast(device, torch.bfloat16):
            loss = dense_indexer_kl_loss(
                *layer.project(x, x, rope), lambda queries: target[queries]
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    after = captured()
    print(f"The top {TOPK} keys held {before:.0%} of the attention, and now hold {after:.0%}")
    return before, after


if __name__ == "__main__":
    main()
