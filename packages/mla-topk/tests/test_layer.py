"""The layer against the attention of transformers' models, at a tiny random config."""

import runpy
from pathlib import Path

import pytest
import torch

from mla_topk_kernels import MLAConfig, SparseMLA
from mla_topk_kernels._shared.accuracy import assert_accurate
from mla_topk_kernels._shared.tiny_models import SIZES, trace_attention

YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
TOKENS = 40


def trace(model_type, topk, **options):
    """Return our layer with the weights of a traced one, and the trace."""
    pytest.importorskip("transformers")
    seen = trace_attention(model_type, TOKENS, topk, **options)
    layer = SparseMLA(seen.config)
    loaded = layer.load_state_dict(seen.attention.state_dict(), strict=False)
    assert not loaded.missing_keys
    assert all(key.startswith("indexer.") for key in loaded.unexpected_keys)
    return layer, seen


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("options", [{}, {"attention_bias": True, "rope_parameters": YARN}])
@pytest.mark.parametrize("dense", [False, True])
def test_matches_transformers(model_type, options, dense):
    ours, seen = trace(model_type, TOKENS if dense else 8, **options)
    q, kv, latent = ours.project(seen.x, seen.rope)
    out, lse = ours.attend(q, kv, None if dense else seen.indices)
    assert lse.shape == (TOKENS, 3)
    assert ours.sm_scale == pytest.approx(seen.attention.scaling)
    torch.testing.assert_close([latent, out], [seen.latent, seen.out], atol=2e-5, rtol=1e-4)
    for result in (out, seen.out):
        result.square().mean().backward()
    for name, weight in ours.named_parameters():
        torch.testing.assert_close(
            weight.grad, seen.attention.get_parameter(name).grad, atol=2e-5, rtol=1e-4
        )


def test_under_autocast(device):
    layer, seen = trace("deepseek_v32", 8)
    x, rope = seen.x, seen.rope
    with torch.autocast("cpu", torch.bfloat16):
        baseline = layer(x, rope, seen.indices)[0]
    inputs = x.to(device), [part.to(device) for part in rope], seen.indices.to(device)
    with torch.autocast(device, torch.bfloat16):
        out = layer.to(device)(*inputs)[0]
    assert out.dtype == torch.bfloat16
    assert_accurate(out, seen.out, baseline)
    assert (out.cpu() - seen.out).norm() < 0.03 * seen.out.norm()


def test_the_released_models_scale():
    with torch.device("meta"):
        assert SparseMLA(MLAConfig(rope_parameters=YARN)).sm_scale == pytest.approx(
            0.1352, abs=1e-4
        )


def test_packed_and_decoded_equal_separate_calls():
    layer, x, rope = SparseMLA(MLAConfig(**SIZES)), torch.randn(20, 48), torch.randn(2, 20, 8)
    packed = layer(x, rope, offsets=torch.tensor([0, 7, 20]))[0]
    torch.testing.assert_close(packed[7:], layer(x[7:], rope[:, 7:])[0])
    q, kv, _ = layer.project(x, rope)
    last = layer.attend(q[-1:], kv, key_ranges=torch.tensor([[7, 20]]))[0]
    torch.testing.assert_close(last, packed[-1:])


def test_bad_arguments():
    with pytest.raises(ValueError, match="attention_dropout must be 0"):
        SparseMLA(MLAConfig(**SIZES, attention_dropout=0.1))
    layer = SparseMLA(MLAConfig(**SIZES))
    with pytest.raises(ValueError, match="hidden_states must have shape"):
        layer.project(torch.zeros(1, 5, 48), torch.zeros(2, 5, 8))
    with pytest.raises(ValueError, match=r"position_embeddings must have shape \[T=5, rope=8\]"):
        layer.project(torch.zeros(5, 48), torch.zeros(2, 5, 4))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples/sparse_step.py"), run_name="__main__")
    assert "[512, 64], with rows summing to 1.00" in capsys.readouterr().out
