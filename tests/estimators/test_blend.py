"""Validation weighs the nets and the linear members, and the result is one model."""

import copy

import pytest
import torch
from helpers import classifier, regressor, small_task
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import scatter
from typed_helpers import papers, shop, shop_graph

from pyg_node2grids import GridNet, Node2GridsClassifier, Node2GridsTransform, split_nodes

UNTRAINED = {'lr': 0, 'epochs': 1}  # Whatever such a fit knows is the linear members'.


def linear_graph(kind='classes', n=900):
    """Returns a graph whose labels are linear in own and neighbours' features, and their score."""
    edges = torch.randint(n, (2, 3 * n))
    data = Data(x=torch.randn(n, 5), edge_index=torch.cat([edges, edges.flip(0)], dim=1))
    around = scatter(data.x[data.edge_index[0]], data.edge_index[1], dim_size=n, reduce='mean')
    score = data.x[:, :2] + 2 * around[:, 2:4]
    labels = {'classes': score.argmax(1), 'labels': (score > 0).float(), 'values': 50 * score + 9}
    data.y = labels[kind]
    return split_nodes(data, seed=0), score


@pytest.mark.parametrize('kind', ['classes', 'labels', 'values'])
def test_the_linear_member_learns_each_kind_of_label(kind, tmp_path):
    data, _ = linear_graph(kind)
    make = regressor if kind == 'values' else classifier
    model = make(**UNTRAINED).fit(data)
    assert model.score(data) > 0.92
    assert make(linear=False, **UNTRAINED).fit(data).score(data) < 0.7

    model.save(tmp_path / 'model.pt')
    assert_close(type(model).load(tmp_path / 'model.pt').predict(data), model.predict(data))
    grid = model.transform(data).grid
    assert_close(torch.export.export(model.model, (grid,)).module()(grid), model.model(grid))
    assert model.embed(data).shape == (900, model.settings['hidden_channels'])


def test_reasons_and_explain_see_the_linear_member():
    data, score = linear_graph('values')
    data.y = data.y[:, 0]
    reg, node = regressor(**UNTRAINED).fit(data), int(score[:, 0].argmax())
    reasons = reg.reasons(data, [node], top=None)
    assert reasons.effect.sum() == pytest.approx(50 * float(score[node, 0]), rel=0.1)
    effects = reg.explain(data, node).node_mask
    assert float(effects[node, 0]) == pytest.approx(50 * float(data.x[node, 0]), rel=0.15)


def test_a_member_that_adds_nothing_is_dropped():
    data, _ = linear_graph(n=2000)
    data.y = (data.x[:, 0] * data.x[:, 1] > 0).long()
    clf = classifier(epochs=60).fit(data)
    assert type(clf.model) is GridNet and clf.score(data) > 0.85


@pytest.mark.parametrize('net', ['context', 'mean'])
def test_a_chosen_net_trains_alone(net):
    clf = classifier(net=net).fit(linear_graph()[0])
    assert type(clf.model) is GridNet and clf.settings['net'] == net and len(clf.history) == 4


def test_the_linear_member_honours_sample_weights():
    data, score = linear_graph()
    is_right = torch.rand(900) < 0.4
    data.y = data.y.where(is_right, 1 - data.y)
    for weight, least, most in [(None, 0, 0.5), (is_right + 1e-3, 0.85, 1)]:
        found = classifier(**UNTRAINED).fit(data, sample_weight=weight).predict(data)
        assert least <= (found == score.argmax(1)).float().mean() <= most


def test_the_linear_member_honours_class_weights():
    data, score = linear_graph(n=2000)
    data.y = (score[:, 0] + 2 * torch.randn(2000) > 3).long()
    plain, balanced = (
        classifier(class_weight=weight, **UNTRAINED).fit(data).predict(data).float().mean()
        for weight in (None, 'balanced')
    )
    assert plain < 0.08 and 0.25 < balanced < 0.5


def test_the_linear_member_honours_the_loss():
    data, score = linear_graph(n=2000)
    data.y = score[:, 0] + 30 * (torch.rand(2000) < 0.15)
    for loss, offset in [('squared_error', 4.5), ('absolute_error', 0.0)]:
        found = regressor(loss=loss, epochs=20).fit(data).predict(data)
        assert float((found - score[:, 0]).mean()) == pytest.approx(offset, abs=1)


def test_an_inductive_blend_reads_no_test_node():
    data, _ = linear_graph()
    val_data = linear_graph()[0]
    changed = copy.copy(data).update({'x': data.x.where(data.train_mask[:, None], 7)})
    fits = [classifier(inductive=True, **UNTRAINED).fit(g, val_data) for g in (data, changed)]
    assert fits[0].model.linear is not None
    assert_close(*(clf.predict_proba(data) for clf in fits))


def test_a_warm_start_fits_the_linear_member_again():
    data, _ = linear_graph()
    clf = classifier(**UNTRAINED).fit(data)
    data.y = 1 - data.y
    assert clf.fit(data, warm_start=True).score(data) > 0.9


@pytest.mark.parametrize('num_train', [100, 600])
def test_without_validation(num_train):
    """Few labels give the linear member half. Of more, some are held out to judge by."""
    data, _ = linear_graph()
    data.train_mask = torch.arange(900) < num_train
    del data.val_mask, data.test_mask
    clf = Node2GridsClassifier(seed=0, progress=False, lr=0).fit(data)
    assert clf.score(data, ~data.train_mask) > 0.85


@pytest.mark.parametrize(
    ('graph', 'setting'),
    [
        (small_task, {'include_cutoff': True}),
        (small_task, {'net': 'mean', 'conv_channels': 8}),
        (small_task, {'net': 'paper', 'depth': 2}),
        (papers, {'node_dropout': 0.5}),
        (lambda: shop_graph(shop()), {'k': 4}),
    ],
)
def test_a_setting_that_cannot_act_is_refused(graph, setting):
    pytest.importorskip('pandas')
    with pytest.raises(ValueError, match=rf"\['{[*setting][-1]}'\] have no effect"):
        Node2GridsClassifier(**setting).fit(graph())


def test_the_papers_method_is_a_preset():
    data = small_task()
    preset, net = (classifier(**how).fit(data) for how in ({'preset': 'paper'}, {'net': 'paper'}))
    assert preset.settings['net'] == 'paper' and preset.history == net.history
    with pytest.warns(UserWarning, match="'k' and 'theta' do not count"):
        classifier().fit(Node2GridsTransform(4)(data))
