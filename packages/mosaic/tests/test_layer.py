import math
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from mosaic_kernels import MosaicAttention, MosaicConfig, mosaic_attn_func

CONFIG = MosaicConfig(96, 4, 2, 1.5, True, 100.0, 32, 16, 2)
TOKENS = 70


def make_layer(config=CONFIG, tokens=TOKENS, **options):
    layer = MosaicAttention(config, **{"block_attn_only": False, **options})
    positions = (torch.rand(tokens or 0, 2) - 0.5) * torch.tensor([360, 180])
    if tokens:
        layer.q_rope.initialize_rope(positions)
        layer.k_rope.initialize_rope(positions)
    return layer, positions


def test_state_dict():
    layer, _ = make_layer(SimpleNamespace(**asdict(CONFIG)))
    tables = {f"{x}_rope.{f}_freqs": (TOKENS, 8) for x in "qk" for f in ("cos", "sin")}
    assert {name: tuple(x.shape) for name, x in layer.state_dict().items()} == {
        "to_q.weight": (64, 96),
        "to_k.weight": (32, 96),
        "to_v.weight": (32, 96),
        "to_o.weight": (96, 64),
        "to_strategy_combine_mlp.weight": (12, 96),
        **tables,
    }
    local = MosaicAttention(replace(CONFIG, rope=False), True)
    assert list(local.state_dict()) == [f"to_{x}.weight" for x in "qkvo"]
    assert local(torch.randn(5, 2, 96)).shape == (5, 2, 96)


def test_it_follows_its_description():
    layer, positions = make_layer()
    x = torch.randn(TOKENS, 2, 96)
    rates = [100.0 ** (-4 * i / 16) for i in range(4)]
    angles = [[math.radians(p) * rate for p in place for rate in rates] for place in positions]
    turn = torch.polar(torch.ones(()), torch.tensor(angles))[:, None]
    q, k, v = (
        f(x.transpose(0, 1)).view(2, TOKENS, -1, 16) for f in (layer.to_q, layer.to_k, layer.to_v)
    )
    q, k = (
        torch.view_as_real(torch.complex(y[..., ::2], y[..., 1::2]) * turn).flatten(3)
        for y in (q, k)
    )
    logits = layer.to_strategy_combine_mlp(x.transpose(0, 1))
    weights = torch.stack([logits[..., branch::3] for branch in range(3)]).softmax(0)[..., None]
    out = mosaic_attn_func(q, k, v, weights, 32, 16, 2, False)
    torch.testing.assert_close(layer(x), layer.to_o(out.flatten(2)).transpose(0, 1))


@pytest.mark.parametrize("saved_tables", [False, True])
@pytest.mark.parametrize("own_tokens", [None, TOKENS, 9])
def test_loading_with_or_without_tables(device, saved_tables, own_tokens):
    source, positions = make_layer()
    state = {k: v for k, v in source.state_dict().items() if saved_tables or "rope" not in k}
    layer = make_layer(tokens=own_tokens)[0].to(device)
    layer.load_state_dict(state)
    if not saved_tables:
        assert own_tokens is None or len(layer.q_rope.cos_freqs) == own_tokens
        layer.q_rope.initialize_rope(positions)
        layer.k_rope.initialize_rope(positions)
    torch.testing.assert_close(layer.state_dict(), source.to(device).state_dict())


def test_loading_into_a_layer_on_the_meta_device():
    source, _ = make_layer()
    with torch.device("meta"):
        layer = MosaicAttention(CONFIG, False)
    layer.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(TOKENS, 1, 96)
    assert torch.equal(layer.to("cpu")(x), source(x))


def test_half_a_table_or_another_width_is_refused():
    state = make_layer()[0].state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        make_layer(tokens=None)[0].load_state_dict({**state, "q_rope.cos_freqs": torch.ones(70, 4)})
    del state["q_rope.sin_freqs"]
    with pytest.raises(RuntimeError, match=r"q_rope\.sin_freqs"):
        make_layer(tokens=None)[0].load_state_dict(state)


def test_casting_leaves_the_tables_exact():
    layer, _ = make_layer()
    table = layer.q_rope.cos_freqs.clone()
    assert torch.equal(layer.bfloat16().q_rope.cos_freqs, table)
    assert layer(torch.randn(TOKENS, 1, 96).bfloat16()).dtype == torch.bfloat16


def test_errors():
    with pytest.raises(RuntimeError, match="initialize_rope"):
        make_layer(tokens=None)[0](torch.randn(TOKENS, 1, 96))
    with pytest.raises(ValueError, match="70 tokens given to initialize_rope, got 1"):
        make_layer()[0](torch.randn(1, TOKENS, 96))
    with pytest.raises(ValueError, match="gqa_ratio must divide"):
        make_layer(replace(CONFIG, gqa_ratio=3))
    with pytest.raises(ValueError, match="multiple of 4, got 6"):
        make_layer(replace(CONFIG, qkv_compress_ratio=4))


def test_an_ensemble_under_fp16_autocast_and_reduce_overhead(device):
    torch.compiler.reset()
    config = replace(CONFIG, dim=256, qkv_compress_ratio=1, sparse_block_size=64)
    layer = make_layer(config, 200)[0].to(device)
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(layer, fullgraph=True, **options)
    for _ in range(3):  # the third call replays a graph
        x, results = torch.randn(200, 24, 256, device=device), []
        for model in (layer, compiled):
            with torch.autocast(device, torch.float16):
                out = model(x)
            grads = torch.autograd.grad(out.float().square().sum(), list(layer.parameters()))
            results.append([y.float().clone() for y in (out, *grads)])
        for eager, traced in zip(*results, strict=True):
            assert (eager - traced).norm() < 0.02 * eager.norm()


def test_batch_first():
    (layer, _), (other, _) = make_layer(), make_layer(batch_first=True)
    other.load_state_dict(layer.state_dict())
    x = torch.randn(2, TOKENS, 96)
    torch.testing.assert_close(other(x), layer(x.transpose(0, 1)).transpose(0, 1))


def test_biases_and_a_scale():
    config = replace(CONFIG, rope=False)
    layer = MosaicAttention(config, False, bias=True, softmax_scale=0.5)
    doubled, x = MosaicAttention(config, False, bias=True), torch.randn(TOKENS, 2, 96)
    weights = layer.state_dict()
    assert sum(name.endswith("bias") for name in weights) == 5
    doubled.load_state_dict({name: 2 * y if "to_q" in name else y for name, y in weights.items()})
    torch.testing.assert_close(layer(x), doubled(x))
