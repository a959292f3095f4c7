"""Pickles, grids and unfinished checkpoints that release 0.4.0 wrote. Never write them again."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import REPO
from torch.testing import assert_close

import pyg_node2grids
from pyg_node2grids import Forecast, GridLoader, Node2GridsClassifier, Node2GridsNet, from_tables

FOLDER = REPO / 'tests/fixtures/release_4'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
RUNS = EXPECTED['runs']
CLOSE = {'atol': 1e-3, 'rtol': 1e-3}  # Typed blocks are in float16.
NODES = torch.tensor([0, 7, 20])  # Those whose grids were kept.

pytest.importorskip('pandas')


def unpickled(name):
    return torch.load(FOLDER / f'{name}.pt', weights_only=False)


def graph_of(run):
    return unpickled(f'{run["graph"]}_graph')


def answers(estimator, data):
    predict = getattr(estimator, 'predict_proba', estimator.predict)
    return predict(data, torch.arange(0, 60, 5)).cpu()


@pytest.mark.parametrize('name', RUNS)
def test_an_estimator_makes_the_same_blocks_answers_and_reasons(name):
    run, old = RUNS[name], unpickled(f'{name}_pickles')['estimator']
    data = graph_of(run)
    for estimator in (old, pickle.loads(pickle.dumps(old))):
        assert estimator.history == run['history']
        assert_close(estimator.transform(data, nodes=NODES).grid, run['grid'], **CLOSE)
        assert_close(answers(estimator, data), run['answers'], **CLOSE)
    by_name = old.explain(data, NODES[1:2]).block_effects  # The names of columns are shorter now.
    assert_close([*by_name.values()], [*run['effects'].values()], **CLOSE)
    effects = torch.tensor(old.reasons(data, NODES, top=2).effect.tolist())
    assert_close(effects, run['reasons']['effect'], **CLOSE)


@pytest.mark.parametrize('form', ['net', 'whole'])
@pytest.mark.parametrize('name', RUNS)
def test_a_net(name, form):
    """A net that was altered, here by pruning, is pickled whole, with the names of its layers."""
    net = unpickled(f'{name}_pickles')[form]
    assert_close(net(RUNS[name]['grid']), RUNS[name]['outputs'], **CLOSE)


@pytest.mark.parametrize('name', RUNS)
def test_an_unfinished_checkpoint_knows_its_data_and_ends_as_it_did(name, tmp_path):
    run, stop = RUNS[name], RUNS[name]['stop']
    kind, data = getattr(pyg_node2grids, run['class']), graph_of(run)
    path = shutil.copy(FOLDER / f'{name}_unfinished.pt', tmp_path)
    assert_close(answers(kind.load(path), data), run['unfinished'], **CLOSE)
    history = kind(**run['call']).fit(data, checkpoint=path).history
    assert history[:stop] == run['history'][:stop] and len(history) == len(run['history'])
    losses = ([entry['loss'] for entry in each] for each in (history, run['history']))
    assert_close(*losses, atol=0.01, rtol=0)


@pytest.mark.parametrize('name', ['class', 'spending'])
def test_a_model_with_a_column_named_class(name):
    run = RUNS[name]
    estimator = getattr(pyg_node2grids, run['class']).load(FOLDER / f'{name}_model.pt')
    assert_close(answers(estimator, graph_of(run)), run['answers'], **CLOSE)


def test_a_model_that_had_no_validation():
    clf = Node2GridsClassifier.load(FOLDER / 'unvalidated_model.pt')
    assert_close(answers(clf, unpickled('unvalidated_graph')), EXPECTED['unvalidated'], **CLOSE)


@pytest.mark.parametrize('name', ['context', 'attributes', 'spending'])
def test_the_inputs_of_a_net(name):
    net = unpickled(f'{name}_pickles')['net']
    for kind, data in unpickled('inputs')[name].items():
        if kind == 'dataset':
            data = next(iter(GridLoader(data, 3)))
        outputs = net(data)[NODES] if kind == 'encoded' else net(data)
        assert_close(outputs, RUNS[name]['outputs'], **CLOSE)


def test_a_bound_estimator():
    found = unpickled('bound').predict_proba(np.arange(60)[:, None])
    assert_close(found, EXPECTED['bound'].numpy(), **CLOSE)


def test_a_forecast():
    expected = Forecast('customers', 'orders', '20D', 'sum', 'class', every='4D')
    assert unpickled('tables')['forecasts']['spending'] == expected


def test_an_own_loop_goes_on_with_its_optimiser():
    saved, data = unpickled('own_loop'), unpickled('plain_graph')
    before, after = EXPECTED['own loop']
    for net in (saved['net'], saved['whole']):
        assert_close(net(saved['transform'](data)), before, **CLOSE)
        assert_close(net(data.x, data.edge_index), before, **CLOSE)

    net = Node2GridsNet(6, 6, 3, k=3, theta=0.3, conv_channels=2, heads=2)
    optimizer = torch.optim.Adam(net.parameters())
    with pytest.raises(RuntimeError, match=r'Missing.*positions'):
        net.load_state_dict(saved['parameters'])
    net.load_state_dict(saved['weights'])
    optimizer.load_state_dict(saved['optimizer'])
    F.cross_entropy(net(data.x, data.edge_index), data.y).backward()
    optimizer.step()
    assert_close(net(data.x, data.edge_index), after, **CLOSE)


def test_pickles_that_name_a_gpu_work_without_one():
    saved, data = unpickled('gpu_pickles'), unpickled('plain_graph')
    assert_close(answers(saved['estimator'], data), RUNS['context']['answers'], **CLOSE)
    assert len(saved['unfitted'].fit(data).predict(data)) == 90
    assert saved['encoder'](data).grid_offset.shape == (90, 3)
    expected = pyg_node2grids.select_neighbors(data.edge_index, 3, 90)
    assert_close(saved['table'].neighbors.cpu(), expected)
    assert_close(saved['transform'](data).grid, pyg_node2grids.Node2GridsTransform(3)(data).grid)


@pytest.mark.parametrize('name', ['churn', 'spending'])
def test_a_model_gets_its_columns_from_tables_that_are_read_again(name):
    """The orders' date `returned` is left out now, and the models were trained with it."""
    pd, saved = pytest.importorskip('pandas'), unpickled('tables')
    tables = {name: pd.DataFrame(t['columns'], t['index']) for name, t in saved['tables'].items()}
    tables['products'].index.name = 'id'
    time = {'orders': 'placed', 'customers': None}
    data = from_tables(tables, saved['links'], y=saved['forecasts'][name], time=time)
    assert 'returned' not in data['orders'].feature_names
    estimator = unpickled(f'{name}_pickles')['estimator']
    assert any('returned' in column for column in RUNS[name]['effects'])
    assert_close(answers(estimator, data), RUNS[name]['answers'], **CLOSE)
