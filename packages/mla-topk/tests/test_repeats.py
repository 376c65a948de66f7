"""An index that a row names twice: attention refuses it, and the targets give it to both slots."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from mla_topk_kernels import attention_target, latent_attn, sparse_mla, topk_attn, topk_attn_target
from mla_topk_kernels._shared.dev.testing import subprocess_env
from mla_topk_kernels.absorbed import library


def attend(path, device, index):
    """The last query names key 5, and key `index`. Repeats of ignored indices do not count."""
    tokens, keys = (300, 300) if path == "masked" else (2, 3000)
    q, k = (torch.randn(n, 2, 64, dtype=torch.bfloat16, device=device) for n in (tokens, keys))
    indices = torch.tensor([[-1, -1, 5, keys, keys, 6]], device=device).repeat(tokens, 1)
    indices[-1, -1], ranges = index, torch.tensor([[0, keys]] * tokens)
    if path == "latent":
        return sparse_mla(q, k[:, 0], indices, dim_v=32, key_ranges=ranges)[0]
    if path != "decoded":
        return topk_attn(q, k, k, indices, key_ranges=ranges)[0]
    up = nn.Linear(64, 256, bias=False, dtype=q.dtype, device=device)
    with torch.no_grad():
        return latent_attn(q, q, k[:, 0], k[:, 1], up, indices, key_ranges=ranges)[0]


@pytest.mark.parametrize("path", ["latent", "decoded", "masked", "gathered"])
def test_attention_refuses_a_repeat(device, path):
    assert attend(path, device, 7).isfinite().all()
    if device == "cpu":
        with pytest.raises(ValueError, match="indices must not name a key twice"):
            attend(path, device, 5)
        return
    program = f"import runpy; runpy.run_path({__file__!r})['attend']({path!r}, 'cuda', 5).cpu()"
    child = subprocess.run(
        [sys.executable, "-c", program], env=subprocess_env(), capture_output=True, text=True
    )
    assert child.returncode != 0
    assert "indices must not name a key twice" in child.stderr


def test_ragged_distinct_keys_far_apart(device):
    indices = torch.arange(2500, device=device).repeat(3, 1).int() * 2**10 + 3
    ranges = torch.tensor([[0, 2**22], [7, 2**18], [9, 2]], dtype=torch.int32, device=device)
    expected = torch.where(indices < ranges.diff(), indices + ranges[:, :1], -1)
    assert torch.equal(library.distinct_rows(indices, ranges), expected)


def test_the_targets_give_each_slot_its_keys_probability(device, dtype):
    q, kv = (torch.randn(9, *shape, dtype=dtype, device=device) for shape in ((16, 576), (576,)))
    indices, lse = torch.tensor([[1, 0, 1]] * 9, device=device), torch.zeros(9, 16, device=device)
    per_head = topk_attn_target(q[..., :128], kv[:, None, :128], indices, lse, normalize=False)
    for mass in attention_target(q, kv, indices, lse, normalize=False), per_head:
        torch.testing.assert_close(mass[:, 0], mass[:, 2])
        assert mass[1:].all()
