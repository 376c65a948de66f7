"""The layer against flash-linear-attention's, and against itself under padding and decoding."""

import pytest
import torch
import torch.nn.functional as F

from deltaformer_kernels import DeltaFormerAttention, DeltaFormerCache, reference
from deltaformer_kernels._shared.accuracy import assert_accurate
from deltaformer_kernels._shared.layers import rope_tables

OPTIONS = [{}, {"num_kv_heads": 1, "qkv_bias": True, "qk_norm": True, "rope_theta": 500.0}]


def make_layer(**options):
    layer = DeltaFormerAttention(128, 2, **options)
    for name, weight in layer.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return layer


def from_weights(layer, x):
    """The layer's formula from its state dict alone, with RoPE as a complex product."""
    weights = {name: w.to(x.dtype) for name, w in layer.state_dict().items()}

    def linear(name, x):
        return F.linear(x, weights[f"{name}_proj.weight"], weights.get(f"{name}_proj.bias"))

    def rotated(name):
        heads = linear(name, x).unflatten(-1, (-1, 64)).double()
        if layer.qk_norm:
            heads = heads * (heads.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
            heads = heads * weights[f"{name}_norm.weight"]
        rates = layer.rope_theta ** -(torch.arange(32).double() / 32)
        angles = (torch.arange(x.shape[1])[:, None, None] * rates).to(x.device)
        turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)

    v = linear("v", x).unflatten(-1, (-1, 64))
    out = reference.dense_attn(rotated("q"), rotated("k"), v, linear("b", x), 0.125)
    return linear("o", out.flatten(2))


@pytest.mark.original_maths
@pytest.mark.parametrize("options", OPTIONS)
def test_formula(device, dtype, options):
    layer, x = make_layer(**options).to(device, dtype), torch.randn(2, 90, 128).to(device, dtype)
    out, attentions, cache = layer(x, output_attentions=True, position_ids=None)
    assert (attentions, cache) == (None, None)
    assert_accurate(out, from_weights(layer, x.double()), from_weights(layer, x))


@pytest.mark.parametrize("options", OPTIONS)
def test_state_dict_is_flas(options):
    theirs = pytest.importorskip("fla.layers.deltaformer").DeltaFormerAttention(128, 2, **options)
    ours = make_layer(**options)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.original_maths
def test_output_is_flas(options, monkeypatch):
    module = pytest.importorskip("fla.layers.deltaformer")
    naive = pytest.importorskip("fla.ops.deltaformer.naive").naive_deltaformer_attn
    # Its kernels need flash-attn; its projections, norms and RoPE do not.
    monkeypatch.setattr(module, "deltaformer_attn", lambda q, k, v, beta, **_: naive(q, k, v, beta))
    ours, x = make_layer(**options).cuda(), torch.randn(2, 90, 128, device="cuda")
    theirs = module.DeltaFormerAttention(128, 2, **options).cuda()
    theirs.load_state_dict(ours.state_dict())
    exact = theirs(x)[0]
    with torch.autocast("cuda", torch.bfloat16):
        out = ours(x)[0]
    assert_accurate(out, exact, from_weights(ours, x.bfloat16()))


def test_padding_and_packing_equal_separate_calls():
    layer, x = make_layer().double(), torch.randn(1, 40, 128).double()
    keep = torch.arange(40)[None] % 7 > 1
    padded = layer(x.masked_fill(~keep[..., None], torch.nan), keep)[0]
    torch.testing.assert_close(padded[keep], layer(x[keep][None])[0][0])
    assert not padded[~keep].any()

    x[:, 35:] = torch.nan
    packed = layer(x, cu_seqlens=torch.tensor([0, 15, 35]))[0]
    separate = [layer(x[:, :15])[0], layer(x[:, 15:35])[0], torch.zeros(1, 5, 128)]
    torch.testing.assert_close(packed, torch.cat(separate, 1))
    (padded + packed).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


@pytest.mark.parametrize("indices", [(0, 1), (None, None)])
def test_one_cache_serves_all_layers(indices):
    layers = [make_layer(layer_idx=index, **OPTIONS[1]).double() for index in indices]
    x, mask = torch.randn(2, 20, 128).double(), torch.ones(2, 20)
    mask[0, :4] = mask[1, 9:12] = 0

    def model(x, mask, cache=None, use_cache=False):
        for layer in layers:
            out, _, cache = layer(x, mask, cache, use_cache=use_cache)
            x = x + out
        return x, cache

    outs, cache = [], None
    for start, end in ((0, 12), (12, 13), (13, 20)):
        out, cache = model(x[:, start:end], mask[:, :end], cache, use_cache=True)
        outs.append(out)
    torch.testing.assert_close(torch.cat(outs, 1), model(x, mask)[0])


