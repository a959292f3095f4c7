import pytest
import torch
from torch.testing import assert_close

from pyg_node2grids.features import ScaledFeatures, as_features, matrix
from pyg_node2grids.features.scaling import Scaler
from pyg_node2grids.features.statistics import column_statistics


def scaled(method, x):
    features = as_features(x)
    return Scaler.fit(method, column_statistics(features))(features).dense()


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
def test_by_hand(method, expected, sparse):
    x = torch.tensor([[3.0, -4.0], [0.0, 0.0]])
    assert_close(scaled(method, x.to_sparse() if sparse else x), torch.tensor(expected).float())
    assert x[0].tolist() == [3, -4]


@pytest.mark.parametrize('x', [torch.zeros(5, 40), torch.ones(5, 1), torch.full((300, 3), 0.1)])
def test_constant_features_become_zero(x):
    assert not scaled('auto', x).any()


@pytest.mark.parametrize('sparse', [False, True])
def test_statistics_come_from_every_row(sparse, monkeypatch):
    monkeypatch.setattr(matrix, 'CHUNK_ELEMENTS', {'cpu': 40})
    x = torch.randn(101, 4).relu() * torch.tensor([1, -1e4, 1e-4, 1]) + torch.tensor([0, 0, 0, 1e6])
    found = column_statistics(as_features(x.to_sparse() if sparse else x))
    rows = x.double()
    assert found.num_rows == 101 and found.num_nonzero.tolist() == rows.count_nonzero(0).tolist()
    expected = rows.mean(0), rows.std(0, correction=0), rows.amin(0), rows.amax(0)
    assert_close(found[2:6], expected, atol=0, rtol=1e-8)


@pytest.mark.parametrize(('offset', 'folds'), [(3, True), (1e6, False)])
def test_a_product_scales_the_weights_where_that_is_exact(offset, folds):
    x = as_features(torch.randn(50, 7) + offset)
    scaler, weight = Scaler.fit('auto', column_statistics(x)), torch.randn(3, 7)
    assert (scaler.try_project(x, weight) is not None) == folds
    scaled, ids = ScaledFeatures(x, scaler, torch.float), torch.arange(0, 50, 2)
    expected = scaler(x).dense() @ weight.t()
    torch.testing.assert_close(scaled.project(weight), expected)
    torch.testing.assert_close(scaled.project_rows(ids, weight), expected[ids])
