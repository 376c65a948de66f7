import math

import pytest
import torch

from mla_topk_kernels import (
    attention_target,
    flash_mla_sparse_fwd,
    sparse_mla,
    sparse_mla_topk_reducesum_interface,
)
from mla_topk_kernels._shared.accuracy import assert_accurate
from mla_topk_kernels.absorbed.testing import make_inputs


def test_reducesum_interface(device, dtype):
    q, kv, indices, *_ = make_inputs(80, 64, 32, dtype=dtype, device=device)
    offsets = torch.tensor([0, 30, 80], device=device)
    lse = sparse_mla(q, kv, indices, offsets)[1]
    result = sparse_mla_topk_reducesum_interface(
        q, kv[:, None], indices[:, None], lse, offsets, 512
    )
    assert torch.equal(result, attention_target(q, kv, indices, lse, offsets)[:, None])


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.original_maths
def test_flash_mla_conventions(device, dtype, heads):
    q, kv, *_ = make_inputs(6, heads, 1, keys=90, dtype=dtype, device=device)
    indices = torch.rand(6, 110, device=device).argsort()[:, :100] - 5  # from -5 to past S
    lengths = torch.tensor([100, 0, 70, 9, 500, 64], device=device)
    sink = torch.randn(heads, device=device)
    sink[:2] = torch.tensor([math.inf, -math.inf])
    valid = (indices >= 0) & (indices < 90) & (torch.arange(100, device=device) < lengths[:, None])

    def expected(q, kv):
        keys = kv[indices.clamp(0, 89)]
        scores = (0.05 * q @ keys.mT).double().masked_fill(~valid[:, None], -math.inf)
        lse = scores.logsumexp(-1)
        p = (scores.softmax(-1) * (lse - sink).sigmoid()[..., None]).nan_to_num()
        return p.to(q.dtype) @ keys[..., :512], scores.amax(-1), lse.nan_to_num(neginf=math.inf)

    results = flash_mla_sparse_fwd(q, kv[:, None], indices[:, None], 0.05, 512, sink, lengths)
    for trio in zip(results, expected(q.double(), kv.double()), expected(q, kv), strict=True):
        assert_accurate(*trio)
    assert results[1][1].isneginf().all()
    assert results[2][1].isposinf().all()


def test_the_prefill_writes_to_out(device, dtype):
    q, kv = (torch.randn(4, n, 64, dtype=dtype, device=device) for n in (2, 1))
    inputs = q, kv, torch.arange(4, device=device).expand(4, 1, 4), 0.1, 32
    out = q.new_empty(4, 5, 32)[:, :2]
    assert flash_mla_sparse_fwd(*inputs, out=out)[0] is out
    assert torch.equal(out, flash_mla_sparse_fwd(*inputs)[0])
    with pytest.raises(ValueError, match="out must have shape"):
        flash_mla_sparse_fwd(*inputs, out=q)
