"""Files of releases 0.3.0 to 0.5.0, with the calls that wrote them. Never write them again."""

import pytest
import torch
from helpers import REPO, todays_call
from torch.testing import assert_close

import pyg_node2grids
from pyg_node2grids import (
    GridEncoder,
    GridNet,
    NeighborTable,
    Node2GridsClassifier,
    Node2GridsNet,
)

FORMATS = (3, 4, 5)
CLOSE = {'atol': 1e-3, 'rtol': 1e-3}  # Typed blocks are in float16.


def path_of(version, name):
    return REPO / f'tests/fixtures/format_{version}/{name}.pt'


def unpickle(version, name):
    return torch.load(path_of(version, name), weights_only=False)


EXPECTED = {v: torch.load(path_of(v, 'expected'), weights_only=True) for v in FORMATS}
RUNS = [(version, name) for version in FORMATS for name in EXPECTED[version]['runs']]
OWN_LOOPS = [(version, name) for version in FORMATS for name in EXPECTED[version]['own']]


def graph(version, name):
    if name in ('shop', 'tables', 'churn', 'spending'):
        pytest.importorskip('pandas')
    return unpickle(version, f'{name}_graph')


def answers(estimator, data, **options):
    return getattr(estimator, 'predict_proba', estimator.predict)(data, **options).cpu()


@pytest.mark.parametrize('kind', ['model', 'checkpoint'])
@pytest.mark.parametrize(('version', 'name'), RUNS)
def test_predictions(version, name, kind, device):
    run, path = EXPECTED[version]['runs'][name], path_of(version, f'{name}_{kind}')
    estimator = getattr(pyg_node2grids, run['class']).load(path, device=device)
    assert_close(answers(estimator, graph(version, run['graph'])), run['answers'], **CLOSE)
    assert estimator.history == run['history']


@pytest.mark.filterwarnings('ignore:The model never predicts')
@pytest.mark.parametrize(('version', 'name'), RUNS)
def test_a_checkpoint_resumes_under_the_call_that_wrote_it(version, name, tmp_path):
    run, path = EXPECTED[version]['runs'][name], tmp_path / 'run.pt'
    path.write_bytes(path_of(version, f'{name}_checkpoint').read_bytes())
    estimator = getattr(pyg_node2grids, run['class'])(**todays_call(run['call']) | {'epochs': 6})
    history = estimator.fit(graph(version, run['graph']), checkpoint=path).history
    assert history[:-2] == run['history']


@pytest.mark.filterwarnings('ignore:The model never predicts')
@pytest.mark.parametrize('name', EXPECTED[5]['unfinished'])
def test_an_unfinished_blend_ends_as_it_did(name, tmp_path):
    run, path = EXPECTED[5]['runs'][name], tmp_path / 'run.pt'
    path.write_bytes(path_of(5, f'{name}_unfinished').read_bytes())
    kind, data = getattr(pyg_node2grids, run['class']), graph(5, run['graph'])
    assert_close(answers(kind.load(path), data), EXPECTED[5]['unfinished'][name], **CLOSE)
    resumed = kind(**run['call']).fit(data, checkpoint=path)
    assert_close(answers(resumed, data), run['answers'], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ('name', 'table', 'column'), [('churn', 'visits', 'minutes'), ('spending', 'orders', 'amount')]
)
def test_a_saved_forecast_reads_tables_and_remembers_those_of_training(name, table, column):
    pd, run = pytest.importorskip('pandas'), EXPECTED[5]['runs'][name]
    tables = {key: pd.DataFrame(**plain) for key, plain in unpickle(5, 'tables').items()}
    estimator = getattr(pyg_node2grids, run['class']).load(path_of(5, f'{name}_model'))
    scores = estimator.forecast(tables).iloc[:, -1]
    assert scores.index.tolist() == EXPECTED[5]['forecasts'][name]['ids']
    assert_close(scores.tolist(), EXPECTED[5]['forecasts'][name]['scores'], **CLOSE)
    tables[table][column] *= 100
    with pytest.raises(ValueError, match=column):
        estimator.forecast(tables)


@pytest.mark.parametrize('version', FORMATS)
def test_a_table_with_weights(version):
    clf, expected = Node2GridsClassifier.load(path_of(version, 'weighted_model')), EXPECTED[version]
    data = graph(version, 'weighted')
    data.edge_index = data.edge_weight = None
    pickled = unpickle(version, 'plain_pickles')['table']
    for table in (NeighborTable.load(path_of(version, 'table')), pickled):
        assert_close(table.neighbors, expected['neighbors'])
        found = answers(clf, data, table=table)
        assert_close(found, expected['runs']['weighted']['answers'], **CLOSE)


@pytest.mark.parametrize(('version', 'name'), OWN_LOOPS)
def test_the_state_dicts_of_an_own_loop(version, name):
    saved, encoder = EXPECTED[version]['own'][name], GridEncoder()
    data = graph(version, name)
    encoder.load_state_dict(saved['encoder'])
    net = GridNet(encoder.channels, 8, 3, conv_channels=2).eval()
    net.load_state_dict(saved['net'])
    assert_close(net(encoder(data)), saved['logits'], **CLOSE)


@pytest.mark.parametrize(
    ('version', 'name', 'run'),
    [(3, 'shop', 'shop'), (4, 'churn', 'churn'), (5, 'churn', 'churn'), (5, 'directed', 'directed')]
    + [(version, 'plain', 'context') for version in FORMATS],
)
def test_pickles(version, name, run):
    data, expected = graph(version, name), EXPECTED[version]
    saved = unpickle(version, f'{name}_pickles')
    for encoded in (saved['encoded'], saved['encoder'](data)):
        assert_close(saved['net'](encoded), expected['own'][name]['logits'], **CLOSE)
    assert_close(answers(saved['estimator'], data), expected['runs'][run]['answers'], **CLOSE)


@pytest.mark.parametrize('version', [4, 5])
def test_the_papers_net_and_its_transformed_graphs(version):
    saved, expected = unpickle(version, 'paper_pickles'), EXPECTED[version]['paper']
    loaded = Node2GridsNet(saved['table'].num_features, 8, 3, k=4).eval()
    loaded.load_state_dict(expected['net'])
    for net in (saved['net'], loaded):
        assert_close(net(saved['dense']), expected['logits'], **CLOSE)
        assert_close(net(saved['table']), expected['logits'], **CLOSE)
