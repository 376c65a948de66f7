"""`latent_attn` against attention on the expanded keys and values."""

from unittest import mock

import pytest
import torch
from torch import nn

from mla_topk_kernels import latent, latent_attn
from mla_topk_kernels.up_projection import affine_map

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
@pytest.mark.original_maths
def test_with_a_sink_and_more_keys_than_queries(form, rotary, dense):
    args, options = inputs(12, 30, rotary)
    args[5] = None if dense else args[5]
    results = latent_attn(*args, **options, form=form)[0], by_definition(*args, **options)
    leaves = [*args[:4], args[4].weight, options["sink"]]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in results])


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.original_maths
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_wrapped_linear_map_is_absorbed_beside_a_sink(dtype):
    args, options = inputs(4, 20, 8)
    *tensors, plain = (x.to(dtype) for x in args[:5])
    wrapped = nn.Sequential(nn.Dropout(0.5), plain).eval()
    outs = [latent_attn(*tensors, x, **options, form="absorbed")[0] for x in (wrapped, plain)]
    torch.testing.assert_close(*outs)


class Adapted(nn.Module):
    """A linear map plus a function of its input, which nothing but a call shows."""

    def __init__(self, plain, extra):
        super().__init__()
        self.plain, self.extra = plain, [extra]

    def forward(self, x):
        return self.plain(x + self.extra[0](x))


NOT_LINEAR = {
    "slightly curved": lambda plain: Adapted(plain, lambda x: 1e-3 * x.tanh()),
    "dropout": lambda plain: nn.Sequential(nn.Dropout(0.3), plain),
    "activation": lambda plain: nn.Sequential(nn.GELU(), plain),
    "a bias beside the sink": lambda plain: Adapted(plain, torch.ones_like),
}


@pytest.mark.parametrize("kind", NOT_LINEAR)
@pytest.mark.parametrize("keys", [20, 100], ids=["per-head shapes", "absorbed shapes"])
@pytest.mark.original_maths
def test_what_is_not_linear_is_called(kind, keys):
    args, options = inputs(4, keys, 8)
    args[4], results = NOT_LINEAR[kind](args[4]), []
    for op in (lambda *x, **options: latent_attn(*x, **options)[0], by_definition):
        torch.manual_seed(1)
        out = op(*args, **options)
        results.append([out, torch.autograd.grad(out.sum(), [*args[:4], *args[4].parameters()])])
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="the absorbed form needs a kv_b_proj that is linear"):
        latent_attn(*args, **options, form="absorbed")


@pytest.mark.original_maths
def test_both_forms_agree_on_a_bias():
    args, options = inputs(4, 20, 8, bias=True)
    args[5][0], options["sink"] = -1, None
    absorbed, per_head = (latent_attn(*args, **options, form=x) for x in ("absorbed", "per_head"))
    torch.testing.assert_close(absorbed, per_head)
    assert not absorbed[0][0].any()


def in_fp8(x, scale):
    return (x.float() / scale).to(torch.float8_e4m3fn).float().mul(scale).to(x.dtype) - x


def in_dynamic_fp8(x):
    return in_fp8(x, x.float().abs().amax(-1, keepdim=True) / 448)


def in_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x / scale).round() * scale).to(x.dtype) - x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("extra", "is_linear"),
    [
        (torch.zeros_like, True),
        (in_dynamic_fp8, True),
        (in_int8, True),
        (lambda x: 0.03 * x.tanh(), False),
        (lambda x: in_dynamic_fp8(x) + 0.1 * x.tanh(), False),
        (lambda x: 0.1 * nn.functional.dropout(x), False),
        (lambda x: 0.1 * x * torch.arange(3)[:, None, None], False),
    ],
)
def test_rounding_is_told_from_the_rest(extra, is_linear, dtype):
    module = Adapted(nn.Linear(512, 256, dtype=dtype), extra)
    assert affine_map(module, torch.randn(3, 9, 512, dtype=dtype))[2] == is_linear


@pytest.mark.parametrize("scale", [0.0527, 0.059, 0.11, 1.0])
def test_a_quantiser_with_a_known_scale_is_read_exactly(scale):
    module = Adapted(nn.Linear(512, 64, bias=False), lambda x: in_fp8(x, scale))
    weight, _, is_linear = affine_map(module, torch.randn(5, 512), torch.tensor(scale))
    torch.testing.assert_close(weight, module.plain.weight)
    assert is_linear


@pytest.mark.original_maths
def test_a_compiled_call_asserts_that_it_may_absorb():
    args, options = inputs(4, 100, 8)
    compiled = torch.compile(latent_attn, fullgraph=True, backend="aot_eager")
    expected = by_definition(*args, **options)
    torch.testing.assert_close(
        compiled(*args[:4], nn.Sequential(args[4]), args[5], **options)[0], expected
    )
    args[4] = NOT_LINEAR["slightly curved"](args[4])
    with pytest.raises(RuntimeError, match="form='per_head' takes any module"):
        compiled(*args, **options)


def test_what_it_refuses():
    args, options = inputs(4, 20, 8, bias=True)
    with pytest.raises(ValueError, match="kv_b_proj must give a key of 8 channels"):
        latent_attn(*args[:4], nn.Linear(RANK, 25, bias=False), **options)
    with pytest.raises(ValueError, match="activation_scale"):
        latent_attn(*args, **options, activation_scale=torch.ones(2))
    with pytest.raises(ValueError, match="k_rotary"):
        latent_attn(*args[:3], args[3][1:], args[4], **options)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_every_form_gives_one_result_whatever_the_maths(dense, bias):
    args, options = inputs(4, 50, 8, bias)
    args[5], options["sink"] = None if dense else args[5], None
    expected = latent_attn(*args, **options, form="per_head", return_target=not dense)
    for learns in (True, False):  # without gradients, so few queries are decoded
        with torch.set_grad_enabled(learns):
            results = latent_attn(*args, **options, return_target=not dense)
        torch.testing.assert_close(results, expected, atol=1e-6, rtol=1e-6)
