import pytest
import torch

from attn_kernels_shared import checks


def test_shape_errors_show_the_layout():
    checks.check_shape("k", torch.zeros(2, 3), "B T", T=3)
    with pytest.raises(ValueError, match=r"k must have shape \[B, T=4\], got \[2, 3\]"):
        checks.check_shape("k", torch.zeros(2, 3), "B T", T=4)


def test_working_dtype_follows_autocast():
    x = torch.zeros(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert [y.dtype for y in checks.to_working_dtype(q=x, k=x.half())] == [torch.bfloat16] * 2
        assert checks.to_working_dtype(q=x.double())[0].dtype == torch.float64
    with pytest.raises(TypeError, match="k must have q's dtype"):
        checks.to_working_dtype(q=x, k=x.half())


def test_scale():
    assert checks.resolve_scale("scale", None, 16) == 0.25
    assert checks.resolve_scale("scale", 0, 16) == 0
    with pytest.raises(ValueError, match="finite"):
        checks.resolve_scale("scale", float("inf"), 16)
