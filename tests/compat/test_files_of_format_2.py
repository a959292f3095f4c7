"""Files that release 0.2.0 wrote, with the calls that wrote them. Never write them again."""

import pytest
import torch
from helpers import REPO, todays_call
from torch.testing import assert_close
from torch_geometric.data import Data

import pyg_node2grids
from pyg_node2grids import GridDataset, NeighborTable, Node2GridsClassifier, from_pandas

FOLDER = REPO / 'tests/fixtures/format_2'
EXPECTED = torch.load(FOLDER / 'expected.pt', weights_only=True)
RUNS = EXPECTED['runs']


def graph(name):
    return Data.from_dict(torch.load(FOLDER / 'graphs.pt', weights_only=True)[name])


def answers(estimator, data):
    return getattr(estimator, 'predict_proba', estimator.predict)(data)


@pytest.mark.parametrize('kind', ['model', 'checkpoint'])
@pytest.mark.parametrize('name', RUNS)
def test_predictions(name, kind, device):
    run = RUNS[name]
    estimator = getattr(pyg_node2grids, run['class']).load(
        FOLDER / f'{name}_{kind}.pt', device=device
    )
    assert_close(answers(estimator, graph(run['graph'])), run[kind], atol=1e-4, rtol=1e-4)
    assert estimator.history == run['history']


@pytest.mark.parametrize('name', RUNS)
def test_a_checkpoint_resumes_under_the_call_that_wrote_it(name, tmp_path):
    run, path = RUNS[name], tmp_path / 'run.pt'
    path.write_bytes((FOLDER / f'{name}_checkpoint.pt').read_bytes())
    estimator = getattr(pyg_node2grids, run['class'])(**todays_call(run['call']) | {'epochs': 6})
    history = estimator.fit(graph(run['graph']), checkpoint=path).history
    assert history[:-2] == run['history']


def test_a_model_of_tables():
    pd = pytest.importorskip('pandas')
    saved = EXPECTED['tables']
    nodes, edges = pd.DataFrame(saved['nodes']).set_index('id'), pd.DataFrame(saved['edges'])
    data = from_pandas(nodes[nodes.columns[::-1]], edges)
    frame = Node2GridsClassifier.load(FOLDER / 'tables_model.pt', device='cpu').predict_frame(data)
    assert_close(torch.tensor(frame[['bad', 'good']].to_numpy()), saved['proba'])


def test_a_neighbor_table():
    table, saved = NeighborTable.load(FOLDER / 'table.pt'), EXPECTED['table']
    assert_close(table.neighbors, saved['before'])
    table.add_edges(saved['edges'])
    assert_close(table.neighbors, saved['after'])


def test_a_pre_transform_cache_of_a_walk():
    grids = torch.cat([item.grid for item in GridDataset(graph('walk'))])
    assert_close(grids, EXPECTED['walk'])
