"""Error metrics, and the rule by which every kernel's numbers are judged."""

import math

import torch
from torch import Tensor


def _difference(x: Tensor, ref: Tensor) -> Tensor:
    """`x - ref` in float64, where equal infinities agree."""
    if x.shape != ref.shape:
        raise ValueError(f"x must have ref's shape, {list(ref.shape)}, got {list(x.shape)}")
    x, ref = x.detach().to(ref.device).double(), ref.detach().double()
    return torch.where(x == ref, 0.0, x - ref)


def _finite(ref: Tensor) -> Tensor:
    return torch.where(ref.isinf(), 0.0, ref.detach().double())


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item() if x.numel() else 0.0


def get_abs_err(x: Tensor, ref: Tensor) -> float:
    """Return the largest absolute difference. A NaN in either tensor gives NaN."""
    return _largest(_difference(x, ref))


def get_err_ratio(x: Tensor, ref: Tensor) -> float:
    """Return the RMS of the difference over the RMS of `ref`. A NaN in either tensor gives NaN."""
    error, size = _rms(_difference(x, ref)), _rms(_finite(ref))
    if size == 0:
        return error and error * math.inf
    return error / size


def assert_accurate(
    x: Tensor, ref: Tensor, baseline: Tensor, name: str = "result", atol: float = 0.0
) -> None:
    """Assert that `x` errs at most twice as much as `baseline`, plus a rounding floor.

    The rule must hold for the RMS error and for the largest one. The floor is one unit in the
    last place of `ref`'s largest value for the latter, and half a unit of its RMS for the former.
    A NaN in any of the three tensors fails, and so does an overflowed baseline.

    Args:
        x: The result under test.
        ref: The same maths in float64.
        baseline: The same maths done by PyTorch in the working dtype.
        name: What to call `x` in the message.
        atol: Added to the floor, for results that cancel to zero.
    """
    error, allowed, size = _difference(x, ref), _difference(baseline, ref), _finite(ref)
    eps = torch.finfo(x.dtype).eps
    for kind, norm, floor in (("RMS", _rms, eps / 2), ("largest", _largest, eps)):
        bound = 2 * norm(allowed) + floor * norm(size) + atol
        if not norm(error) <= bound < math.inf:
            raise AssertionError(
                f"{name}: the {kind} error is {norm(error):.3g}, but the baseline's is "
                f"{norm(allowed):.3g}, which allows {bound:.3g}"
            )
