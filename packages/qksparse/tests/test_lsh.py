import pytest
import torch
import torch.nn.functional as F

from qksparse_kernels import lsh_buckets

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("count", [2, 16, 70])
def test_it_is_the_argmax_of_ragged_rotations(device, dtype, count):
    x = torch.randn(2, 70, 3, 24, dtype=dtype, device=device)
    x[0, 0] = 0  # a tie among all
    rotations = torch.randn(3, 24, count // 2, device=device)
    with torch.autocast(device):
        result = lsh_buckets(x, count, rotations=rotations)
    turned = (x.double()[..., None] * rotations).sum(-2)
    assert result.dtype == torch.int32
    assert torch.equal(result, torch.cat([turned, -turned], -1).argmax(-1).int())


def test_rotations_are_drawn_per_call_with_unit_columns(device):
    x = torch.randn(1, 200, 2, 24, device=device)
    assert not torch.equal(lsh_buckets(x, 16), lsh_buckets(x, 16))
    seeded = lambda: torch.Generator().manual_seed(3)  # noqa: E731
    rotations = F.normalize(torch.randn(2, 24, 8, generator=seeded()), dim=1).to(device)
    expected = lsh_buckets(x, 16, rotations=rotations)
    assert torch.equal(lsh_buckets(x, 16, generator=seeded()), expected)
    assert expected.unique().tolist() == list(range(16))
