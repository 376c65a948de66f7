"""The definition against independent oracles, and the CPU path's gradients."""

import pytest
import torch
import torch.nn.functional as F

from dsa_indexer_kernels import indexer_kl_loss, indexer_topk, reference
from dsa_indexer_kernels.reference import SLOPES
from dsa_indexer_kernels.testing import (
    assert_loss_matches_definition,
    assert_selects_best,
    make_inputs,
    random_target,
)


@pytest.mark.skipif(SLOPES != [0, 1], reason="maths.py is edited")
def test_by_hand():
    """Key 0 scores 2·ReLU(1) - ReLU(-1) = 2, key 1 scores -3, and key 2 ties with key 0."""
    q, weights = torch.tensor([[[1.0], [-1.0]]] * 3), torch.tensor([[2.0, -1.0]] * 3)
    k = torch.tensor([[1.0], [-3.0], [1.0]])
    assert reference.dense_scores(q, weights, k, 1.0)[0].tolist() == [2, -3, 2]
    assert indexer_topk(q, weights, k, 1)[0].tolist() == [[0], [0], [0]]
    indices, probs = indexer_topk(q, weights, k, 2)
    assert indices.tolist() == [[0, -1], [0, 1], [0, 2]]
    assert probs[[0, 2]].tolist() == [[1, 0], [0.5, 0.5]]


def test_loss_matches_kl_div():
    inputs = make_inputs(9, 3, 8, dtype=torch.float64)
    indices, target = torch.arange(9).expand(9, -1), torch.rand(9, 9).double()
    scores = reference.dense_scores(*inputs, 8**-0.5)
    rows = [(scores[t, : t + 1].log_softmax(0), target[t, : t + 1]) for t in range(9)]
    expected = sum(F.kl_div(*row, reduction="sum") for row in rows)
    assert indexer_kl_loss(*inputs, indices, target).item() == pytest.approx(expected.item())


def test_gradcheck():
    inputs, offsets = make_inputs(7, 2, 3, dtype=torch.float64), torch.tensor([0, 2, 6])
    indices, probs = indexer_topk(*inputs, 3, offsets)
    target = torch.rand(7, 3)
    assert torch.autograd.gradcheck(
        lambda *x: indexer_kl_loss(*x, indices, target, offsets, reduction="none", probs=probs),
        [x.requires_grad_() for x in inputs],
    )


def test_many_chunks(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", 2000)
    inputs = make_inputs(50, 3, 8, dtype=torch.float64)
    indices, _ = assert_selects_best(inputs, 20)
    assert_loss_matches_definition(inputs, indices, random_target(indices))
