"""`loss=` and `sample_weight=`."""

import numpy as np
import pytest
import torch
from helpers import QUIET, assert_same_weights, classifier, regressor, small_task
from sklearn import metrics
from torch.testing import assert_close

from pyg_node2grids import Node2GridsRegressor
from pyg_node2grids.datasets import simulated_graph


@pytest.fixture(scope='module')
def blank():
    """A graph that says nothing about its nodes, so that a model can only learn a constant."""
    data = simulated_graph(3000, num_features=5, num_train=2000)
    return data.update({'x': torch.ones(3000, 1), 'edge_index': data.edge_index[:, :0]})


@pytest.mark.parametrize(
    ('loss', 'expected'),
    [('squared_error', 2.5), ('absolute_error', 0), ('poisson', 2.5)],
)
def test_each_loss_learns_its_own_middle(blank, loss, expected):
    data = blank.clone().update({'y': 10.0 * (torch.arange(3000) % 4 == 0)})
    found = regressor(loss=loss, epochs=15).fit(data).predict(data, [0])
    assert float(found) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize('loss', ['absolute_error', 'huber'])
def test_wild_values_leave_a_robust_loss_alone(loss):
    data = small_task()
    clean = data.x[:, 0] + data.x[:, 1]
    data.y = clean.index_fill(0, data.train_mask.nonzero()[:2, 0], 1e6)
    found = regressor(loss=loss, epochs=60).fit(data).predict(data)
    assert (clean - found).abs().median() < 0.3 * clean.std()


def test_counts(kind, tmp_path):
    data = small_task()
    data.y = torch.poisson(data.x[:, 0].exp())
    reg = regressor(loss='poisson', **kind | {'epochs': 10}).fit(data)
    found = reg.predict(data)
    expected = -metrics.mean_poisson_deviance(data.y, found)
    nodes = range(300)
    assert found.min() > 0 and reg.score(data, nodes) == pytest.approx(expected, rel=1e-4)
    assert reg.score(data, nodes, 'r2') == pytest.approx(metrics.r2_score(data.y, found), abs=1e-4)
    assert_close(reg.model(reg.transform(data).grid)[:, 0], found)
    reg.save(tmp_path / 'model.pt')
    loaded = Node2GridsRegressor.load(tmp_path / 'model.pt')
    assert loaded.get_params()['loss'] == 'poisson'
    assert_close(loaded.predict(data), found)


def test_a_loss_that_does_not_suit():
    data = small_task()
    with pytest.raises(ValueError, match="'loss' must be one of"):
        regressor(loss='mse')
    with pytest.raises(ValueError, match="'loss' is for the regressor"):
        classifier(loss='huber')
    with pytest.raises(ValueError, match=r"\['loss'\] cannot change"):
        regressor().fit(data).set_params(loss='huber').fit(data, warm_start=True)
    data.y = data.y - 0.5
    with pytest.raises(ValueError, match="needs a 'y' of at least 0"):
        regressor(loss='poisson').fit(data)


@pytest.mark.parametrize('validates', [True, False])
def test_weights_set_the_rates(blank, kind, validates):
    data = blank.clone().update({'y': torch.arange(3000) % 2})
    if not validates:
        del data.val_mask
    weight = 1 + 3 * data.y
    options = kind | {'epochs': 12, 'consistency': 0, 'lr': 0.03}
    found = classifier(**options).fit(data, sample_weight=weight).predict_proba(data, [0])
    assert float(found[0, 1]) == pytest.approx(0.8, abs=0.05)
    found = regressor(**options).fit(data, sample_weight=weight).predict(data, [0])
    assert float(found) == pytest.approx(0.8, abs=0.05)


def test_the_fixed_shape_step_takes_weights_and_counts(gpu):
    data = small_task()
    weight = torch.rand(300)
    options = {'loss': 'poisson', 'epochs': 1, 'lr': 0, 'device': gpu, 'linear': False} | QUIET
    reg = regressor(**options).fit(data, sample_weight=weight)
    nodes = data.train_mask
    rates = reg.predict(data, nodes).cpu() / data.y[nodes].float().mean()
    losses = rates - data.y[nodes] / data.y[nodes].float().mean() * rates.log()
    expected = float(losses @ weight[nodes] / weight[nodes].sum())
    assert reg.history[0]['loss'] == pytest.approx(expected, rel=1e-3)


def test_validation_is_weighted():
    data, weight = small_task(), torch.rand(300)
    clf = classifier(net='context').fit(data, sample_weight=weight)
    nodes = data.val_mask
    expected = metrics.accuracy_score(
        data.y[nodes], clf.predict(data, nodes), sample_weight=weight[nodes]
    )
    assert max(entry['val_score'] for entry in clf.history) == pytest.approx(expected)


def test_the_unit_of_the_weights_and_those_outside_the_masks_change_nothing():
    data, weight = small_task(), torch.rand(300)
    assert_same_weights(classifier().fit(data, sample_weight=[3] * 300), classifier().fit(data))
    other = (4 * weight).masked_fill(data.test_mask, torch.nan)
    fits = [classifier().fit(data, sample_weight=each) for each in (weight, other)]
    assert_same_weights(*fits)


@pytest.mark.parametrize(
    ('weight', 'message'),
    [([1] * 5, 'each of 300 nodes'), ([-1] * 300, 'at least 0'), ([0] * 300, 'zero for all')],
)
def test_bad_weights(weight, message):
    with pytest.raises(ValueError, match=message):
        classifier().fit(small_task(), sample_weight=weight)


def test_a_checkpoint_is_of_its_weights(tmp_path):
    data = small_task()
    classifier().fit(data, sample_weight=torch.rand(300), checkpoint=tmp_path / 'run.pt')
    with pytest.raises(ValueError, match=r"differs in \['data'\]"):
        classifier().fit(data, sample_weight=torch.rand(300), checkpoint=tmp_path / 'run.pt')


def test_a_bound_estimator_leaves_out_what_weighs_nothing():
    data, X = small_task(), np.arange(300)
    y, weight = data.y.numpy(), np.random.default_rng(0).random(300) * (X < 200)
    bound = classifier().bind(data).fit(X, y, sample_weight=weight)
    assert_same_weights(
        bound.estimator_, classifier().bind(data).fit(X[:200], y[:200], weight[:200]).estimator_
    )
    expected = metrics.accuracy_score(y, bound.predict(X), sample_weight=weight)
    assert bound.score(X, y, weight) == pytest.approx(expected)
