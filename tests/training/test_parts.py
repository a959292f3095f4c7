"""Scaling, noise and losses, on values worked out by hand."""

import math

import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids.features import as_features
from pyg_node2grids.grid import LazyGrid
from pyg_node2grids.training.losses import consistency_loss, label_loss, score_terms
from pyg_node2grids.training.noise import drop_features, drop_neighbors, drop_nodes
from pyg_node2grids.training.scaling import Scaler


@pytest.mark.parametrize('sparse', [False, True])
@pytest.mark.parametrize(
    ('method', 'expected'),
    [
        ('none', [[3, -4], [0, 0]]),
        ('l1', [[3 / 7, -4 / 7], [0, 0]]),
        ('l2', [[0.6, -0.8], [0, 0]]),
        ('standard', [[1, -1], [-1, 1]]),
        ('auto', [[0.5**0.5, -(0.5**0.5)], [-(0.5**0.5), 0.5**0.5]]),
    ],
)
def test_scaling(method, expected, sparse):
    x = torch.tensor([[3.0, -4.0], [0.0, 0.0]])
    features = as_features(x.to_sparse() if sparse else x)
    assert_close(
        Scaler.fit(method, features, None)(features).dense(), torch.tensor(expected).float()
    )
    assert x[0].tolist() == [3, -4]


@pytest.mark.parametrize('x', [torch.zeros(5, 40), torch.ones(5, 1), torch.full((300, 3), 0.1)])
def test_constant_features_become_zero(x):
    scaler = Scaler.fit('auto', as_features(x), None)
    assert scaler(as_features(x)).dense().abs().max() < 1e-6


def test_dropped_neighbors_make_room():
    table = torch.arange(12).repeat(2000, 1)
    out = drop_neighbors(table, 3, 0.25, torch.Generator().manual_seed(0))
    assert out.shape == (2000, 3) and (out.diff() > 0).all()
    assert (out[:, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.03)


def test_input_noise_keeps_the_mean_and_differs_by_view():
    x, nodes = as_features(torch.ones(3, 500)), torch.zeros(4000, dtype=torch.long)
    grid = LazyGrid.from_table(x, nodes, torch.tensor([[1, 2]]).repeat(4000, 1), 0.25, 0.25)
    assert drop_nodes(grid, 0.5).dense().unique().tolist() == [0, 0.5, 1.5, 2]
    noisy = drop_features(grid, 0.5, views=2).dense()
    assert noisy.mean() == pytest.approx(1, abs=0.05)
    assert torch.equal(noisy[0], noisy[1999]) and not torch.equal(noisy[0], noisy[2000])


def test_consistency_loss():
    # The mean (0.75, 0.25), squared and normalised, is (0.9, 0.1).
    logits = torch.tensor([[[0.9, 0.1]], [[0.6, 0.4]]]).log()
    assert consistency_loss(logits, 0.5, False) == pytest.approx(0.09)
    assert consistency_loss(logits.exp()[..., :1].logit(), 0.5, True) == pytest.approx(0.045)


def test_unknown_labels_count_for_nothing():
    logits, y = torch.tensor([[0.0, 5.0, 1.0]]), torch.tensor([[1, -1, 1]])
    assert label_loss(logits, y) == pytest.approx(math.log(2) + math.log1p(math.exp(-1)))
    assert score_terms(logits, y).tolist() == [2, 3]
