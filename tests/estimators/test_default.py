"""The recipes of `default` and `best`, and that each takes every way in."""

import copy
import math
import pickle

import pytest
import torch
from helpers import QUIET, assert_same_weights, classifier, small_task
from internals import trainer
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import Planetoid
from torch_geometric.utils import index_to_mask

from pyg_node2grids import (
    GridLoader,
    NeighborTable,
    Node2GridsClassifier,
    Node2GridsTransform,
    select_neighbors,
)
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.training.balance import DistributionAlignment, ShareLimit


@pytest.mark.parametrize(
    ('num_train', 'change', 'nets', 'rank'),
    [
        (600, {}, ['context'], 'degree'),
        (60, {}, ['context', 'mean'], 'walk'),
        (60, {'x': None}, ['context'], 'degree'),
        (600, {'edge_weight': 'random'}, ['context'], 'walk'),
    ],
)
def test_the_nets_follow_the_problem(num_train, change, nets, rank):
    data = simulated_graph(1000, num_features=8, num_train=num_train)
    for key, value in change.items():
        data[key] = torch.rand(data.num_edges) if value else None
    clf = classifier(epochs=1)
    assert (clf.settings['net'], clf.settings['k']) == ('auto', 6)
    again = Node2GridsClassifier(seed=0, progress=False, device='cpu', **clf.settings).fit(data)
    settings = clf.fit(data).settings
    assert [member.settings.net for member in clf._fitted.members] == nets
    assert (settings['rank'], settings['use_labels']) == (rank, True)
    assert again.settings == settings


@pytest.mark.parametrize('preset', ['default', 'best', 'paper/cora', 'tuned/cora'])
def test_passing_a_setting_its_own_value_changes_nothing(preset):
    plain = Node2GridsClassifier(preset)
    for name, value in plain.settings.items():
        assert Node2GridsClassifier(preset, **{name: value}).settings == plain.settings, name
    if preset != 'best':  # Its nets differ from the first, which `settings` shows.
        given = Node2GridsClassifier(preset, **plain.settings)
        assert given._call.candidates == plain._call.candidates


def test_the_settings_of_a_fit_with_one_net_repeat_it():
    data = simulated_graph(900, num_features=10, num_train=600)
    clf = Node2GridsClassifier(seed=0, progress=False).fit(data)
    for given in (clf.settings, {'epochs': 400}):
        assert (
            Node2GridsClassifier(seed=0, progress=False, **given).fit(data).history == clf.history
        )


@pytest.mark.parametrize(
    ('given', 'message'),
    [
        ({'preset': 'default/v1'}, "'preset' must be one of"),
        ({'fill': 'zero'}, "pass net='paper'"),
        ({'cached': True}, "Unknown setting 'cached'"),
        ({'consistency': True}, "'consistency' must be a number"),
    ],
    ids=str,
)
def test_a_call_that_is_no_longer_offered_names_its_successor(given, message):
    with pytest.raises(ValueError, match=message):
        Node2GridsClassifier(**given)


def test_every_way_into_the_model_gives_the_prediction(kind, device):
    data = small_task(num_features=70)
    data.x = data.x * 5 + 3
    clf = classifier(device=device, **kind).fit(data)
    expected, model = clf.predict_proba(data), clf.model.cpu()
    dense, lazy = (clf.transform(data, materialize=m) for m in (True, False))
    inputs = [(dense,), (dense.grid,), (lazy,)]
    inputs += [(next(iter(GridLoader(lazy, 300, materialize=m))),) for m in (True, False)]
    inputs += [(clf.transform(data, nodes=range(300), materialize=m),) for m in (True, False)]
    for arguments in inputs:
        assert_close(model(*arguments).softmax(1), expected)
    for pair in (Batch.from_data_list([lazy, lazy]), next(iter(GridLoader([lazy, lazy], 600)))):
        assert_close(model(pair).softmax(1), expected.repeat(2, 1))
    assert_close(clf.embed(data, [4, 1]), model.embed(dense.grid[[4, 1]]))
    assert_close(pickle.loads(pickle.dumps(clf)).predict_proba(data), expected)

    assert dense.x.shape == lazy.x.shape == (300, 70)  # It holds no label.
    for arguments in [(data.x, data.edge_index), (Node2GridsTransform(6)(data),)]:
        with pytest.raises((ValueError, TypeError), match=r'clf\.transform'):
            model(*arguments)


