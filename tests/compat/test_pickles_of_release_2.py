"""Pickles and unfinished checkpoints that release 0.2.0 wrote. Never write them again."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import REPO, todays_call
from sklearn.metrics import matthews_corrcoef
from torch.testing import assert_close
from torch_geometric.data import Data

import pyg_node2grids
from pyg_node2grids import GridLoader, Node2GridsNet, Node2GridsTransform, select_neighbors

FOLDER = REPO / 'tests/fixtures/release_2'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
RUNS = EXPECTED['runs']
CLOSE = {'atol': 1e-4, 'rtol': 1e-4}


def graph(name):
    return Data.from_dict(torch.load(FOLDER / 'graphs.pt', weights_only=True)[name])


def unpickled(name):
    return pickle.loads((FOLDER / f'{name}.pkl').read_bytes())


def answers(estimator, data):
    return getattr(estimator, 'predict_proba', estimator.predict)(data)


@pytest.mark.parametrize('name', RUNS)
def test_an_estimator(name):
    run, data = RUNS[name], graph(RUNS[name]['graph'])
    old = unpickled(f'{name}_estimator')
    for estimator in (old, pickle.loads(pickle.dumps(old))):
        assert type(estimator).__name__ == run['class'] and estimator.history == run['history']
        assert estimator.get_params().items() >= todays_call(run['call']).items()
        assert_close(answers(estimator, data), run['answers'], **CLOSE)
        assert_close(estimator.embed(data, range(6)), run['embeddings'], **CLOSE)
        # A net that was exported then still gets the grids that it expects.
        assert_close(estimator.transform(data).grid[:6], run['grid'], **CLOSE)
    assert old.fit(data, warm_start=True).history[0]['epoch'] == 1


@pytest.mark.parametrize('name', RUNS)
def test_a_net(name):
    run, estimator = RUNS[name], unpickled(f'{name}_estimator')
    net = torch.load(FOLDER / f'{name}_net.pt', weights_only=False)
    assert_close(net(run['grid']), run['outputs'], **CLOSE)
    assert_close(net(estimator.transform(graph(run['graph'])))[:6], run['outputs'], **CLOSE)

    for parameter in estimator.model.parameters():
        parameter.data.zero_()
    estimator.model.load_state_dict(run['weights'])
    assert_close(estimator.model(run['grid']), run['outputs'], **CLOSE)


@pytest.mark.parametrize('name', RUNS)
def test_an_unfinished_checkpoint_ends_as_it_did_in_the_release(name, tmp_path):
    run, data = RUNS[name], graph(RUNS[name]['graph'])
    path = shutil.copy(FOLDER / f'{name}_unfinished.pt', tmp_path)
    estimator = getattr(pyg_node2grids, run['class'])(**todays_call(run['call'])).fit(
        data, checkpoint=path
    )
    assert len(estimator.history) == len(run['history'])
    begun = 3 * -(-run['stop'] // 3)  # A net that was not begun draws its own first weights.
    assert_close(estimator.history[:begun], run['history'][:begun], atol=1e-2, rtol=0)
    losses = ([entry['loss'] for entry in h[:begun]] for h in (estimator.history, run['history']))
    assert_close(*losses, **CLOSE)


def test_an_unfitted_estimator():
    clf = unpickled('unfitted_estimator')
    assert clf.get_params()['metric'] is matthews_corrcoef and clf.history == []
    assert len(clf.fit(graph('classes')).history) == 2 * 3  # Both nets train.


def test_bound_estimators():
    nodes, names = np.arange(80)[:, None], np.array(['a', 'b', 'c'])[graph('classes').y]
    clf, expected = unpickled('bound_classifier'), EXPECTED['bound']
    assert_close(clf.predict_proba(nodes), expected['classifier'].numpy(), **CLOSE)
    assert_close(
        unpickled('bound_regressor').predict(nodes), expected['regressor'].numpy(), **CLOSE
    )
    fits = [bound.fit(nodes, names) for bound in (clf, unpickled('bound_unfitted'))]
    assert_close(*(bound.predict_proba(nodes) for bound in fits), **CLOSE)


def test_a_table_and_its_model():
    pytest.importorskip('pandas', '3')
    frame = unpickled('tables_estimator').predict_frame(unpickled('tables_graph'))
    assert frame.index.tolist() == [f'u{i}' for i in range(80)]
    assert_close(torch.tensor(frame[['bad', 'good']].to_numpy()), EXPECTED['tables'], **CLOSE)


def test_the_inputs_of_a_fitted_net():
    net, saved = unpickled('context_estimator').model, unpickled('context_inputs')
    saved['dataset'] = next(iter(GridLoader(saved['dataset'], 6)))
    for data in saved.values():
        assert_close(net(data)[:6], RUNS['context']['outputs'], **CLOSE)


def test_the_inputs_of_the_papers_net():
    saved, data = unpickled('paper_inputs'), graph('classes')
    net, grid = Node2GridsNet(5, 4, 3, k=4).eval(), Node2GridsTransform(4)(data).grid
    for name in ('dataset', 'sparse dataset'):
        assert_close(next(iter(GridLoader(saved[name], 80))).grid, grid)
    for batch in (saved['batch'], saved['transform'](data)):
        assert_close(net(batch), net(grid))
    assert_close(saved['table'].neighbors, select_neighbors(data.edge_index, 4, 80))
