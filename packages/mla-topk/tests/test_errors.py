"""Bad input is refused with a message that names it."""

import numpy as np
import pytest
import torch

from mla_topk_kernels import (
    attention_target,
    dense_attention_target,
    flash_mla_sparse_fwd,
    sparse_mla,
)
from mla_topk_kernels.absorbed.testing import make_inputs

q, kv, indices, *_ = make_inputs(6, 2, 3, 16, 8)
ranges = torch.zeros(6, 2).int()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": q[None]}, ValueError, r"q must have shape \[T, H, D\]"),
        ({"q": q[:, :0]}, ValueError, "at least one head"),
        ({"kv": kv[:, None]}, ValueError, r"kv must have shape \[S, D=16\]"),
        ({"kv": kv.half()}, TypeError, "kv must have q's dtype"),
        ({"kv": kv[:5]}, ValueError, "key_ranges is needed .* got 6 and 5"),
        ({"indices": None}, TypeError, "indices must be a tensor"),
        ({"indices": indices[:5]}, ValueError, r"indices must have shape \[T=6, K\]"),
        ({"indices": 0 * indices}, ValueError, "indices must not name a key twice"),
        ({"indices": indices.float()}, TypeError, "indices must be torch.int32"),
        ({"indices": indices.to("meta")}, ValueError, "indices must be on q's device"),
        ({"offsets": torch.tensor([0, 7])}, ValueError, "offsets must start at 0"),
        ({"offsets": torch.tensor([0, 6]), "key_ranges": ranges}, ValueError, "not both"),
        ({"key_ranges": ranges[:, :1]}, ValueError, r"key_ranges must have shape \[T=6, 2\]"),
        ({"key_ranges": ranges.float()}, TypeError, "key_ranges must be torch.int32"),
        ({"dim_v": 512}, ValueError, "dim_v must be from 1 to D=16.* got 512"),
        ({"dim_v": 8.0}, TypeError, "dim_v must be an int"),
        ({"target_probe": torch.empty(6, 3)}, ValueError, "must require a gradient"),
        ({"sink": torch.zeros(3)}, ValueError, r"sink must have shape \[H=2\]"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        sparse_mla(**{"q": q, "kv": kv, "indices": indices, "dim_v": 8, **changes})


def test_bad_arguments_of_the_other_calls():
    with pytest.raises(ValueError, match=r"lse must have shape \[T=6, H=2\]"):
        attention_target(q, kv, indices, torch.zeros(2, 6))
    with pytest.raises(TypeError, match="queries must be a slice"):
        dense_attention_target(q, kv, queries=3)
    with pytest.raises(ValueError, match=r"kv must have shape \[S, 1, D\]"):
        flash_mla_sparse_fwd(q, q, indices[:, None], 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype", "message"),
    [
        (64, 64, torch.float32, "cast q, kv"),
        (584, 512, torch.bfloat16, "to 576, got 584"),
        (64, 20, torch.bfloat16, "multiple of 8 on CUDA, got 20"),
    ],
)
def test_gpu_limits(dim, dim_v, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_mla(*make_inputs(4, 1, 2, dim, dtype=dtype, device="cuda")[:3], dim_v=dim_v)


def test_sizes_may_come_from_numpy():
    expected = sparse_mla(q, kv, indices, dim_v=8)[0]
    assert torch.equal(sparse_mla(q, kv, indices, dim_v=np.int64(8))[0], expected)
