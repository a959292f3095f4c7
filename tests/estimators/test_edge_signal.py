"""Edges that seem to be noise bring a net that ignores them, which validation weighs."""

import pytest
import torch
from helpers import assert_same_weights
from internals import prepared
from torch.testing import assert_close

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph


def graph(num_train=400, is_noise=True, **options):
    data = simulated_graph(1500, num_features=60, num_train=num_train, **options)
    data.x[:, :3] += torch.eye(3)[data.y]
    if is_noise:
        data.edge_index = torch.randperm(1500)[data.edge_index]
    return data


def classifier(**options):
    return Node2GridsClassifier(**{'seed': 0, 'device': 'cpu', 'progress': False} | options)


def tries_without_edges(data, **options):
    return prepared(classifier(**options), data).recipes[-1].theta == 1


@pytest.mark.parametrize('num_train', [30, 400])
def test_only_noise_brings_a_second_net(num_train):
    assert tries_without_edges(graph(num_train))
    for homophily in (0.0, 0.8):
        assert not tries_without_edges(graph(num_train, False, homophily=homophily, avg_degree=20))


def test_validation_nodes_show_noise_where_training_has_too_few():
    options = {'net': 'context', 'try_without_edges': True}
    assert tries_without_edges(graph(40), **options)
    assert not tries_without_edges(graph(40, False, homophily=0.8, avg_degree=20), **options)


def test_labels_alone_can_show_that_edges_matter():
    data = graph(800, is_noise=False)
    data.x = torch.randn_like(data.x)
    assert not tries_without_edges(data) and tries_without_edges(data, use_labels=False)


def test_with_few_labels_the_second_net_trains_for_consistency(tmp_path):
    data, options = graph(120, avg_degree=20), {'epochs': 3, 'try_without_edges': True}
    clf = classifier(**options).fit(data)
    found = [(m.settings.net, m.settings.consistency) for m in clf._fitted.members]
    assert found == [('context', 0), ('mean', 3), ('mean', 3)]

    path = tmp_path / 'run.pt'
    classifier(**options).fit(data, checkpoint=path, callback=lambda entry: entry['epoch'] == 2)
    assert classifier(**options).fit(data, checkpoint=path).history == clf.history


def test_a_chosen_net_stays_one_net():
    data = graph()
    for options in ({'try_without_edges': False}, {'net': 'context'}):
        assert not tries_without_edges(data, **options)
    assert tries_without_edges(data, epochs=5)
    assert tries_without_edges(data, net='context', try_without_edges=True)
    del data.val_mask
    assert not tries_without_edges(data)


@pytest.mark.parametrize('cause', ['own features', "neighbours' features"])
def test_the_better_net_weighs_more(cause, tmp_path):
    data, options = graph(150), {'epochs': 25, 'try_without_edges': True, 'linear': False}
    if cause == 'own features':
        data.y = data.x[:, 3:23].sum(1).gt(0).long()
    else:
        source, target = data.edge_index
        data.x = torch.randn(1500, 4)
        data.y = torch.zeros(1500).index_add(0, target, data.x[source, 0]).gt(0).long()
    clf = classifier(**options).fit(data)
    assert clf._fitted.members[-1].settings.theta == 1
    weights = clf._fitted.mix.weights
    assert (weights.get(2, 0) > weights.get(0, 0) + weights.get(1, 0)) == (cause == 'own features')

    path = tmp_path / 'run.pt'
    for stop in (10, 30):
        classifier(**options).fit(data, checkpoint=path, callback=lambda e, s=stop: e['epoch'] == s)
    assert_same_weights(classifier(**options).fit(data, checkpoint=path), clf)
    loaded = Node2GridsClassifier.load(path, device='cpu')
    assert_close(loaded.predict_proba(data), clf.predict_proba(data))
