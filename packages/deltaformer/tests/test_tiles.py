import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltaformer_kernels._shared.dev.testing import nan_filled_buffers
from deltaformer_kernels._shared.offsets import offsets_from_lengths
from deltaformer_kernels.masks import Compaction

tiles = pytest.importorskip("deltaformer_kernels.kernels.tiles")


@pytest.fixture
def prepare(kernel_device):
    device = kernel_device

    def prepare(shape, size, interleave=1, **tensors):
        tensors = {name: x.to(device) for name, x in tensors.items()}
        with nan_filled_buffers():
            x = torch.empty(shape, device=device)
            table = tiles.prepare_tiles(x, size, interleave=interleave, **tensors)
        return [tiles.Tile(*row) for row in table.tolist()]

    return prepare


@pytest.mark.interpreted
def test_rows_take_turns(prepare):
    table = prepare((3, 5), 4, interleave=2, lengths=torch.tensor([5, 0, 2]).int())
    assert [(t.batch, t.index) for t in table] == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]
    assert {(t.batch, t.length, t.extent) for t in table} == {(0, 5, 5), (1, 0, 5), (2, 2, 5)}


@pytest.mark.interpreted
@given(
    lengths=st.lists(st.integers(0, 700), max_size=9),
    tail=st.integers(0, 9),
    interleave=st.sampled_from([1, 3, 1000]),
)
def test_packed_tiles_cover_each_token_once_and_in_order(prepare, lengths, tail, interleave):
    offsets, tokens = offsets_from_lengths(torch.tensor(lengths).int()), sum(lengths) + tail
    table = prepare((1, tokens), 4, interleave, offsets=offsets)
    covered = [t.start + p for t in table for p in range(t.extent)[4 * t.index :][:4]]
    assert sorted(covered) == list(range(tokens))
    for sequence, length in enumerate([*lengths, 0]):
        own = [t for t in table if t.sequence == sequence]
        assert [t.index for t in own] == list(range(len(own)))
        assert {t.length for t in own} == {length}


def test_compaction_and_its_gradient(device):
    order = Compaction(torch.tensor([[0, 2, 0, -1], [0, 0, 0, 0]], device=device))
    x = torch.arange(8.0, device=device).view(2, 4).requires_grad_()
    moved = order.apply(x)
    assert order.lengths.tolist() == [2, 0]
    assert moved.tolist() == [[1, 3, 0, 2], [4, 5, 6, 7]]
    assert torch.equal(order.undo(moved), x)
    assert torch.equal(torch.autograd.grad(moved, x, moved)[0], x)
