import pytest
import torch
import torch.nn.functional as F

from qksparse_kernels import HashAttention, QKSparseAttention, lsh_buckets, reference


def by_description(layer, x, buckets_of, allow_self):
    q, v = (y.view(2, 40, 3, 8) for y in layer.c_attn(x).split(24, dim=-1))
    out = reference.dense_attn(
        q, F.normalize(q, dim=-1), v, *buckets_of(q), None, allow_self, 8**-0.5
    )
    return layer.c_proj(out.flatten(2))


def test_qk_sparse_with_masks():
    layer, x, masks = (
        QKSparseAttention(24, 3),
        torch.randn(2, 40, 24),
        torch.randint(2, (2, 2, 40, 3)),
    )
    torch.testing.assert_close(
        layer(x, *masks), by_description(layer, x, lambda q: masks - 1, True)
    )


@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_the_drop_rate_applies_in_evaluation_too(rate):
    out = QKSparseAttention(8, 1, rate).eval()(torch.randn(1, 2000, 8))
    assert (out == 0).all(-1).float().mean().item() == pytest.approx(rate, abs=0.04)


def test_hash_attention():
    layer, x, rotations = (
        HashAttention(24, 3, 4, bias=True),
        torch.randn(2, 40, 24),
        torch.randn(3, 8, 2),
    )
    expected = by_description(
        layer, x, lambda q: [lsh_buckets(q, 4, rotations=rotations)] * 2, False
    )
    torch.testing.assert_close(layer(x, rotations=rotations), expected)


@pytest.mark.parametrize("kind", [QKSparseAttention, HashAttention])
def test_compiled_under_autocast_on_packed_sequences(device, kind):
    torch.compiler.reset()
    layer, x = kind(128, 2).to(device), torch.randn(1, 90, 128, device=device, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.float16):
        out = compiled(x, cu_seqlens=torch.tensor([0, 50, 90], device=device))
    out[:, 50:].sum().backward()
    assert x.grad[:, 50:].any()
    assert not x.grad[:, :50].any()
    assert list(layer.state_dict()) == ["c_attn.weight", "c_proj.weight"]


def test_fixed_rotations_repeat_and_are_saved():
    layer, loaded = (HashAttention(24, 3, 4, fixed_rotations=True).eval() for _ in range(2))
    loaded.load_state_dict(layer.state_dict())
    x = torch.randn(2, 40, 24)
    assert torch.equal(layer(x), loaded(x))
    assert torch.equal(layer(x), layer(x, rotations=layer.state_dict()["rotations"]))


def test_the_keys_rotations_hash_their_groups_of_queries():
    q, rotations = torch.randn(1, 50, 6, 8), torch.randn(2, 8, 4)
    expected = [lsh_buckets(q[:, :, [h]], 8, rotations=rotations[[h // 3]]) for h in range(6)]
    assert torch.equal(lsh_buckets(q, 8, rotations=rotations), torch.cat(expected, 2))
