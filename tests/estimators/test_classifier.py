import statistics

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from helpers import QUIET, assert_same_weights, classifier, small_task
from internals import trainer
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import Planetoid

from pyg_node2grids import NeighborTable, Node2GridsClassifier
from pyg_node2grids.datasets import NamedGraph, score, simulated_graph
from pyg_node2grids.estimators.presets import all_presets

PRESETS = list(all_presets())
NOISY = {'consistency': 1.0, 'feature_dropout': 0.2, 'node_dropout': 0.2, 'neighbor_dropout': 0.2}


def multi_label(seed):
    data = small_task(seed)
    return Data(x=data.x, edge_index=data.edge_index, y=(data.x[:, :4] > 0).float())


def test_learns_and_restores_the_best_epoch(device):
    data = small_task()
    before = data.clone()
    clf = classifier(epochs=200, patience=5, device=device).fit(data)
    assert NamedGraph(data).test_score(clf) > 0.7
    assert [entry['epoch'] for entry in clf.history] == list(range(1, len(clf.history) + 1))
    assert 5 < len(clf.history) < 200
    best = max(entry['val_score'] for entry in clf.history)
    assert score(clf.predict(data, data.val_mask), data.y[data.val_mask]) == pytest.approx(best)
    assert_close(data.to_dict(), before.to_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(('name', 'floor'), [('Cora', 82), ('CiteSeer', 72), ('PubMed', 77)])
def test_default_on_planetoid(root, name, floor):
    task = NamedGraph(Planetoid(root, name)[0])
    runs = [Node2GridsClassifier(seed=seed, progress=False).fit(task.data) for seed in range(2)]
    assert 100 * statistics.mean(map(task.test_score, runs)) >= floor


@pytest.mark.parametrize(
    'scale',
    [
        lambda x: x / x.sum(1, keepdim=True),
        lambda x: (x - x.mean(0)) / x.std(0).clamp(min=1e-6),
        lambda x: torch.cat([x, 1e4 * torch.rand(len(x), 1)], 1),
    ],
    ids=['rows', 'standardised', 'stray column'],
)
def test_default_on_rescaled_cora(root, scale):
    data = Planetoid(root, 'Cora')[0]
    data.x = scale(data.x)
    history = Node2GridsClassifier(seed=0, progress=False).fit(data).history
    assert max(entry['val_score'] for entry in history) > 0.74


@pytest.mark.parametrize('preset', PRESETS)
def test_every_preset_lowers_the_loss(preset):
    clf = classifier(preset, epochs=30, hidden_channels=32).fit(small_task())
    losses = [entry['loss'] for entry in clf.history if entry.get('member', 0) == 0]
    assert losses[-1] < losses[0]


def test_same_seed_same_result_and_no_side_effect():
    data, state = small_task(), torch.get_rng_state()
    a, b, c = (classifier(seed=seed, **NOISY).fit(data) for seed in (1, 1, 2))
    assert_same_weights(a, b)
    assert a.history == b.history != c.history
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    'option',
    [
        *({name: 0.75} for name in NOISY),
        {'attention_decay': 1.0},
        {'weight_decay': 0.1},
        {'label_smoothing': 0.5},
        {'averaging': 0.1},
        {'schedule': 'cosine'},
        {'autocast': True},
        {'second_hop': False},
        {'theta': 0.9},
    ],
    ids=str,
)
def test_each_setting_has_an_effect(option):
    data = small_task()
    assert classifier(**option).fit(data).history != classifier().fit(data).history


def test_reads_no_label_outside_the_masks():
    data, other = small_task(), small_task()
    other.y = torch.where(other.test_mask, 99.5, other.y)
    assert_same_weights(classifier(**NOISY).fit(data), classifier(**NOISY).fit([other]))


def test_inductive_equals_training_on_the_subgraph():
    data, noisy = small_task(), NOISY | {'feature_dropout': 0}  # That draws for each row of x.
    whole = classifier(inductive=True, **noisy).fit(data)
    part = data.subgraph(data.train_mask)
    apart = classifier(**noisy).fit(part, val_data=data)
    assert_same_weights(whole, apart, 1e-4)


@pytest.mark.parametrize('options', [{}, NOISY])
def test_multi_label_graphs(options, device):
    train, test = [multi_label(0), multi_label(1)], [multi_label(3), multi_label(4)]
    train[0].y[::3, 0] = torch.nan
    clf = classifier(epochs=30, device=device, **options).fit(train, [multi_label(2)])
    assert NamedGraph(train, None, test).test_score(clf) > 0.7
    proba = clf.predict_proba(test)
    assert torch.equal(clf.predict(test), (proba > 0.5).long()) and proba.shape == (600, 4)
    assert_close(clf.predict_proba(test[1]), proba[300:])


def test_predictions_follow_nodes():
    data = small_task(num_classes=2)
    clf = classifier().fit(data)
    proba = clf.predict_proba(data)
    assert_close(proba.sum(1), torch.ones(300))
    assert_close(clf.predict_proba(data, [7, 2, 7]), proba[[7, 2, 7]])
    assert clf.predict_proba(data, []).shape == (0, 2)
    table = NeighborTable(data.edge_index, 6, 300)
    served = Data(x=data.x, y=data.y, train_mask=data.train_mask)
    assert_close(clf.predict_proba(served, [9], table=table), proba[[9]])
    for materialize in (True, False):
        assert_close(clf.model(clf.transform(data, materialize=materialize)).softmax(1), proba)


