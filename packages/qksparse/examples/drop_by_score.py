"""Drop the keys that a score says matter least, and see how far the output moves from dense."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from qksparse_kernels import qk_sparse_attn

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
q, k, v = torch.randn(3, 1, 2048, 4, 64, dtype=torch.bfloat16)
k *= 3 * torch.rand(1, 2048, 4, 1, dtype=torch.bfloat16)  # long keys draw most of the attention
score, everything = k.float().norm(dim=-1), torch.ones(1, 2048, 4, dtype=torch.bool)
dense = qk_sparse_attn(q, k, v, everything, everything).float()

print("dropped  relative error: by score  at random")
for rate in (0.25, 0.5, 0.75):
    by_score = score > score.quantile(rate, dim=1, keepdim=True)
    errors = [
        (qk_sparse_attn(q, k, v, everything, keep) - dense).norm() / dense.norm()
        for keep in (by_score, torch.rand_like(score) > rate)
    ]
    print(f"{rate:7.0%} {errors[0]:25.2f} {errors[1]:10.2f}")
