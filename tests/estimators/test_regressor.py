import pytest
import torch
from helpers import classifier, regressor, small_task
from sklearn.metrics import r2_score
from torch.testing import assert_close

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor
from pyg_node2grids.datasets import simulated_graph


def task(width=None):
    data = small_task()
    values = data.x - 1 + 0.01 * data.x.roll(1, 0)  # An exact copy of a feature would be refused.
    data.y = values[:, 0] if width is None else values[:, :width]
    return data


def test_learns_saves_and_exports_values(kind, tmp_path, device):
    data, path = task(2), tmp_path / 'model.pt'
    truth = data.y.clone()
    data.y[::3, 0] = data.y[::4, 1] = torch.nan
    regressor(epochs=40, theta=0.9, device=device, **kind).fit(data).save(path)
    model = Node2GridsRegressor.load(path, device='cpu')
    predicted = model.predict(data)
    assert r2_score(truth[data.test_mask], predicted[data.test_mask]) > 0.6
    assert_close(model.model(model.transform(data).grid), predicted)
    columns = [
        r2_score(y[~y.isnan()], p[~y.isnan()])
        for y, p in zip(data.y.t(), predicted.t(), strict=True)
    ]
    assert model.score(data, range(300)) == pytest.approx(sum(columns) / 2, abs=1e-5)
    with pytest.raises(ValueError, match="holds a 'Node2GridsRegressor'"):
        Node2GridsClassifier.load(path)


@pytest.mark.parametrize(('factor', 'offset'), [(1e-30, 0), (1e25, 0), (1, 1.7e9)])
def test_any_units(factor, offset):
    data, other = task(), task()
    other.y = data.y.double() * factor + offset
    expected, found = (regressor().fit(graph).predict(graph) for graph in (data, other))
    assert expected.shape == (300,)
    assert_close(((found - offset) / factor).float(), expected, atol=2e-3, rtol=0)


def test_known_values_are_input():
    data = simulated_graph(1500, num_features=5, num_train=700, homophily=1.0, num_classes=8)
    data.x, data.y = None, data.y - 4.0
    scores = [
        regressor(epochs=30, use_labels=use).fit(data).score(data, 'test_mask')
        for use in (True, False)
    ]
    assert scores[0] > 0.85 and scores[1] < 0.1


def test_bad_input():
    data = task(2)
    with pytest.raises(ValueError, match='no classes'):
        regressor(class_weight='balanced')
    for y, message in (
        (data.y.index_fill(1, torch.tensor([1]), torch.nan), 'Column 1'),
        (data.y / 0, 'infinite for node'),
        (data.y * torch.nan, 'No training node'),
        (['a', 'b'] * 150, 'Node2GridsClassifier'),
    ):
        with pytest.raises(ValueError, match=message):
            regressor().fit(data.clone().update({'y': y}))
    with pytest.raises(ValueError, match='Node2GridsRegressor'):
        classifier().fit(data)