@pytest.mark.parametrize(
    'change',
    [
        lambda d: {'y': d.y[:, None].float()},
        lambda d: {'y': d.y.int().numpy()},
        lambda d: {'train_mask': d.train_mask.nonzero().view(-1).flip(0)},
        lambda d: {'train_mask': torch.stack([d.test_mask, d.train_mask], 1)},
        lambda d: {'train_mask': ~d.val_mask, 'y': d.y.masked_fill(d.test_mask, -1)},
        lambda d: {'train_mask': ~d.val_mask, 'y': torch.where(d.test_mask, torch.nan, d.y)},
        lambda d: {'x': d.x.double()},
        lambda d: {'x': d.x.to_sparse_csr()},
        lambda d: {'x': d.x.clone().requires_grad_()},
        lambda d: {'edge_index': d.edge_index.int().repeat(1, 2)},
        lambda d: T.ToSparseTensor(layout=torch.sparse_csr)(d).to_dict() | {'edge_index': None},
    ],
)
def test_other_forms_of_the_same_graph(change):
    data, other = small_task(), small_task()
    for key, value in (change(data) | {'test_mask': None}).items():
        other[key] = value
    options = {'split': 1, 'batch_size': 50, 'act': 'elu'}  # The last batch has one node.
    expected = classifier(**options).fit(data).predict_proba(data)
    assert_close(classifier(**options).fit(other).predict_proba(other), expected, atol=1e-3, rtol=0)


def test_without_validation_keeps_the_last_epoch():
    data = small_task()
    del data.val_mask
    clf = classifier(epochs=30, patience=1).fit(data)
    assert [entry['member'] for entry in clf.history] == [0] * 30 + [1] * 30
    assert NamedGraph(data).test_score(clf) > 0.7


def test_a_batch_in_parts_equals_the_whole(monkeypatch):
    data = simulated_graph(2000, num_features=10, num_train=1500)
    quiet = QUIET | {'consistency': 1}
    options = {'batch_size': 1000, 'attention_decay': 0.1, 'act': 'elu', **quiet}
    whole = classifier(**options).fit(data)
    monkeypatch.setattr('pyg_node2grids.training.batcher.CPU_PASS_ELEMENTS', 1)
    assert_same_weights(classifier(**options).fit(data), whole, 1e-3)


def test_weight_decay_leaves_no_denormals():
    data = small_task()
    data.x[:, -1] = 0  # Its weights feel only the decay.
    run = trainer(data, net='paper', batch_size=2, epochs=40, patience=None, weight_decay=0.01)
    while not run.is_done:
        run.run_epoch()
    state = run.step.state_dict()
    moments = state['moments']['slot_conv.weight']
    for t in (state['model']['slot_conv.weight'], moments['exp_avg'], moments['exp_avg_sq']):
        assert not ((t != 0) & (t.abs() < torch.finfo().tiny)).any()


def test_progress_bar(capsys):
    classifier().fit(small_task())
    assert capsys.readouterr() == ('', '')
    classifier(progress=True).fit(small_task())
    assert 'val_score' in capsys.readouterr().err
    classifier(progress=True, epochs=500, patience=1).fit(small_task())
    assert '100%' in capsys.readouterr().err.split('\r')[-1]  # It has stopped early.


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda d: {'train_mask': None, 'val_mask': None}, 'RandomNodeSplit'),
        (lambda d: {'train_mask': d.train_mask & False}, 'No training node'),
        (lambda d: {'train_mask': d.train_mask.long()}, r'\.bool\(\)'),
        (lambda d: {'y': d.y.masked_fill(d.val_mask, -1)}, 'No validation node'),
        (lambda d: {'y': d.y + 0.5}, 'class ids'),
        (lambda d: {'y': None}, "no labels 'y'"),
        (lambda d: {'x': d.x.index_fill(0, torch.tensor([7, 9]), torch.nan)}, 'row 7'),
        (lambda d: {'x': d.x.index_fill(0, torch.tensor([8]), -torch.inf).to_sparse()}, 'row 8'),
    ],
)
def test_bad_data_keeps_the_earlier_model(change, message):
    data = small_task()
    clf = classifier(epochs=1).fit(data)
    model = clf.model
    for key, value in change(data).items():
        data[key] = value
    with pytest.raises(ValueError, match=message):
        clf.fit(data)
    assert clf.model is model


def test_bad_calls():
    data = small_task()
    with pytest.raises(ValueError, match='tuned/cora'):
        Node2GridsClassifier('finest')
    with pytest.raises(ValueError, match=r'epoch.*hidden_channels'):
        Node2GridsClassifier(epoch=3)
    for option in (
        {'kernel_size': 17, 'net': 'paper'},
        {'theta': 2},
        {'lr': -1},
        {'epochs': 0},
        {'averaging': 1},
    ):
        with pytest.raises(ValueError, match=f"'{next(iter(option))}' must be"):
            Node2GridsClassifier(**option)
    with pytest.raises(ValueError, match='No node type'):
        classifier().fit(HeteroData())
    with pytest.raises(RuntimeError, match="call 'fit'"):
        classifier().predict(data)
    with pytest.raises(FloatingPointError, match='epoch 1'):
        classifier(lr=1e30, batch_size=10).fit(data)

    clf = classifier(k=np.int64(6), rank='degree').fit(data)
    with pytest.raises(ValueError, match=r'11 features.*10'):
        clf.predict(small_task(num_features=11))
    with pytest.raises(ValueError, match='k=6'):
        clf.predict(data, table=NeighborTable(data.edge_index, 5))
    data.x[4] = torch.nan
    with pytest.raises(ValueError, match='node 4'):
        clf.predict(data, [4])