def test_the_papers_net_follows_its_settings_on_plain_edges():
    data = small_task()
    data.edge_index = data.edge_index[:, ::3]
    clf = classifier(net='paper', fill='zero', flow='target_to_source', second_hop=False).fit(data)
    t = clf.transform(data)
    assert_close(clf.model(t.x, t.edge_index).softmax(1), clf.predict_proba(data))
    assert clf.model(t.x * torch.rand(300, 1), t.edge_index).shape == (300, 3)  # As an explainer.
    data.x += 2  # A graph that has drifted is not taken for an unscaled one.
    assert_close(clf.model(clf.transform(data)).softmax(1), clf.predict_proba(data))


def test_a_table_gives_the_fresh_prediction_beside_a_hub(kind, tmp_path):
    data = simulated_graph(900, num_features=70, num_train=400)
    spokes = torch.stack([torch.zeros(700, dtype=torch.long), torch.arange(100, 800)])
    data.edge_index = torch.cat([data.edge_index, spokes, spokes.flip(0)], dim=1)
    clf, edges = classifier(**kind).fit(data), data.edge_index[:, torch.randperm(data.num_edges)]
    table = NeighborTable(edges[:, :4000], 6, 900)
    for part in edges[:, 4000:].split(700, dim=1):
        table.add_edges(part)
    table.save(tmp_path / 'table.pt')
    served, expected = Data(x=data.x, y=data.y, train_mask=data.train_mask), clf.predict_proba(data)
    for source in (table, NeighborTable.load(tmp_path / 'table.pt')):
        for nodes in ([0], [100, 5, 100], [], list(range(900))):
            assert_close(clf.predict_proba(served, nodes, table=source), expected[nodes])
            grid = clf.transform(served, nodes=nodes, table=source).grid
            assert_close(clf.model(grid).softmax(1), expected[nodes])


def test_training_hides_all_labels_from_some_grids():
    step = trainer(small_task(avg_degree=30), **QUIET | {'label_dropout': 0.25}).step
    grids = step.batcher.batch(torch.arange(101).repeat(20))
    before, after = grids.blocks, step.noise(grids, 6).blocks
    is_hidden = ~after['labels'].labels.flatten(1).any(1)
    assert is_hidden.float().mean() == pytest.approx(0.25, abs=0.03)
    assert not after['slots'].labels[is_hidden].any()  # The means on the cards too.
    assert_close(after['slots'].labels[~is_hidden], before['slots'].labels[~is_hidden])
    for name in ('slots', 'summaries'):
        assert_close(after[name].columns, before[name].columns)


@pytest.mark.filterwarnings('error::UserWarning', 'ignore:The model never predicts')
@pytest.mark.parametrize('summaries', [True, False])
@pytest.mark.parametrize('use_labels', [True, False])
def test_each_switch_turns_its_part_off(use_labels, summaries):
    data = small_task()
    clf = classifier(net='context', k=2, use_labels=use_labels, summaries=summaries).fit(data)
    node = int(data.edge_index[1].bincount().argmax())
    far = ~index_to_mask(select_neighbors(data.edge_index, 2)[node], data.num_nodes)
    far[node] = False

    def reads(**change):
        found = [clf.predict_proba(g, [node]) for g in (data, copy.copy(data).update(change))]
        return not torch.allclose(*found)

    assert reads(y=(data.y + 1) % 3) == use_labels
    assert reads(x=data.x + far[:, None]) == summaries


