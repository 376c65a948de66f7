import pytest
import torch

from qksparse_kernels import (
    HashAttention,
    QKSparseAttention,
    hash_sparse_attn,
    lsh_buckets,
    qk_sparse_attn,
)
from qksparse_kernels.testing import make_inputs, random_buckets

(Q, K, V), _ = make_inputs(1, 10, 4, 8, kv_heads=2)
Q_IDS, K_IDS = random_buckets([Q, K], 2)
CALLS = {
    "qk": (qk_sparse_attn, {"q": Q, "k": K, "v": V, "q_keep": Q_IDS, "k_keep": K_IDS}),
    "hash": (hash_sparse_attn, {"q": Q, "k": K, "v": V, "q_bucket": Q_IDS, "k_bucket": K_IDS}),
    "lsh": (lsh_buckets, {"x": Q, "n_buckets": 4}),
    "qk layer": (QKSparseAttention, {"embed_dim": 8, "num_heads": 2}),
    "hash layer": (HashAttention, {"embed_dim": 8, "num_heads": 2}),
}
TWO_ROWS = {name: torch.cat([x, x]) for name, x in CALLS["qk"][1].items()}


@pytest.mark.parametrize(
    ("call", "change", "error", "message"),
    [
        ("qk", {"v": V[:, 1:]}, ValueError, r"v must have shape \[B=1, T=10"),
        ("qk", {"k": K.double()}, TypeError, "k must have q's dtype"),
        ("qk", {"k_keep": Q_IDS}, ValueError, r"k_keep must have shape \[B=1, T=10, Hkv=2\]"),
        ("qk", {"q_keep": None}, TypeError, "q_keep must be a tensor"),
        ("qk", {"q_keep": Q_IDS.to("meta")}, ValueError, "q_keep must be on q's device"),
        ("qk", {"cu_seqlens": torch.tensor([0, 11])}, ValueError, "cu_seqlens must start at 0"),
        ("qk", {**TWO_ROWS, "cu_seqlens": torch.tensor([0, 5])}, ValueError, "got B=2"),
        ("qk", {"softcap": 0.0}, ValueError, "softcap must be positive, or None"),
        ("hash", {"softcap": torch.tensor(5.0)}, TypeError, "softcap must be a number or None"),
        ("hash", {"q_bucket": Q_IDS.float()}, TypeError, "q_bucket must be torch"),
        ("hash", {"k_bucket": K_IDS.long() + 2**31}, ValueError, r"k_bucket must be below 2\^31"),
        ("lsh", {"n_buckets": 5}, ValueError, "n_buckets must be even, got 5"),
        ("lsh", {"n_buckets": 0}, ValueError, "n_buckets must be at least 2"),
        ("lsh", {"rotations": torch.ones(4, 8, 4)}, ValueError, "rotations must have shape"),
        ("qk layer", {"drop_rate": 1.5}, ValueError, "drop_rate must be between 0 and 1"),
        ("hash layer", {"num_heads": 3}, ValueError, "num_heads must divide embed_dim"),
    ],
)
def test_bad_arguments(call, change, error, message):
    function, arguments = CALLS[call]
    with pytest.raises(error, match=message):
        function(**{**arguments, **change})


@pytest.mark.gpu
def test_what_cuda_refuses():
    q, k, v, *ids = (x.cuda() for x in (Q, K, V, Q_IDS, K_IDS))
    with pytest.raises(TypeError, match=r"\.bfloat16\(\)"):
        qk_sparse_attn(q, k, v, *ids)
    with pytest.raises(ValueError, match="multiple of 8"):
        qk_sparse_attn(*(x[..., :4].half() for x in (q, k, v)), *ids)


def test_a_mask_that_requires_a_gradient_warns():
    with pytest.warns(UserWarning, match="k_keep requires a gradient, but gets none"):
        qk_sparse_attn(Q, K, V, Q_IDS, K_IDS.float().requires_grad_())


def test_a_projection_that_is_cut_by_columns():
    layer = HashAttention(8, 2)
    layer.c_attn = torch.nn.Linear(8, 8)
    with pytest.raises(ValueError, match=r"c_attn's result must have shape \[B, T, 2E=16\]"):
        layer(torch.ones(1, 3, 8))
