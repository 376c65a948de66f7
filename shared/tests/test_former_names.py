"""Programs written against version 0.5's modules."""

import pytest
import torch

from attn_kernels_shared import masked_attention, operators, recording, replay
from attn_kernels_shared.runtime import sizes

triton = pytest.importorskip("triton")
tl = triton.language


def test_a_moved_module_is_the_same_one():
    import attn_kernels_shared.sizes

    assert attn_kernels_shared.sizes is sizes
    assert sizes.__name__ == "attn_kernels_shared.runtime.sizes"
    with pytest.raises(ImportError):
        import attn_kernels_shared.absent


def test_replaying_is_calling():
    def _double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    (operator,) = operators.define("former_names", replay.replayed(_double))
    double = operators.with_shortcut(operator, _double, lambda *a, **k: None, lambda ctx, g: 2 * g)
    x = torch.ones(1, requires_grad=True)
    replay.forget()
    assert torch.autograd.grad(recording.step(double, x), x)[0] == 2


def test_differentiate_takes_the_lse_of_more_keys():
    q, k, v = (torch.randn(6, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    visible, grad_out = torch.ones(6, 6).tril().bool(), torch.randn_like(q)
    out, lse = masked_attention.attend(q, k, v, visible, 0.3)
    _, grad_k, grad_v = torch.autograd.grad(out, [q, k, v], grad_out)
    delta = (out * grad_out).sum(-1)
    part = masked_attention.differentiate(
        grad_out, q, k[3:], v[3:], visible[:, 3:], lse, delta, 0.3
    )
    torch.testing.assert_close(part[1:], (grad_k[3:], grad_v[3:]))


@pytest.mark.interpreted
def test_the_softmax_keeps_a_scaled_maximum(kernel_device):
    from attn_kernels_shared import softmax

    @triton.jit
    def kernel(ptr, step: tl.constexpr, close: tl.constexpr):
        products = tl.load(ptr + tl.arange(0, 4))[None, :]
        row_max = tl.full([1], -3e38, tl.float32)
        p, _, row_max, row_sum = step(products, 2.0, row_max, 0 * row_max)
        tl.store(ptr + tl.arange(0, 1), row_max)
        tl.store(ptr + 1 + tl.arange(0, 1), close(p, row_max, row_sum)[1])

    x = torch.arange(4.0, device=kernel_device)
    kernel[(1,)](x, softmax.softmax_step, softmax.normalise)
    assert x[:2].tolist() == pytest.approx([6, torch.tensor(1.0 + 4 + 16 + 64).log().item()])