def test_without_features():
    data = simulated_graph(1500, num_features=5, num_train=700, homophily=0.9)
    x, data.x = data.x, None
    clf = classifier(epochs=20).fit(data)
    assert clf.score(data, 'test_mask') > 0.85
    table, served = (
        NeighborTable(data.edge_index, 6, 1500),
        Data(y=data.y, train_mask=data.train_mask),
    )
    assert_close(clf.predict_proba(served, [3], table=table), clf.predict_proba(data, [3]))
    with pytest.raises(ValueError, match='without features'):
        clf.predict(copy.copy(data).update({'x': x[:, :1]}))
    with pytest.raises(ValueError, match='default preset needs none'):
        classifier(net='paper').fit(data)


def test_wide_sparse_features_stay_sparse():
    data = small_task()
    at = torch.stack([torch.arange(300).repeat(5), torch.randint(50_000, (1500,))])
    data.x = torch.sparse_coo_tensor(at, torch.ones(1500), (300, 50_000), check_invariants=True)
    with torch.profiler.profile(profile_memory=True) as record:
        classifier(epochs=1, conv_channels=8).fit(data).predict(data)
    assert 0 < max(event.self_cpu_memory_usage for event in record.events()) < 300 * 50_000 * 2


def test_best_blends_its_nets_and_resumes(tmp_path):
    data, path, options = small_task(), tmp_path / 'run.pt', {'epochs': 3, 'consistency_nodes': 9}
    clf = classifier('best', **options).fit(data)
    members, grid = clf._fitted.members, clf.transform(data).grid
    assert [entry['epoch'] for entry in clf.history] == list(range(1, 3 * len(members) + 1))
    weights, linear = clf._fitted.mix.weights, getattr(clf.model, 'linear', None)
    logits = sum(weights.get(i, 0) * member.net(grid) for i, member in enumerate(members))
    logits = logits + (0 if linear is None else linear(*members[0].net._read(grid)))
    assert len(weights) > 1
    assert_close(clf.predict_proba(data), logits.softmax(1))

    for stop in (3, 5):
        classifier('best', **options).fit(
            data, checkpoint=path, callback=lambda e, s=stop: e['epoch'] == s
        )
        assert len(Node2GridsClassifier.load(path).history) == stop
    resumed = classifier('best', **options).fit(data, checkpoint=path)
    assert resumed.history == clf.history
    assert_same_weights(resumed, clf)
    assert_same_weights(Node2GridsClassifier.load(path, device='cpu'), clf)


def test_the_limit_holds_back_only_a_class_that_takes_over():
    tally = torch.zeros(4)
    balance, logits = (
        ShareLimit(torch.full((4,), 0.25), 100, tally),
        torch.tensor([[[9.0, 0, 0, 0]]]),
    )
    assert not balance(logits, torch.ones(1)).any()
    for _ in range(200):
        balance.update()
    bias = balance(logits, torch.ones(1))
    assert bias[0] == pytest.approx(4 * math.log(0.5), rel=1e-2) and not bias[1:].any()


@pytest.mark.parametrize(('num_labels', 'strength'), [(2, 0.4), (4, 0.2), (40, 0.1)])
def test_the_pull_answers_to_the_last_step(num_labels, strength):
    balance = DistributionAlignment(torch.tensor([0.5, 0.5, 0]), num_labels, torch.zeros(3))
    logits = 3 * torch.eye(3)[None, [0, 0, 0, 1, 1]]
    assert not balance(logits, torch.tensor([1, 1, 1, 1, 0])).any()
    balance.update()
    expected = [strength * math.log(0.5 / 0.75), strength * math.log(0.5 / 0.25), 0]
    assert balance(logits, torch.ones(5)).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize('count', [10, 20])
def test_consistency_does_not_collapse_on_cora(root, count):
    data, scores = Planetoid(root, 'Cora')[0], {'auto': 0, 0: 0}
    for seed in range(2):
        order = torch.randperm(140, generator=torch.Generator().manual_seed(seed))
        data.train_mask = index_to_mask(order[:count], 2708)
        for weight in scores:
            clf = Node2GridsClassifier(seed=seed, progress=False, consistency=weight).fit(data)
            scores[weight] += clf.score(data, 'test_mask')
    assert scores['auto'] >= scores[0]
