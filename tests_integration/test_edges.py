"""What every package does alike at the edges: padding in layers, huge sizes and unfit machines."""

import os
import subprocess
import sys

import pytest
import torch

from attn_kernels_shared.dev.testing import GARBAGE, fill_with_garbage, subprocess_env
from attn_kernels_shared.runtime.card import check_card
from deltaformer_kernels import DeltaFormerAttention, DeltaFormerCache
from dsa_indexer_kernels import indexer_topk
from mla_topk_kernels import MLAConfig, SparseMLA, causal_key_ranges
from mosaic_kernels import MosaicAttention, MosaicConfig, attn_topk, block_means, mosaic_sparse_attn
from qksparse_kernels import HashAttention, QKSparseAttention, QKSparseCache, lsh_buckets

MASK, OFFSETS = torch.arange(40)[None] < 30, torch.tensor([0, 10, 30])
PADDED = {
    "deltaformer": (lambda: DeltaFormerAttention(32, 2), lambda f, x: f(x, MASK)[0]),
    "packed deltaformer": (
        lambda: DeltaFormerAttention(32, 2),
        lambda f, x: f(x, cu_seqlens=OFFSETS)[0],
    ),
    "drop": (lambda: QKSparseAttention(32, 2, bias=True), lambda f, x: f(x, attention_mask=MASK)),
    "packed hash": (lambda: HashAttention(32, 2, 2), lambda f, x: f(x, cu_seqlens=OFFSETS)),
    "mosaic": (
        lambda: MosaicAttention(MosaicConfig(32, 2, 1, 1, False, 100, 8, 16, 2), False),
        lambda f, x: f(x.transpose(0, 1), MASK).transpose(0, 1),
    ),
    "mla": (
        lambda: SparseMLA(MLAConfig(32, 2, 16, 16, 8, 8, 8)),
        lambda f, x: f(x[0], torch.ones(2, 40, 8), None, OFFSETS)[0][None],
    ),
}


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("name", PADDED)
def test_garbage_in_a_layers_padding_reaches_no_gradient(name, garbage):
    build, call = PADDED[name]
    layer, (x, grad_out) = build(), torch.randn(2, 1, 40, 32)

    def step():
        torch.manual_seed(1)
        out = call(layer, x)
        return out, torch.autograd.grad(out, list(layer.parameters()), grad_out)

    clean = step()
    for tensor in (x, grad_out):
        fill_with_garbage(tensor, ~MASK, garbage)
    torch.testing.assert_close(step(), clean)


X = torch.zeros(1, 4, 1, 8)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("n_buckets", lambda n: lsh_buckets(X, n)),
        ("n_buckets", lambda n: HashAttention(8, 1, n)),
        ("capacity", QKSparseCache),
        ("capacity", DeltaFormerCache),
        ("block_size", lambda n: mosaic_sparse_attn(X, X, X, torch.zeros(1, 1, 1, 1).int(), n)),
        ("block_size", lambda n: block_means(X, n)),
        ("block_count", lambda n: attn_topk(X, X, n)),
        ("topk", lambda n: indexer_topk(X[0], X[0, ..., 0], X[0, :, 0], n)),
        ("tokens", causal_key_ranges),
    ],
)
def test_a_huge_size_is_refused_by_name(name, call):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        call(2**34)


def test_rocm_is_not_taken_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="ROCm build"):
        check_card.__wrapped__(0)


@pytest.mark.parametrize(
    "module",
    [
        "dsa_indexer_kernels.kernels",
        pytest.param("dsa_indexer_kernels.decode.kernels", marks=pytest.mark.release),
        "mla_topk_kernels.absorbed.kernels",
        pytest.param("mla_topk_kernels.decode.kernels", marks=pytest.mark.release),
    ],
)
def test_an_unwritable_tilelang_folder_is_named(module, tmp_path):
    pytest.importorskip("tilelang")
    (tmp_path / "home").touch()
    env = subprocess_env(HOME=str(tmp_path / "home"), PYTHONPATH=os.pathsep.join(sys.path))
    env.pop("TILELANG_CACHE_DIR", None)
    command = sys.executable, "-c", f"import {module}"
    child = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Set TILELANG_CACHE_DIR to a folder that you can write to" in child.stderr
