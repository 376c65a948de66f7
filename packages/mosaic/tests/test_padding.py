"""`attention_mask`: padding keeps its place, and takes no part."""

from functools import partial

import pytest
import torch

from mosaic_kernels import (
    MosaicAttention,
    MosaicConfig,
    attn_topk,
    block_means,
    mosaic_attn_func,
    mosaic_sparse_attn,
    reference,
)
from mosaic_kernels._shared.dev.testing import (
    GARBAGE,
    assert_op_accurate,
    assert_repeats,
    assert_same_but_for_rounding,
    deterministic,
    fill_with_garbage,
    output_and_gradients,
)
from mosaic_kernels._shared.layers import without_padding
from mosaic_kernels.testing import make_inputs, random_blocks


def ragged_mask(tokens, device):
    """A row with holes, an empty block and an empty end, and a row of nothing but padding."""
    keep = torch.ones(2, tokens, dtype=torch.bool, device=device)
    keep[0, 5:40:3] = keep[0, 128:256] = keep[0, tokens - 20 :] = keep[1] = False
    return keep


def poisoned(op, keep):
    def run(q, k, v, *weights):
        q, k, v = (without_padding(x, keep, torch.nan) for x in (q, k, v))
        return op(q, k, v, *(x.where(keep[..., None, None], torch.nan) for x in weights))

    return run


@pytest.mark.interpreted
@pytest.mark.parametrize(("dim", "block_size"), [(128, 96), (64, 128)])
def test_ragged_selected_blocks(device, dtype, dim, block_size):
    (*inputs, _), grad_out = make_inputs(2, 420, 2, dim, kv_heads=1, dtype=dtype, device=device)
    keep, indices = ragged_mask(420, device), random_blocks(inputs[1], block_size, 3)
    op = partial(
        mosaic_sparse_attn, block_indices=indices, block_size=block_size, attention_mask=2 * keep
    )

    def definition(*x):
        out, _ = reference.dense_attn(*x, indices, block_size, dim**-0.5, keep=keep)
        return without_padding(out, keep)

    named = dict(zip("qkv", inputs, strict=True))
    for x in assert_op_accurate(poisoned(op, keep), definition, named, grad_out):
        assert not x[~keep].any()
    assert (op(*inputs, return_lse=True)[1][~keep] == -torch.inf).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "block_size"), [(64, 128), (128, 128)])
def test_gradients_repeat_under_a_mask(dim, block_size):
    with deterministic():
        test_ragged_selected_blocks("cuda", torch.bfloat16, dim, block_size)
    inputs, grad_out = make_inputs(2, 1500, 2, dim, kv_heads=1, dtype=torch.bfloat16, device="cuda")
    keep = ragged_mask(1500, "cuda")
    op = poisoned(lambda *x: mosaic_attn_func(*x, 256, 128, 3, False, attention_mask=keep), keep)
    assert_repeats(lambda: output_and_gradients(op, inputs, grad_out))


@pytest.mark.interpreted
def test_ragged_branches(device, dtype):
    inputs, grad_out = make_inputs(2, 300, 2, 64, kv_heads=1, dtype=dtype, device=device)
    keep = ragged_mask(300, device)
    pooled = (reference.pool(x.double(), 64, keep) for x in inputs[:2])
    chosen = reference.topk(*pooled, 2, False, reference.kept_blocks(keep, 64))
    assert_op_accurate(
        poisoned(lambda *x: mosaic_attn_func(*x, 100, 64, 2, False, attention_mask=keep), keep),
        lambda *x: reference.three_branches(
            reference.dense_attn, *x, 100, 64, chosen, True, 0.125, keep
        ),
        dict(zip(("q", "k", "v", "weights"), inputs, strict=True)),
        grad_out,
    )


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("options", [None, (2, False), (0, False), (2, False, True), (2, True)])
def test_garbage_in_padding_and_its_gradient_reaches_nothing(device, dtype, options, garbage):
    inputs, grad_out = make_inputs(2, 300, 2, 64, kv_heads=1, dtype=dtype, device=device)
    keep, indices = ragged_mask(300, device), random_blocks(inputs[1], 64, 3)

    def op(*x):
        if options is None:
            return mosaic_sparse_attn(*x[:3], indices, 64, attention_mask=keep)
        return mosaic_attn_func(*x, 100, 64, *options, attention_mask=keep)

    clean = output_and_gradients(op, inputs, grad_out)
    for x in (*inputs[:3], *inputs[3], grad_out):
        fill_with_garbage(x, ~keep, garbage)
    assert_same_but_for_rounding(output_and_gradients(op, inputs, grad_out), clean)


@pytest.mark.parametrize("options", [(2, False), (0, False), (2, False, True), (2, True)])
def test_a_padded_end_is_a_shorter_sequence(options):
    (q, k, v, weights), grad_out = make_inputs(1, 100, 4, 8, kv_heads=2, dtype=torch.float64)
    keep = torch.arange(100)[None] < 57

    def padded(*x):
        return mosaic_attn_func(*x, 24, 16, *options, attention_mask=keep)[:, :57]

    def cut(q, k, v, weights):
        return mosaic_attn_func(
            q[:, :57], k[:, :57], v[:, :57], weights[:, :, :57], 24, 16, *options
        )

    run = partial(output_and_gradients, inputs=[q, k, v, weights], grad_out=grad_out[:, :57])
    torch.testing.assert_close(run(poisoned(padded, keep)), run(cut))


@pytest.mark.interpreted
def test_an_empty_block_is_never_chosen(device):
    x, keep = torch.ones(1, 64, 1, 8, device=device), torch.ones(1, 64, device=device)
    keep[0, 8:32] = 0
    means = block_means(x, 16, attention_mask=keep)
    assert means[0, :, 0, 0].tolist() == [1, 0, 1, 1]
    chosen = attn_topk(means, -means, 4, attention_mask=keep.view(1, 4, 16).amax(2))
    assert chosen[0, 0, 0].tolist() == [0, 2, 3, -1]


@pytest.mark.interpreted
def test_the_table_of_a_long_ragged_mask(kernel_device):
    from mosaic_kernels._shared.flash.masks.padding import padding_table

    keep = torch.rand(20000, 2, device=kernel_device).T < 0.7
    left_out = torch.cat([~keep, keep.new_zeros(2, 97)], 1).int()
    assert torch.equal(padding_table(keep, 20096), 2 * left_out.cumsum(1) - left_out)


def test_the_layer_and_a_wrong_mask():
    layer, x = (
        MosaicAttention(MosaicConfig(32, 2, 1, 1, False, 100, 32, 16, 2), False),
        torch.randn(50, 2, 32),
    )
    mask = torch.arange(50) < torch.tensor([[50], [37]])
    torch.testing.assert_close(layer(x, mask)[:37, 1:], layer(x[:37, 1:]))
    with pytest.raises(ValueError, match="attention_mask"):
        layer(x, mask.T)
