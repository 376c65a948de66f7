"""Bad input is refused with a message that names it."""

import pytest
import torch

from deltaformer_kernels import DeltaFormerCache, deltaformer_attn, deltaformer_decode
from deltaformer_kernels.testing import make_inputs

x = torch.zeros(1, 6, 4, 16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": x[0]}, ValueError, r"q must have shape \[B, T, H, D\], got \[6, 4, 16\]"),
        ({"q": None}, TypeError, "q must be a tensor"),
        ({"k": x[:, :5]}, ValueError, r"k must have shape \[B=1, T=6, Hkv, D=16\]"),
        ({"v": x[:, :, :2]}, ValueError, "v must have shape .*Hkv=4"),
        ({"k": x[:, :, :3], "v": x[:, :, :3]}, ValueError, "multiple .* got 4 and 3"),
        ({"v": x.double()}, TypeError, "v must have q's dtype"),
        ({"q": x.long()}, TypeError, "q must be .* got torch.int64"),
        ({"k": x.to("meta")}, ValueError, "k must be on q's device"),
        ({"beta": x[..., :1]}, ValueError, "beta must have shape"),
        ({"beta": 0.5}, TypeError, "beta must be a tensor"),
        ({"beta": x[..., 0].int()}, TypeError, "beta must be .* got torch.int32"),
        ({"attention_mask": torch.ones(1, 1, 6, 6)}, ValueError, "attention_mask must have shape"),
        ({"attention_mask": torch.ones(1, 6), "cu_seqlens": x}, ValueError, "not both"),
        ({"cu_seqlens": [0, 6]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, TypeError, "cu_seqlens must be torch.int32"),
        ({"cu_seqlens": torch.tensor([0, 7])}, ValueError, "cu_seqlens must start at 0"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        deltaformer_attn(**{"q": x, "k": x, "v": x, **changes})


def test_packing_needs_one_row():
    with pytest.raises(ValueError, match="got B=2"):
        deltaformer_attn(*make_inputs(2, 6, 1, 8)[0], cu_seqlens=torch.tensor([0, 6]))


def test_bad_caches():
    with pytest.raises(TypeError, match="cache must be a DeltaFormerCache, got dict"):
        deltaformer_decode(x, x, x, cache={})
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        DeltaFormerCache(0)


def test_the_interpreter_refuses_bf16(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(TypeError, match="under TRITON_INTERPRET"):
        deltaformer_attn(*[x.bfloat16()] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype", "error", "message"),
    [
        (64, torch.float32, TypeError, r"cast q, k, v with \.bfloat16"),
        (20, torch.bfloat16, ValueError, "multiple of 8 .* got 20"),
        (264, torch.bfloat16, ValueError, "to 256, got 264"),
    ],
)
def test_gpu_limits(dim, dtype, error, message):
    with pytest.raises(error, match=message):
        deltaformer_attn(*make_inputs(1, 4, 1, dim, dtype=dtype, device="cuda")[0])
