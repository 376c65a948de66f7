import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attn_kernels_shared import (
    lengths_from_offsets,
    offsets_from_lengths,
    prepare_offsets,
    prepare_token_indices,
)
from attn_kernels_shared.dev.testing import no_host_sync
from attn_kernels_shared.offsets import causal_key_ranges, prepare_indices, prepare_key_ranges


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_token_indices(device, index_dtype):
    indices = prepare_token_indices(torch.tensor([0, 2, 2, 4], dtype=index_dtype, device=device))
    assert indices.dtype == torch.int32
    assert indices.tolist() == [[0, 0], [0, 1], [2, 0], [2, 1]]


@given(lengths=st.lists(st.integers(0, 9), max_size=8), tail=st.integers(0, 3))
def test_any_lengths(lengths, tail):
    offsets = offsets_from_lengths(torch.tensor(lengths, dtype=torch.int64))
    assert lengths_from_offsets(offsets).tolist() == lengths
    expected = [[n, t] for n, length in enumerate([*lengths, tail]) for t in range(length)]
    indices = prepare_token_indices(offsets, sum(lengths) + tail)
    assert indices.shape == (len(expected), 2)
    assert indices.tolist() == expected


@pytest.mark.parametrize(
    "values", [[1, 4], [-1, 4], [0, 3, 2], [0, 7], [0, 2**32 + 1], [0, -1], []]
)
def test_bad_offsets(values):
    with pytest.raises(ValueError, match="cu_seqlens must"):
        prepare_offsets(torch.tensor(values).long(), 6, torch.device("cpu"), "cu_seqlens")


@pytest.mark.parametrize("lengths", [[2, -1], [2**30, 2**30]])
def test_bad_lengths(lengths):
    with pytest.raises(ValueError, match="lengths must"):
        offsets_from_lengths(torch.tensor(lengths))


@pytest.mark.gpu
def test_nothing_syncs():
    on_cpu = torch.tensor([0, 2, 5])
    with no_host_sync():
        offsets = prepare_offsets(on_cpu, 5, torch.device("cuda", 0))
        indices = prepare_token_indices(offsets_from_lengths(lengths_from_offsets(offsets)), 5)
    assert indices[:, 1].tolist() == [0, 1, 0, 1, 2]


def test_key_ranges(device):
    device = torch.zeros(0, device=device).device
    assert prepare_key_ranges(2, 2, device, None, None).tolist() == [[0, 1], [0, 2]]
    packed = prepare_key_ranges(5, 5, device, torch.tensor([0, 2, 2, 4]), None).tolist()
    assert packed == [[0, 1], [0, 2], [2, 3], [2, 4], [4, 0]]
    given_ranges = torch.tensor([[-3, 2**40]])
    assert prepare_key_ranges(1, 9, device, None, given_ranges).tolist() == [[0, 9]]


def test_indices_do_not_wrap():
    indices = prepare_indices("indices", torch.tensor([2**32 + 1, -(2**32), 5]))
    assert indices.tolist() == [2**31 - 1, -1, 5]


def test_causal_key_ranges(device):
    ranges = causal_key_ranges(4, torch.tensor([0, 1, 3]), device=device)
    assert ranges.device.type == device
    assert ranges.tolist() == [[0, 1], [1, 2], [1, 3], [3, 0]]
    assert causal_key_ranges(2).tolist() == [[0, 1], [0, 2]]
