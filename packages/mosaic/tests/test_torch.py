"""The ops inside PyTorch's machinery: opcheck, compile, autocast, checkpointing and graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mosaic_kernels import attn_topk, library, mosaic_attn_func, mosaic_sparse_attn
from mosaic_kernels._shared.dev.testing import (
    assert_replays,
    assert_same_but_for_rounding,
    output_and_gradients,
)
from mosaic_kernels.compat import video_sparse_attn
from mosaic_kernels.testing import make_inputs, random_blocks


def both_ops(q, k, v, weights):
    indices = attn_topk(q[:, ::64], k[:, ::64], 2)
    mixed = mosaic_attn_func(q, k, v, weights, 64, 64, 2, False)
    return torch.stack([mixed, mosaic_sparse_attn(q, k, v, indices, 64)])


def make(tokens, dtype, device):
    inputs, grad_out = make_inputs(2, tokens, 4, 64, kv_heads=2, dtype=dtype, device=device)
    return inputs, torch.stack([grad_out, grad_out])


@pytest.mark.parametrize("windows", [False, True])
def test_opcheck(device, dtype, windows):
    (q, k, v, _), (grad_out, _) = make(100, dtype, device)
    indices = None if windows else random_blocks(k, 64, 1)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(library.forward.overload, (*leaves, indices, 64, 0.125))
    out, lse, _ = library.forward(q, k, v, indices, 64, 0.125)
    torch.library.opcheck(
        library.backward.overload, (grad_out, lse, q, k, v, out, lse, indices, 64, 0.125)
    )
    torch.library.opcheck(library.topk.overload, (q, k, 3, windows))


@pytest.mark.release
@pytest.mark.interpreted
def test_opcheck_of_the_fused_operators(kernel_device, dtype):
    inputs, (grad_out, _) = make(70, dtype, kernel_device)
    options = 64, 64, 2, True, False, True, 0.125
    leaves = [x.clone().requires_grad_() for x in inputs]
    torch.library.opcheck(library.pool.overload, (leaves[0], 64, None, None))
    means = library.pool(inputs[0], 64, None, None).requires_grad_()
    torch.library.opcheck(library.unpool.overload, (means, 70, dtype, 64, None, None))
    x, weight, rows = (
        y[:, :n].clone() for y, n in ((inputs[0], 64), (grad_out, 64), (grad_out, 2))
    )
    keep = torch.rand(x.shape[:2], device=x.device) < 0.7
    torch.library.opcheck(library.unblend.overload, (x, weight, rows, keep))
    torch.library.opcheck(library.blend.overload, (x.requires_grad_(), weight, rows, keep))
    torch.library.opcheck(library.mixed_forward.overload, (*leaves, *options))
    _, *saved = library.mixed_forward(*inputs, *options)
    torch.library.opcheck(
        library.mixed_backward.overload, (grad_out, *inputs, saved, 64, 64, 0.125)
    )


def test_compile_fullgraph(device, dtype):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(both_ops, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((150, "default"), (290, "fail_on_recompile")):
        inputs, grad_out = make(tokens, dtype, device)
        with torch.compiler.set_stance(stance):
            results = output_and_gradients(compiled, inputs, grad_out)
        assert_same_but_for_rounding(results, output_and_gradients(both_ops, inputs, grad_out))


def test_compile_fullgraph_with_an_order_and_a_mask(device, dtype):
    inputs, grad_out = make(128, dtype, device)
    order, lengths = torch.randperm(128, device=device), torch.tensor([64, 9], device=device)
    keep = (order > 9).expand(2, -1)

    def op(q, k, v, weights):
        mixed = mosaic_attn_func(
            q, k, v, weights, 64, 64, 1, False, attention_mask=keep, order=order
        )
        video = video_sparse_attn(*(x.transpose(1, 2) for x in (q, k, v)), lengths, lengths, 1)
        return torch.stack([mixed, video.transpose(1, 2)])

    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    results = (output_and_gradients(x, inputs, grad_out) for x in (compiled, op))
    assert_same_but_for_rounding(*results)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast(device, half):
    inputs, (grad_out, _) = make(100, torch.float32, device)
    op = lambda *x: mosaic_attn_func(*x, 64, 64, 1, False)  # noqa: E731
    with torch.autocast(device, half):
        results = output_and_gradients(op, inputs, grad_out)
    expected = output_and_gradients(op, [*(x.to(half) for x in inputs[:3]), inputs[3]], grad_out)
    assert [x.dtype for x in results] == [half] + [torch.float32] * 4
    assert_same_but_for_rounding([x.to(half) for x in results], [x.to(half) for x in expected])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, dtype, reentrant):
    inputs, grad_out = make(100, dtype, device)
    leaves = [x.clone().requires_grad_() for x in inputs]
    checkpoint(both_ops, *leaves, use_reentrant=reentrant).backward(grad_out)
    expected = output_and_gradients(both_ops, inputs, grad_out)[1:]
    assert_same_but_for_rounding([x.grad for x in leaves], expected)


@pytest.mark.gpu
def test_no_sync_and_cuda_graphs():
    inputs, grad_out = make(300, torch.bfloat16, "cuda")
    assert_replays(partial(output_and_gradients, both_ops, inputs, grad_out), inputs[0])


def test_a_second_derivative_raises():
    leaves = [x.requires_grad_() for x in make(20, torch.float32, "cpu")[0]]
    grad_q, *_ = torch.autograd.grad(both_ops(*leaves).sum(), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match="autograd"):
        grad_q.sum().backward()
