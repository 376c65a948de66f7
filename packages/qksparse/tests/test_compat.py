import pytest
import torch
import torch.nn.functional as F

from qksparse_kernels import compat, hash_sparse_attn, qk_sparse_attn
from qksparse_kernels._shared.dev.testing import assert_same_but_for_rounding, output_and_gradients
from qksparse_kernels.testing import make_inputs, random_buckets, random_masks


def test_compact_and_pad_index():
    mask = torch.tensor([[0.0, 1], [1, 0], [0, 0], [1, 0]])[None]
    v = torch.arange(8.0).view(1, 4, 2, 1)
    compacted, index, counts = compat.compact(mask, v)
    assert index.tolist() == [[[1, 0], [3, 1]]]
    assert counts.tolist() == [[2, 1]]
    assert compacted.flatten().tolist() == [2, 1, 6, 3]
    again, _, no_counts = compat.compact(mask, v, index=index)
    assert torch.equal(again, compacted)
    assert no_counts is None
    padded = compat.pad_index(index, counts, pad_idx=1e9)
    assert padded.dtype == torch.int32
    assert padded.tolist() == [[[1, 0], [3, 10**9]]]
    own = index.int()
    assert compat.pad_index(own, counts)[0, 1, 1] == -1
    assert own[0, 1, 1] == 1


@pytest.mark.original_maths
def test_the_research_pipeline_gives_our_op(device, dtype):
    inputs, grad_out = make_inputs(2, 150, 3, 64, dtype=dtype, device=device)
    q_keep, k_keep = random_masks(inputs, torch.tensor([0.2, 0.5, 0.9], device=device))

    def pipeline(q, k, v):
        own_q, q_index, q_counts = compat.compact(q_keep, q)
        own_k, k_index, k_counts = compat.compact(k_keep, k)
        own_v, *_ = compat.compact(k_keep, v, k_index)
        indices = compat.pad_index(q_index, q_counts), compat.pad_index(k_index, k_counts, 1e9)
        out = compat.attention(*(x.transpose(1, 2) for x in (own_q, own_k, own_v, *indices)), 0.125)
        return torch.zeros_like(q).scatter(
            1, q_index[..., None].expand_as(own_q), out.transpose(1, 2)
        )

    expected = output_and_gradients(lambda *x: qk_sparse_attn(*x, q_keep, k_keep), inputs, grad_out)
    assert_same_but_for_rounding(output_and_gradients(pipeline, inputs, grad_out), expected)


def test_attention_fn():
    (q, k, v), _ = make_inputs(1, 1000, 2, 8)
    expected = qk_sparse_attn(q, F.normalize(k, dim=-1), v, *random_masks([q, k], 0))
    torch.testing.assert_close(compat.attention_fn(q, k, v, 0), expected)
    dropped = (compat.attention_fn(q, k, v, sparsity=0.7) == 0).all(-1).float().mean()
    assert dropped.item() == pytest.approx(0.7, abs=0.04)


def test_dynamic_sparse_attention():
    inputs, _ = make_inputs(1, 30, 2, 8)
    ids = random_buckets(inputs, 2)
    assert torch.equal(
        compat.dynamic_sparse_attention(*inputs, *ids), hash_sparse_attn(*inputs, *ids)
    )
    result = compat.dynamic_sparse_attention(*inputs, *ids, 0.5, "qk")
    assert torch.equal(result, qk_sparse_attn(*inputs, *ids, scale=0.5))
    with pytest.raises(ValueError, match="'hash' or 'qk', got 'lsh'"):
        compat.dynamic_sparse_attention(*inputs, *ids, sparsity_mode="lsh")


def where_visible(q, k, v, visible):
    """Attention on `[B,H,T,D]` at the default scale."""
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize(("queries", "keys"), [(30, 30), (20, 30), (30, 20)])
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.original_maths
def test_the_hash_files_calls_at_any_lengths(queries, keys, per_head):
    q, k, v = (torch.randn(2, 3, tokens, 8) for tokens in (queries, keys, keys))
    torch.manual_seed(1)
    rotations = F.normalize(torch.randn(3 if per_head else 1, 8, 2), dim=1)
    q_hash, k_hash = (torch.cat([x @ rotations, -x @ rotations], -1).argmax(-1) for x in (q, k))
    same, i, j = q_hash[..., None] == k_hash[:, :, None], torch.arange(queries), torch.arange(keys)
    expected = where_visible(q, k, v, same & (i[:, None] > j))
    for call in (
        lambda: compat.hash_attention_fn(q, k, v, 4, per_head),
        lambda: compat.attention_fn(q, k, v, 4, per_head, None),
        lambda: compat.attention_fn(q, k, v, nb_hash=4, hashes_per_head=per_head),
    ):
        torch.manual_seed(1)
        torch.testing.assert_close(call(), expected)

    (q_sorted, q_idx), (k_sorted, k_idx) = (x.sort(stable=True) for x in (q_hash, k_hash))
    by_bucket = [x.take_along_dim(i[..., None], 2) for x, i in ((q, q_idx), (k, k_idx), (v, k_idx))]
    out = compat.attention(*by_bucket, q_idx, k_idx, q_sorted, k_sorted, 8**-0.5)
    torch.testing.assert_close(out, expected.take_along_dim(q_idx[..., None], 2))

    for mode, pairs in (("hash", same), ("qk", (q_hash[..., None] * k_hash[:, :, None]) != 0)):
        inputs = (x.transpose(1, 2) for x in (q, k, v, q_hash, k_hash))
        out = compat.dynamic_sparse_attention(*inputs, sparsity_mode=mode).transpose(1, 2)
        torch.testing.assert_close(out, where_visible(q, k, v, pairs & (i[:, None] >= j)))
