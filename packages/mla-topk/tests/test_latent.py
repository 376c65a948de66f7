"""`latent_attn` against attention on the expanded keys and values."""

from unittest import mock

import pytest
import torch
from torch import nn

from mla_topk_kernels import latent, latent_attn
from mla_topk_kernels.absorbing import affine_map

HEADS, PLAIN, RANK, VALUE = 3, 8, 16, 24


def inputs(tokens, keys, rotary, bias=False):
    shapes = (tokens, HEADS, PLAIN), (tokens, HEADS, rotary), (keys, RANK), (keys, rotary), (HEADS,)
    *tensors, sink = (torch.randn(shape).double().requires_grad_() for shape in shapes)
    kv_b_proj = nn.Linear(RANK, HEADS * (PLAIN + VALUE), bias=bias).double()
    ranges = torch.stack([torch.arange(tokens) % 3, keys - torch.arange(tokens) % 5], 1)
    indices = torch.rand(tokens, keys).argsort()[:, :9] - 1
    return [*tensors, kv_b_proj, indices], {"key_ranges": ranges, "sink": sink}


def by_definition(q_plain, q_rotary, latents, k_rotary, kv_b_proj, indices, key_ranges, sink):
    k, v = kv_b_proj(latents).unflatten(1, (HEADS, -1)).split([PLAIN, VALUE], -1)
    scores = torch.einsum("thd,shd->ths", q_plain, k) + q_rotary @ k_rotary.T
    index = torch.arange(len(k)) - key_ranges[:, :1]
    seen = (index >= 0) & (index < key_ranges.diff())
    if indices is not None:
        seen &= (index[..., None] == indices[:, None]).any(-1)
    scores = (scores / (PLAIN + k_rotary.shape[1]) ** 0.5).masked_fill(~seen[:, None], -torch.inf)
    p = torch.cat([scores, sink.expand(len(scores), -1)[..., None]], -1).softmax(-1)[..., :-1]
    return torch.einsum("ths,shd->thd", p, v)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("rotary", [0, 8])
@pytest.mark.parametrize("form", ["absorbed", "per_head"])
def test_with_a_sink_and_more_keys_than_queries(form, rotary, dense):
    args, options = inputs(12, 30, rotary)
    args[5] = None if dense else args[5]
    results = latent_attn(*args, **options, form=form)[0], by_definition(*args, **options)
    leaves = [*args[:4], args[4].weight, options["sink"]]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in results])


@pytest.mark.parametrize("dense", [False, True])
def test_a_few_queries_without_gradients_are_decoded(dense):
    args, options = inputs(4, 50, 8)
    args[5] = None if dense else args[5]
    spy = mock.patch.object(latent, "sparse_mla_decode", wraps=latent.sparse_mla_decode)
    with spy as called:
        assert latent_attn(*args, **options)[0].requires_grad
        with torch.no_grad():
            out, _ = latent_attn(*args, **options)
    called.assert_called_once()
    torch.testing.assert_close(out, by_definition(*args, **options))


@pytest.mark.filterwarnings("ignore:the dropout in kv_b_proj")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_sink_takes_a_wrapped_kv_b_proj(dtype):
    args, options = inputs(4, 20, 8)
    *tensors, plain = (x.to(dtype) for x in args[:5])
    wrapped = nn.Sequential(nn.Dropout(0.5), plain)
    assert latent_attn(*tensors, wrapped, **options)[0].isfinite().all()
    outs = [latent_attn(*tensors, x.eval(), **options)[0] for x in (wrapped, plain)]
    torch.testing.assert_close(*outs)


@pytest.mark.parametrize("scale", [0.0527, 0.059, 0.11, 1.0])
def test_a_quantiser_with_a_fixed_scale_does_not_scale_the_map(scale):
    module = nn.Linear(512, 64, bias=False)
    module.register_forward_pre_hook(
        lambda _, x: (x[0] / scale).to(torch.float8_e4m3fn).float() * scale
    )
    weight, _ = affine_map("kv_b_proj", module, torch.randn(5, 512))
    torch.testing.assert_close(weight, module.weight, rtol=0 if scale == 1 else 0.015, atol=0)
    weight, _ = affine_map("kv_b_proj", module, torch.randn(5, 512), torch.tensor(scale))
    torch.testing.assert_close(weight, module.weight)


def test_what_it_refuses():
    args, options = inputs(4, 20, 8, bias=True)
    with pytest.raises(ValueError, match="with a sink, kv_b_proj must give the keys no bias"):
        latent_attn(*args, **options)
    with pytest.raises(ValueError, match="kv_b_proj must map 16 channels to a key of 8"):
        latent_attn(*args[:4], nn.Linear(RANK, 25, bias=False), **options)
    with pytest.raises(ValueError, match="activation_scale"):
        latent_attn(*args, **options, activation_scale=torch.ones(2))
    with pytest.raises(ValueError, match="k_rotary"):
        latent_attn(*args[:3], args[3][1:], args[4], **options)
