"""`grid_order` gives every cell once, in compact tiles."""

import math

import pytest
import torch

from mosaic_kernels import grid_order


def sides_of_runs(shape, block_size, run):
    order = grid_order(shape, block_size)
    assert torch.equal(order.sort().values, torch.arange(math.prod(shape)))
    runs = torch.stack(torch.unravel_index(order, shape), 1).split(run)
    return torch.stack([x.amax(0) - x.amin(0) + 1 for x in runs])


@pytest.mark.parametrize(
    ("shape", "run", "box"),
    [
        ((32, 64), 64, [8, 8]),
        ((32, 64), 256, [16, 16]),
        ((8, 16, 16), 64, [4, 4, 4]),
        ((1, 16, 16), 64, [1, 8, 8]),
    ],
)
def test_powers_of_two_give_boxes(shape, run, box):
    assert sides_of_runs(shape, 64, run).unique(dim=0).tolist() == [box]


@pytest.mark.parametrize("shape", [(45, 80), (37, 37), (5, 3), (13, 30, 52), (21, 45, 80)])
@pytest.mark.parametrize("run", [128, 512])
def test_other_grids_give_tiles_near_a_cube(shape, run):
    sides, cube = sides_of_runs(shape, 128, run).float(), run ** (1 / len(shape))
    assert sides.amax(1).mean() < 1.6 * cube
    assert sides.max() < 2.5 * cube


def test_what_it_refuses():
    with pytest.raises(TypeError, match="shape must be a sequence"):
        grid_order(16, 64)
    with pytest.raises(ValueError, match="each side of shape"):
        grid_order((4, 0), 64)
    with pytest.raises(ValueError, match="block_size"):
        grid_order((4, 4), 0)
