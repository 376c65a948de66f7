import math

import pytest
import torch

from attn_kernels_shared import assert_accurate, get_abs_err, get_err_ratio
from attn_kernels_shared.dev.testing import nan_filled_buffers


def test_metrics():
    ref, x = torch.tensor([3.0, -4.0]), torch.tensor([3.0, -5.0])
    assert get_abs_err(x, ref) == 1
    assert get_err_ratio(x, ref) == pytest.approx(0.2)
    assert get_err_ratio(0 * ref, 0 * ref) == get_abs_err(ref[:0], ref[:0]) == 0
    assert get_err_ratio(x, 0 * ref) == math.inf
    assert math.isnan(get_abs_err(x * math.nan, ref))
    assert math.isnan(get_err_ratio(x * math.nan, 0 * ref))
    with pytest.raises(ValueError, match="shape"):
        get_abs_err(x[:1], ref)


def test_the_rule_allows_twice_the_baseline():
    ref = torch.ones(100)
    assert_accurate(ref + 0.019, ref, ref - 0.01)
    with pytest.raises(AssertionError, match="grad_q: the RMS error"):
        assert_accurate(ref + 0.021, ref, ref - 0.01, "grad_q")


def test_one_wrong_element_fails():
    ref = torch.ones(10_000)
    with pytest.raises(AssertionError, match="largest"):
        assert_accurate(ref.index_fill(0, torch.tensor(7), 1.1), ref, ref - 0.01)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_overflow_fail(position, value):
    tensors = torch.ones(3, 4)
    tensors[position, 0] = value
    with pytest.raises(AssertionError):
        assert_accurate(*tensors)


def test_matching_infinities_pass_without_hiding_errors():
    ref = torch.tensor([-math.inf, 1.0])
    assert_accurate(ref, ref, ref)
    with pytest.raises(AssertionError):
        assert_accurate(ref + 1, ref, ref)


def test_fresh_buffers_hold_nan():
    with nan_filled_buffers():
        assert torch.empty(5).isnan().all()
    assert not torch.are_deterministic_algorithms_enabled()
