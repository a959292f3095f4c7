"""Pickles, grids and unfinished checkpoints that release 0.3.0 wrote. Never write them again."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import REPO, todays_call
from torch.testing import assert_close

import pyg_node2grids
from pyg_node2grids import GridDataset, GridLoader, Node2GridsTransform

FOLDER = REPO / 'tests/fixtures/release_3'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
RUNS = EXPECTED['runs']
CLOSE = {'atol': 1e-3, 'rtol': 1e-3}  # Typed blocks are in float16.
NODES = torch.tensor([0, 7, 20])  # Those whose grids were kept.


def unpickled(name):
    return torch.load(FOLDER / f'{name}.pt', weights_only=False)


def graph(name):
    if name in ('shop', 'towns'):
        pytest.importorskip('pandas')
    return unpickled(f'{name.replace(" ", "_")}_graph')


def graphs(run):
    return list(map(graph, run['graph'] if isinstance(run['graph'], list) else [run['graph']]))


def answers(estimator, data):
    return getattr(estimator, 'predict_proba', estimator.predict)(data, torch.arange(0, 60, 5))


def fitted(estimator, run, **options):
    given = {key: graph(value) if key == 'val_data' else value for key, value in run['fit'].items()}
    return estimator.fit(graphs(run), **given, **options)


@pytest.mark.parametrize('name', RUNS)
def test_an_estimator_makes_the_same_blocks_and_answers(name):
    run, old = RUNS[name], unpickled(f'{name}_pickles')['estimator']
    data = graphs(run)[0]
    for estimator in (old, pickle.loads(pickle.dumps(old))):
        assert estimator.history == run['history']
        assert_close(estimator.transform(data, nodes=NODES).grid, run['grid'], **CLOSE)
        assert_close(answers(estimator, data), run['answers'], **CLOSE)
    assert_close(old.explain(data, NODES[1:2]).block_effects, run['effects'], **CLOSE)


@pytest.mark.parametrize('name', RUNS)
def test_a_net(name):
    old = unpickled(f'{name}_pickles')['net']
    for net in (old, pickle.loads(pickle.dumps(old))):
        assert_close(net(RUNS[name]['grid']), RUNS[name]['outputs'], **CLOSE)


@pytest.mark.parametrize('name', RUNS)
def test_an_unfinished_checkpoint_knows_its_data_and_ends_as_it_did(name, tmp_path):
    run = RUNS[name]
    kind = getattr(pyg_node2grids, run['class'])
    path = shutil.copy(FOLDER / f'{name}_unfinished.pt', tmp_path)
    assert_close(answers(kind.load(path), graphs(run)[0]), run['unfinished'], **CLOSE)
    history = fitted(kind(**todays_call(run['call'])), run, checkpoint=path).history
    assert history[:2] == run['history'][:2] and len(history) == len(run['history'])
    losses = ([entry['loss'] for entry in each] for each in (history, run['history']))
    assert_close(*losses, atol=0.01, rtol=0)


@pytest.mark.parametrize('name', ['v1', 'v2', 'best_v2', 'switched'])
def test_a_call_that_is_no_longer_offered_still_trains_its_net(name):
    saved = unpickled(f'{name}_pickles')
    before = saved['estimator'].settings
    for estimator in (saved['estimator'], saved['unfitted']):
        now = fitted(estimator, RUNS[name]).settings
        assert all(now[key] == before[key] for key in ('net', 'fill', 'card_channels', 'epochs'))


@pytest.mark.parametrize('name', ['gaps', 'attributes', 'paper', 'node_times'])
def test_the_inputs_of_a_net(name):
    net = unpickled(f'{name}_pickles')['net']
    for kind, data in unpickled(f'{name}_inputs').items():
        if kind == 'dataset':
            data = next(iter(GridLoader(data, 3)))
        outputs = net(data.grid if kind == 'nodes' else data)
        outputs = outputs[NODES] if kind in ('encoded', 'transformed') else outputs
        assert_close(outputs, RUNS[name]['outputs'], **CLOSE)


def test_an_encoded_graph_maps_its_file_again(monkeypatch):
    monkeypatch.chdir(FOLDER)
    net, saved = unpickled('gaps_pickles')['net'], unpickled('mapped_inputs')
    for dataset in (saved['dataset'], GridDataset(saved['encoded'], NODES)):
        assert_close(net(next(iter(GridLoader(dataset, 3)))), RUNS['gaps']['outputs'], **CLOSE)


@pytest.mark.parametrize('name', EXPECTED['bound'])
def test_a_bound_estimator(name):
    saved, expected = unpickled(f'{name}_bound'), EXPECTED['bound'][name]
    nodes = np.arange(60)[:, None]

    def answers(bound):
        return getattr(bound, 'predict_proba', bound.predict)(nodes)

    assert_close(answers(saved['fitted']), expected['answers'].numpy(), **CLOSE)
    assert_close(*(answers(bound.fit(nodes, expected['y'].numpy())) for bound in saved.values()))


def test_the_papers_net_and_its_inputs():
    saved, data = unpickled('own_pickles'), graph('plain')
    assert_close(saved['net'](data.x, data.edge_index), EXPECTED['own net'], **CLOSE)
    assert saved['lazy net'](data.x, data.edge_index).shape == (90, 3)

    dense = Node2GridsTransform(3)(data).grid
    sparse = Node2GridsTransform(3)(data.update({'x': data.x.relu()})).grid
    assert_close(next(iter(GridLoader(saved['sparse'], 90))).grid, sparse)
    assert_close(next(iter(GridLoader(saved['mixed'], 180))).grid, torch.cat([sparse, dense]))
    assert_close(saved['net'](saved['batch']), saved['net'](sparse))
