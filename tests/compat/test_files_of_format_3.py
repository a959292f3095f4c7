"""Files that release 0.3.0 wrote, with the calls that wrote them. Never write them again."""

import pytest
import torch
from helpers import REPO, todays_call
from torch.testing import assert_close

import pyg_node2grids
from pyg_node2grids import GridEncoder, GridNet, NeighborTable, Node2GridsClassifier

FOLDER = REPO / 'tests/fixtures/format_3'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
RUNS = EXPECTED['runs']
CLOSE = {'atol': 1e-3, 'rtol': 1e-3}  # Typed blocks are in float16.


def graph(name):
    if name in ('shop', 'tables'):
        pytest.importorskip('pandas')
    return torch.load(FOLDER / f'{name}_graph.pt', weights_only=False)


def answers(estimator, data, **options):
    return getattr(estimator, 'predict_proba', estimator.predict)(data, **options).cpu()


@pytest.mark.parametrize('kind', ['model', 'checkpoint'])
@pytest.mark.parametrize('name', RUNS)
def test_predictions(name, kind, device):
    run, path = RUNS[name], FOLDER / f'{name}_{kind}.pt'
    estimator = getattr(pyg_node2grids, run['class']).load(path, device=device)
    assert_close(answers(estimator, graph(run['graph'])), run['answers'], **CLOSE)
    assert estimator.history == run['history']


@pytest.mark.parametrize('name', RUNS)
def test_a_checkpoint_resumes_under_the_call_that_wrote_it(name, tmp_path):
    run, path = RUNS[name], tmp_path / 'run.pt'
    path.write_bytes((FOLDER / f'{name}_checkpoint.pt').read_bytes())
    estimator = getattr(pyg_node2grids, run['class'])(**todays_call(run['call']) | {'epochs': 6})
    history = estimator.fit(graph(run['graph']), checkpoint=path).history
    assert history[:-2] == run['history']


def test_a_table_with_weights():
    clf = Node2GridsClassifier.load(FOLDER / 'weighted_model.pt')
    data = graph('weighted')
    data.edge_index = data.edge_weight = None
    pickled = torch.load(FOLDER / 'plain_pickles.pt', weights_only=False)['table']
    for table in (NeighborTable.load(FOLDER / 'table.pt'), pickled):
        assert_close(table.neighbors, EXPECTED['neighbors'])
        assert_close(answers(clf, data, table=table), RUNS['weighted']['answers'], **CLOSE)


@pytest.mark.parametrize('name', EXPECTED['own'])
def test_the_state_dicts_of_an_own_loop(name):
    saved, encoder = EXPECTED['own'][name], GridEncoder()
    encoder.load_state_dict(saved['encoder'])
    net = GridNet(encoder.channels, 8, 3, conv_channels=2).eval()
    net.load_state_dict(saved['net'])
    assert_close(net(encoder(graph(name))), saved['logits'], **CLOSE)


@pytest.mark.parametrize(('name', 'run'), [('plain', 'context'), ('shop', 'shop')])
def test_pickles(name, run):
    data = graph(name)
    saved = torch.load(FOLDER / f'{name}_pickles.pt', weights_only=False)
    for encoded in (saved['encoded'], saved['encoder'](data)):
        assert_close(saved['net'](encoded), EXPECTED['own'][name]['logits'], **CLOSE)
    assert_close(answers(saved['estimator'], data), RUNS[run]['answers'], **CLOSE)
