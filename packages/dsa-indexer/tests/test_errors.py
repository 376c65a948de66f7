"""Bad input is refused with a message that names it."""

import numpy as np
import pytest
import torch

from dsa_indexer_kernels import dense_indexer_kl_loss, indexer_kl_loss, indexer_topk, quantize_fp8
from dsa_indexer_kernels.testing import make_inputs

q, weights, k = make_inputs(6, 2, 16)
indices, probs = indexer_topk(q, weights, k, 3)
(q8, q_scale), (k8, k_scale) = quantize_fp8(q), quantize_fp8(k)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": q[0]}, ValueError, r"q must have shape \[T, H, D\]"),
        ({"weights": weights.T}, ValueError, r"weights must have shape \[T=6, H=2\]"),
        ({"weights": weights.int()}, TypeError, "weights must be"),
        ({"k": k[:, :8]}, ValueError, r"k must have shape \[S, D=16\]"),
        ({"k": k[:5]}, ValueError, "key_ranges is needed"),
        ({"k": k.half()}, TypeError, "k must have q's dtype"),
        ({"topk": -1}, ValueError, "topk must be at least 0"),
        ({"topk": 2.0}, TypeError, "topk must be an int"),
        ({"offsets": torch.tensor([0, 4, 2])}, ValueError, "offsets must start at 0"),
        ({"q": q8, "k": k8}, TypeError, "need q_scale and k_scale"),
        ({"q": q8, "k": k8, "q_scale": q_scale}, TypeError, "k_scale must be a tensor"),
        ({"q_scale": q_scale, "k_scale": k_scale}, TypeError, "q, with scales, must be"),
    ],
)
def test_bad_selection(changes, error, message):
    with pytest.raises(error, match=message):
        indexer_topk(**{"q": q, "weights": weights, "k": k, "topk": 3, **changes})


def test_bad_losses():
    with pytest.raises(ValueError, match=r"target must have shape \[T=6, K=3\]"):
        indexer_kl_loss(q, weights, k, indices, probs[:, :2])
    with pytest.raises(ValueError, match="probs must have shape"):
        indexer_kl_loss(q, weights, k, indices, probs, probs=probs[:2])
    with pytest.raises(ValueError, match="reduction must be"):
        indexer_kl_loss(q, weights, k, indices, probs, reduction="batchmean")
    with pytest.raises(TypeError, match="target must be a function"):
        dense_indexer_kl_loss(q, weights, k, probs)
    with pytest.raises(ValueError, match=r"target's result must have shape \[T=6, K=6\]"):
        dense_indexer_kl_loss(q, weights, k, lambda queries: probs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "topk", "message"),
    [
        (129, 16, 4, "128 heads"),
        (2, 264, 4, "to 256, got 264"),
        (2, 16, 8193, "at most 8192 .* got 8193"),
    ],
)
def test_gpu_limits(heads, dim, topk, message):
    with pytest.raises(ValueError, match=message):
        indexer_topk(*make_inputs(4, heads, dim, dtype=torch.bfloat16, device="cuda"), topk)


def test_sizes_may_come_from_numpy():
    assert torch.equal(indexer_topk(q, weights, k, np.int64(3))[0], indices)
    target = lambda part: torch.ones(len(q), len(k))[part]  # noqa: E731
    losses = [dense_indexer_kl_loss(q, weights, k, target, slice_size=n) for n in (np.int32(2), 2)]
    assert torch.equal(*losses)


def test_a_scale_format_is_honoured_or_refused():
    inputs = make_inputs(6, 2, 16)
    with pytest.raises(ValueError, match="scale_fmt must be None or 'ue8m0', got 'e8m0'"):
        indexer_topk(*inputs, 2, fp8=True, scale_fmt="e8m0")
    with pytest.raises(ValueError, match="scale_fmt='ue8m0' needs fp8=True"):
        indexer_topk(*inputs, 2, scale_fmt="ue8m0")


def test_repeated_indices_warn():
    with pytest.warns(UserWarning, match="name a key twice"):
        indexer_kl_loss(*make_inputs(6, 2, 16), torch.zeros(6, 2).int(), torch.ones(6, 2))