@pytest.mark.parametrize("beams", [1, 3])
def test_generating_inside_flas_model(beams, monkeypatch):
    modeling = pytest.importorskip("fla.models.deltaformer.modeling_deltaformer")
    monkeypatch.setattr(modeling, "DeltaFormerAttention", DeltaFormerAttention)
    sizes = {"vocab_size": 50, "hidden_size": 64, "num_heads": 2, "num_hidden_layers": 2}
    config = modeling.DeltaFormerConfig(**sizes, initializer_range=0.2, fuse_norm=False)
    model = modeling.DeltaFormerForCausalLM(config).eval()
    for block in model.model.layers:  # its own needs a GPU
        monkeypatch.setattr(block.mlp, "forward", lambda x, **unused: x.tanh())
    mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
    inputs = {"input_ids": torch.randint(3, 50, (2, 9)), "attention_mask": mask, "num_beams": beams}
    inputs.update(max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    cached, plain = (model.generate(**inputs, use_cache=x).logits for x in (True, False))
    torch.testing.assert_close(cached, plain, atol=1e-4, rtol=1e-4)


def test_compiles_whole():
    layer, x = make_layer(**OPTIONS[1]), torch.randn(1, 40, 128)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for padding in ({"attention_mask": x[..., 0] > 0}, {"cu_seqlens": torch.tensor([0, 9, 38])}):
        torch.testing.assert_close(compiled(x, **padding)[0], layer(x, **padding)[0])


def test_bad_arguments():
    with pytest.raises(ValueError, match="got 100 and 3"):
        DeltaFormerAttention(100, 3)
    layer, x = make_layer(), torch.randn(1, 4, 128)
    with pytest.raises(ValueError, match="hidden_size=128"):
        layer(x[..., :64])
    with pytest.raises(ValueError, match="attention_mask must have shape"):
        layer(x, torch.ones(1, 5))
    with pytest.raises(TypeError, match="past_key_values must be a DeltaFormerCache"):
        layer(x, past_key_values=())
    with pytest.raises(ValueError, match="cu_seqlens cannot be used with a cache"):
        layer(x, past_key_values=DeltaFormerCache(), cu_seqlens=torch.tensor([0, 4]))


@pytest.mark.filterwarnings("error")
def test_the_keywords_of_transformers():
    layer, x, cache = make_layer(), torch.randn(1, 40, 128), DeltaFormerCache()
    steps = [layer(part, cache=cache)[0] for part in x.split([39, 1], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), layer(x)[0])

    offsets, ids = torch.tensor([0, 15, 40]), torch.cat([torch.arange(15), torch.arange(25)])[None]
    packed = layer(x, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, position_ids=ids)[0]
    torch.testing.assert_close(packed, torch.cat([layer(y)[0] for y in x.split([15, 25], 1)], 1))

    rows = x.view(2, 20, 128)
    harmless = {"is_causal": True, "num_items_in_batch": 7, "cu_seq_lens_q": torch.arange(3) * 20}
    assert torch.equal(layer(rows, position_ids=ids[:, 15:35] + 3, **harmless)[0], layer(rows)[0])


def test_keywords_that_would_change_the_result_are_named():
    layer, x = make_layer(), torch.randn(1, 4, 128)
    for name, value in (("is_causal", False), ("position_ids", torch.tensor([[0, 1, 0, 1]]))):
        with pytest.raises(ValueError, match=name):
            layer(x, **{name: value})
    with pytest.raises(ValueError, match="one sequence"):
        layer(x.view(2, 2, 128), cu_seq_lens_q=torch.tensor([0, 1, 4]))
    with pytest.raises(TypeError, match="cache must be a DeltaFormerCache"):
        layer(x, cache=())
    with pytest.warns(UserWarning, match="ignores colour"):
        layer(x, colour=2)
    with pytest.warns(UserWarning, match="attention_mask requires a gradient, but gets none"):
        layer(x, torch.ones(1, 4, requires_grad=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("sliding_window", 4), ("window_size", (3, 0)), ("dropout_p", 0.1), ("scaling", 1.0)],
        *[(name, torch.ones(2)) for name in ("alibi_slopes", "s_aux", "seq_idx", "cu_seqlens_q")],
    ],
)
def test_another_result_is_refused(name, value, compiled):
    torch.compiler.reset()
    layer = torch.compile(make_layer(), backend="eager") if compiled else make_layer()
    with pytest.raises(ValueError, match=name):
        layer(torch.randn(1, 9, 128), **{name: value})


@pytest.mark.filterwarnings("error")
def test_neutral_keywords_and_given_rope_tables():
    layer, x = make_layer(), torch.randn(1, 9, 128)
    neutral = {"window_size": [-1, -1], "sliding_window": None, "scaling": layer.head_dim**-0.5}
    assert torch.equal(layer(x, **neutral)[0], layer(x)[0])
    tables = rope_tables(torch.arange(9)[None], layer.head_dim, 50.0, x.dtype)
    given = layer(x, position_embeddings=[table.repeat(1, 1, 2) for table in tables])[0]
    layer.rope_theta = 50.0
    torch.testing.assert_close(given, layer(x)[0])


def test_autocast_keeps_one_copy_of_the_input_unless_a_hook_watches():
    layer, x, seen = make_layer(qkv_bias=True), torch.randn(1, 9, 128, requires_grad=True), []

    def output_and_copies():
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y), lambda y: y)
        with hooks, torch.autocast("cpu", torch.bfloat16):
            out = layer(x.clone())[0]  # autocast would reuse its copy of a leaf
        return out, len({y.data_ptr() for y in saved if torch.equal(y, x[0].bfloat16())})

    out, copies = output_and_copies()
    layer.k_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0].dtype))
    watched, more_copies = output_and_copies()
    assert (copies, more_copies, seen) == (1, 4, [torch.float32])
    assert torch.equal(out, watched)
