"""What diffusion models need: other keys than queries, shared and uneven lists, and `order`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mosaic_kernels import (
    MosaicAttention,
    MosaicConfig,
    attn_topk,
    block_means,
    grid_order,
    mosaic_attn_func,
    mosaic_sparse_attn,
    reference,
)
from mosaic_kernels._shared.dev.testing import (
    assert_op_accurate,
    assert_same_but_for_rounding,
    deterministic,
    output_and_gradients,
)
from mosaic_kernels._shared.layers import without_padding
from mosaic_kernels.testing import assert_sparse_matches_definition, make_inputs

pytestmark = pytest.mark.interpreted


def cross_inputs(tokens, keys, dtype, device, batch=2):
    (q, *_), grad_out = make_inputs(batch, tokens, 2, 64, dtype=dtype, device=device)
    (_, k, v, _), _ = make_inputs(batch, keys, 1, 64, dtype=dtype, device=device, seed=1)
    shape = batch, -(-tokens // 64), 1, 3
    return [q, k, v], grad_out, torch.randint(-1, keys // 64 + 2, shape, device=device)


@pytest.mark.parametrize(("tokens", "keys"), [(70, 0), (0, 70), (300, 7), (1, 200), (70, 330)])
def test_ragged_cross_attention(device, dtype, tokens, keys):
    assert_sparse_matches_definition(*cross_inputs(tokens, keys, dtype, device), 64)


@pytest.mark.parametrize(("tokens", "keys"), [(70, 200), (200, 70)])
def test_ragged_cross_attention_in_a_fixed_order(device, dtype, tokens, keys):
    with deterministic():
        assert_sparse_matches_definition(*cross_inputs(tokens, keys, dtype, device), 64)


@pytest.mark.original_maths
def test_every_block_gives_pytorchs_attention():
    (q, k, v), *_ = cross_inputs(50, 90, torch.float64, "cpu")
    keep, every = torch.rand(2, 90) > 0.3, torch.arange(6).expand(1, 4, 1, 6)
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*by_head, keep[:, None, None], enable_gqa=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)  # which takes no fp64
        out = mosaic_sparse_attn(q, k, v, every, 16, key_mask=keep)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_ragged_key_mask_with_an_order_for_each_side(device, dtype):
    inputs, grad_out, indices = cross_inputs(100, 210, dtype, device)
    keep = torch.rand(2, 210, device=device) > 0.3
    keep[1] = False
    of_q, of_k = (torch.randperm(n, device=device) for n in (100, 210))

    def op(q, k, v):
        k, v = (without_padding(x, keep, torch.nan) for x in (k, v))
        return mosaic_sparse_attn(q, k, v, indices, 64, key_mask=keep, order=(of_q, of_k.int()))

    def definition(q, k, v):
        arranged = q[:, of_q], k[:, of_k], v[:, of_k]
        out, _ = reference.dense_attn(*arranged, indices, 64, 0.125, keep[:, of_k])
        return out[:, of_q.argsort()]

    named = dict(zip("qkv", inputs, strict=True))
    _, _, grad_k, grad_v = assert_op_accurate(op, definition, named, grad_out)
    assert not grad_k[~keep].any()
    assert not grad_v[~keep].any()


def test_lse_follows_the_order(device, dtype):
    (q, k, v), grad_out, indices = cross_inputs(100, 100, dtype, device, batch=1)
    indices[..., 0] = 1
    order = torch.randperm(100)  # on the CPU, whatever the device

    def definition(q, k):
        arranged = q[:, order], k[:, order], v[:, order].to(k.dtype)
        return reference.dense_attn(*arranged, indices, 64, 0.125)[1][:, order.argsort()]

    assert_op_accurate(
        lambda q, k: mosaic_sparse_attn(q, k, v, indices, 64, return_lse=True, order=order)[1],
        definition,
        {"q": q, "k": k},
        grad_out[..., 0],
    )


@pytest.mark.parametrize("shape", [(1, 2, 2, 1), (2, 2, 1, 1), (1, 2, 1, 1)])
def test_rows_and_heads_share_a_pattern(device, dtype, shape):
    inputs, grad_out = make_inputs(2, 100, 2, 64, dtype=dtype, device=device)
    assert_sparse_matches_definition(inputs, grad_out, torch.randint(2, shape, device=device), 64)


@pytest.mark.parametrize("size", [64, 256, 16])
def test_ragged_text_that_sees_all_and_is_seen_by_all(device, dtype, size):
    blocks = 11 if size < 256 else 3
    inputs, grad_out = make_inputs(
        1, size * blocks - 140 * size // 256, 2, 64, dtype=dtype, device=device
    )
    indices = torch.full((1, blocks, 1, 40), -1, device=device)
    indices[0, :, 0, 35] = blocks - 1
    indices[0, -1, 0, 5 : 5 + blocks] = torch.arange(blocks)
    indices[0, -1, 0, 34] = 0  # a repeat, from an earlier chunk of the row
    assert_sparse_matches_definition(inputs, grad_out, indices, size)


def test_long_rows_start_first_and_long_lists_are_cut(kernel_device):
    from mosaic_kernels.kernels.invert import invert
    from mosaic_kernels.kernels.lists import distinct_blocks

    indices = torch.full((1, 40, 2, 40), -1, dtype=torch.int32, device=kernel_device)
    indices[..., 0], indices[0, 30, 1] = 7, torch.arange(40)
    lists = distinct_blocks(indices, 40)
    assert lists.turns.flatten().tolist() == [70, *range(70), *range(71, 80)]
    _, tables, parts = invert(lists.blocks, 40)
    block, start, end = tables[0, 1, : 3 * parts].view(-1, 3).T
    assert (end - start)[block == 7].tolist() == [8] * 5


@pytest.mark.parametrize(("rows", "blocks"), [(3, 0), (70, 5), (5, 70)])
def test_ragged_topk_of_other_keys(device, rows, blocks):
    q, k = torch.randn(2, rows, 4, 24, device=device), torch.randn(2, blocks, 2, 24, device=device)
    keep = torch.rand(2, blocks, device=device) > 0.3
    expected = reference.topk(q.double(), k.double(), 6, False, keep)
    assert expected.shape == (2, rows, 2, 6)
    assert torch.equal(attn_topk(q, k, 6, attention_mask=keep), expected)


@pytest.mark.parametrize("plain", [True, False])
def test_ragged_means(device, dtype, plain):
    (x, *_), _ = make_inputs(2, 100, 3, 24, dtype=dtype, device=device)
    keep = None if plain else torch.rand(2, 100, device=device) > 0.5
    order = None if plain else torch.randperm(100, device=device)

    def definition(x):
        if plain:
            return reference.pool(x, 48)
        return reference.pool(x[:, order], 48, keep[:, order])

    def op(x):
        return block_means(
            without_padding(x, keep, torch.nan), 48, attention_mask=keep, order=order
        )

    assert_op_accurate(op, definition, {"x": x}, torch.randn(2, 3, 3, 24, device=device))


@pytest.mark.parametrize(
    ("options", "masked"),
    [((2, True), True), ((0, False), True), ((2, False), False), ((2, False), True)],
)
def test_ragged_branches_in_an_order(device, dtype, options, masked):
    inputs, grad_out = make_inputs(2, 210, 2, 64, kv_heads=1, dtype=dtype, device=device)
    order = grid_order((14, 15), 64, device=device)
    keep = torch.rand(2, 210, device=device) > 0.2 if masked else None

    def by_hand(q, k, v, weights):
        mask = keep[:, order] if masked else None
        arranged = q[:, order], k[:, order], v[:, order], weights[:, :, order]
        return mosaic_attn_func(*arranged, 100, 64, *options, attention_mask=mask)[
            :, order.argsort()
        ]

    def in_place(*x):
        return mosaic_attn_func(*x, 100, 64, *options, attention_mask=keep, order=order)

    run = partial(output_and_gradients, inputs=inputs, grad_out=grad_out)
    assert_same_but_for_rounding(run(in_place), run(by_hand))


def test_the_layer_takes_an_order():
    layer = MosaicAttention(
        MosaicConfig(32, 2, block_attn_size=32, sparse_block_size=16, sparse_block_count=1), False
    )
    x, order = torch.randn(48, 1, 32), grid_order((6, 8), 16)
    torch.testing.assert_close(layer(x, order=order)[order], layer(x[order]))


@pytest.mark.parametrize("size", [128, 64, 16])
def test_ragged_keys_that_all_or_none_choose(device, dtype, size):
    """Without groups, only the keys whose list is cut get their gradients through the sums."""
    tokens, batch = 10 * size - 3, 1 if device == "cpu" else 2
    (*inputs, _), grad_out = make_inputs(batch, tokens, 2, 32, dtype=dtype, device=device)
    order, indices = torch.randperm(tokens), torch.randint(4, 10, (batch, 10, 2, 2), device=device)
    indices[:, :, 0, 0], indices[:, :, 1, 0] = 1, 9

    def definition(*qkv):
        out, _ = reference.dense_attn(*(x[:, order] for x in qkv), indices, size, 32**-0.5)
        return out[:, order.argsort()]

    op = partial(mosaic_sparse_attn, block_indices=indices, block_size=size, order=order)
    assert_op_accurate(op, definition, dict(zip("qkv", inputs, strict=True)), grad_out)


def test_ragged_lists_rise_whatever_the_indices_order(kernel_device):
    from mosaic_kernels.kernels.lists import distinct_blocks

    indices = torch.randint(-100, 5100, (1, 3, 2, 70), dtype=torch.int32, device=kernel_device)
    indices[:, 0] = indices[:, 0] % 40 + 1000
    indices[0, 1, 0, :4] = torch.tensor([2**31 - 1, -(2**31), 4999, 5000])
    indices[0, 2, 1] = -1
    lists = distinct_blocks(indices, 5000)
    assert torch.equal(lists.blocks, reference.distinct_blocks(indices, 5000))
    assert torch.equal(lists.counts.long(), (lists.blocks >= 0).sum(3))


def test_ragged_lists_are_cut_into_stretches_of_queries(kernel_device):
    from mosaic_kernels.kernels.invert import invert

    chosen = torch.rand(700, 12, device=kernel_device) < 0.7
    chosen[:, 3], chosen[:, 5] = True, False
    lists = torch.arange(12, device=kernel_device).where(chosen, -1).int()[None, :, None]
    _, ((table,),), parts = invert(lists, 12, 3)
    rows = [row for row in table[: 3 * parts].view(-1, 3).tolist() if row[0] >= 0]
    assert len(rows) == 11 * 3 + 1
    filed = [[query, block] for block, start, end in rows for query in table[start:end].tolist()]
    assert sorted(filed) == chosen.nonzero().tolist()
