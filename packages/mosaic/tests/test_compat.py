"""`compat.video_sparse_attn`, against its formula and, if installed, FastVideo's kernel."""

from functools import partial

import pytest
import torch

from mosaic_kernels._shared.dev.testing import (
    assert_op_accurate,
    assert_same_but_for_rounding,
    output_and_gradients,
)
from mosaic_kernels.compat import video_sparse_attn

pytestmark = pytest.mark.original_maths


def real(lengths):
    return (torch.arange(64, device=lengths.device) < lengths[:, None]).flatten()[:, None]


def make(dtype, device, of_q=(64, 12), of_k=(64, 48, 64, 9)):
    """q, k, v and the gate, all zero in padding, then the upstream gradient and the lengths."""
    of_q, of_k = torch.tensor(of_q, device=device), torch.tensor(of_k, device=device)
    *inputs, grad_out = (
        torch.randn(2, 2, 64 * len(x), 64, dtype=dtype, device=device) * real(x)
        for x in (of_q, of_k, of_k, of_q, of_q)
    )
    return inputs, grad_out, (of_k, of_q)


def by_formula(of_k, of_q, chosen, q, k, v, gate):
    q, k, v = q * real(of_q), k * real(of_k), v * real(of_k)
    mean_q, mean_k, mean_v = means(q, of_q), means(k, of_k), means(v, of_k)
    compressed = ((mean_q @ mean_k.mT / 8).softmax(-1) @ mean_v).repeat_interleave(64, 2)
    visible = chosen.repeat_interleave(64, 2).repeat_interleave(64, 3) & real(of_k).T
    selected = (q @ k.mT / 8).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    return (selected + gate * compressed) * real(of_q)


def means(x, lengths):
    return x.unflatten(2, (-1, 64)).sum(3) / lengths[:, None]


@pytest.mark.interpreted
def test_ragged_tiles_follow_the_formula(device, dtype):
    inputs, grad_out, (of_k, of_q) = make(dtype, device)
    scores = means(inputs[0].double(), of_q) @ means(inputs[1].double(), of_k).mT
    chosen = scores >= scores.topk(2).values[..., -1:]

    def op(*x):
        sides = of_q, of_k, of_k, of_q
        q, k, v, gate = (y.where(real(n), torch.nan) for y, n in zip(x, sides, strict=True))
        return video_sparse_attn(q, k, v, of_k, of_q, 2, (4, 4, 4), gate)

    named = dict(zip(("q", "k", "v", "gate"), inputs, strict=True))
    assert_op_accurate(op, partial(by_formula, of_k, of_q, chosen), named, grad_out)


@pytest.mark.interpreted
def test_ragged_tiles_without_a_gate_ignore_their_paddings_gradient(device, dtype):
    (*inputs, gate), grad_out, (of_k, of_q) = make(dtype, device, of_k=(64, 9))

    def op(q, k, v, gate=None):
        return video_sparse_attn(q, k, v, of_k, of_q, 1, 64, gate)

    expected = output_and_gradients(partial(op, gate=gate.new_ones(())), inputs, grad_out)
    results = output_and_gradients(op, inputs, grad_out.where(real(of_q), torch.nan))
    assert_same_but_for_rounding(results, expected)


def test_a_wider_gate_widens_the_result(device):
    (*inputs, gate), grad_out, lengths = make(torch.bfloat16, device)

    def op(q, k, v, gate):
        return video_sparse_attn(q, k, v, *lengths, 2, 64, gate)

    narrow, wide = (output_and_gradients(op, [*inputs, x], grad_out) for x in (gate, gate.float()))
    assert wide[0].dtype == wide[4].dtype == torch.float32
    assert_same_but_for_rounding([x.bfloat16() for x in wide], narrow)


@pytest.mark.gpu
def test_it_compiles_whole():
    inputs, grad_out, lengths = make(torch.bfloat16, "cuda")

    def op(q, k, v, gate):
        return video_sparse_attn(q, k, v, *lengths, 2, 64, gate)

    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_same_but_for_rounding(
        *(output_and_gradients(f, inputs, grad_out) for f in (compiled, op))
    )


def test_the_defaults_and_what_it_refuses():
    (q, k, v, gate), _, (of_k, of_q) = make(torch.float32, "cpu")
    expected = video_sparse_attn(q, k, v, of_k, of_q, 2, 4, torch.tensor(1))
    torch.testing.assert_close(video_sparse_attn(q, k, v, of_k, of_q, 2), expected)
    with pytest.raises(ValueError, match=r"q_variable_block_sizes must have shape \[blocks=2"):
        video_sparse_attn(q, k, v, of_k, of_k, 2)
    with pytest.raises(ValueError, match=r"^variable_block_sizes must have shape \[blocks=4"):
        video_sparse_attn(q, k, v, of_q, of_q, 2)
    with pytest.raises(ValueError, match="variable_block_sizes must be 0 to 64"):
        video_sparse_attn(q, k, v, of_k + 1, of_q, 2)
    with pytest.raises(ValueError, match="whole blocks of 64 tokens, got 127"):
        video_sparse_attn(q[:, :, 1:], k, v, of_k, of_q, 2)
    with pytest.raises(ValueError, match="compress_attn_weight must broadcast"):
        video_sparse_attn(q, k, v, of_k, of_q, 2, 4, gate.transpose(1, 2))


@pytest.mark.gpu
def test_against_fastvideo():
    theirs = pytest.importorskip("fastvideo_kernel").video_sparse_attn
    lengths = 64, 48, 64, 9
    inputs, grad_out, (of_k, _) = make(torch.bfloat16, "cuda", lengths, lengths)
    inputs, grad_out = [x[:1] for x in inputs], grad_out[:1]  # its Hopper kernel takes no batch
    both = of_k.int()

    def results(op):
        def call(q, k, v, gate):
            return op(q, k, v, both, both, 2, (4, 4, 4), gate)

        return [x * real(of_k) for x in output_and_gradients(call, inputs, grad_out)]

    assert_same_but_for_rounding(results(video_sparse_attn), results(theirs))
