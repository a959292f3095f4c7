"""The import, the command line and the examples."""

import importlib
import json
import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import REPO, finish, oracle, python, run_script
from torch_geometric.utils import to_undirected

from pyg_node2grids.__main__ import main
from pyg_node2grids.datasets import simulated_graph
from pyg_node2grids.encoding.storage import read_grids


def test_import_is_light():
    script = """
import sys, threading
import torch_geometric
before, threads, events = set(sys.modules), threading.active_count(), []
sys.addaudithook(lambda event, args: event.startswith('socket.') and events.append(event))
import pyg_node2grids, pyg_node2grids.datasets, pyg_node2grids.plot
added = {name.split('.')[0] for name in set(sys.modules) - before}
heavy = {'ogb', 'numba', 'triton', 'matplotlib', 'sklearn', 'pandas', 'scipy'}
print(sorted(added & heavy), events)
assert threading.active_count() == threads
"""
    assert finish(python('-c', script)).splitlines()[-1] == '[] []'


def test_a_broken_torch_sparse_warns_once(tmp_path):
    (tmp_path / 'torch_sparse.py').write_text("raise OSError('undefined symbol')")
    script = """
import torch, pyg_node2grids
print(pyg_node2grids.select_neighbors(torch.tensor([[0], [1]]), 1).tolist())
"""
    output = finish(python('-c', script, cwd=tmp_path))
    assert output.count('undefined symbol') == 1 and '[[-1], [0]]' in output


def printed_score(capsys):
    return float(re.search(r'test \S+ ([\d.]+)%', capsys.readouterr().out)[1])


def test_command_line(capsys):
    main(['--epochs', '10'])
    ours, baseline = map(float, re.findall(r'([\d.]+)%', capsys.readouterr().out))
    assert ours > baseline > 60
    with pytest.raises(SystemExit):
        main(['--preset', 'finest'])
    assert 'tuned/cora' in capsys.readouterr().err


@pytest.mark.parametrize('name', ['Cora', 'Photo', 'PPI'])
def test_command_line_on_real_data(root, name, capsys):
    main(['--dataset', name, '--root', root, '--epochs', '1' if name == 'PPI' else '10'])
    assert printed_score(capsys) > 35


@pytest.mark.parametrize(
    ('script', 'options', 'floor'),
    [
        ('planetoid', ['--epochs=10'], 0.7),
        ('ppi', ['--epochs=2'], 0.55),
        ('amazon', ['--epochs=6'], 0.8),
        ('amazon', ['--epochs=7', '--dataset=Computers'], 0.75),
        ('own_loop', ['--epochs=3'], 0.85),
        ('replace_gcn', ['--epochs=60'], 0.7),
        ('graph_classification', ['--epochs=3', '--folds=1'], 0.6),
    ],
)
def test_examples(root, script, options, floor):
    assert run_script(f'examples/{script}.py', f'--root={root}', *options)['test_score'] > floor


def test_tables_example():
    pytest.importorskip('pandas')
    assert run_script('examples/tables.py', '--accounts=4000')['test_score'] > 0.85


def test_typed_graph_example():
    assert run_script('examples/typed_graph.py', '--papers=1000')['test_score'] > 0.8


def test_the_shop_examples(tmp_path, monkeypatch):
    pd, sqlalchemy = pytest.importorskip('pandas'), pytest.importorskip('sqlalchemy')
    monkeypatch.chdir(tmp_path)
    run_script('examples/make_shop.py', '--customers=300')
    found = run_script('examples/shop.py')
    assert found['churn_report'].roc_auc.idxmax() == 'model'
    assert found['spending_report'].r2.idxmax() == 'model'
    finish(python(REPO / 'examples/shop_scores.py', cwd=tmp_path))
    scores = pd.read_sql('scores', sqlalchemy.create_engine('sqlite:///scores.sqlite'))
    assert list(scores) == ['id', 'prediction', 'any', 'none', 'time']
    assert len(scores) == found['data']['examples'].latest_mask.sum()


def test_large_graph_example(tmp_path):
    assert run_script('examples/large_graph.py', str(tmp_path), '--nodes=12000')['test_score'] > 0.8
    assert (tmp_path / 'predictions.npy').exists() and list((tmp_path / 'work').glob('means-*'))


def test_fraud_example():
    pytest.importorskip('pandas')
    assert run_script('examples/fraud.py', '--payments=6000')['report'].roc_auc['model'] > 0.85


def relbench_task(folder, kind, label=None):
    """Runs the example on a local folder, for which RelBench downloads nothing.

    Without a `label` to forecast, the task is to complete the column 'is_long'.
    """
    pytest.importorskip('relbench')
    import pandas as pd
    from relbench.manifest import DatasetManifest, TableSpec, TaskManifest

    rng = np.random.default_rng(0)
    days = pd.Timestamp('2025-01-01') + pd.to_timedelta(np.sort(rng.integers(400, size=6000)), 'D')
    users = rng.choice(200, 6000, p=rng.dirichlet([0.5] * 200))
    is_long = (rng.random(6000) < np.where(users % 2, 0.9, 0.1)).astype(int)
    (folder / 'db').mkdir()
    visits = pd.DataFrame({'user_id': users, 'day': days, 'is_long': is_long})
    visits.to_parquet(folder / 'db/visits.parquet')
    pd.DataFrame({'user_id': range(200)}).to_parquet(folder / 'db/users.parquet')
    tables = {'users': TableSpec('user_id'), 'visits': TableSpec(None, 'day', {'user_id': 'users'})}
    DatasetManifest('site', '2025-11-01', '2026-01-01', tables=tables).save(
        folder / 'manifest.yaml'
    )
    task = TaskManifest('visit', 'autocomplete', kind, None, 'visits', None, 'is_long')
    if label is not None:
        task = TaskManifest('visit', 'forecast', kind, None, 'users', 'user_id', 'y', 'timestamp')
        task.timedelta = '14 days'
        task.sql = f"""select timestamp, users.user_id, {label} as y from timestamps
            cross join users left join visits on visits.user_id = users.user_id and day > timestamp
            and day <= timestamp + interval '{{timedelta}}' group by all"""
    task.save(folder / 'tasks/visit/manifest.yaml')
    return run_script('examples/relbench_task.py', str(folder), 'visit')['scores']


@pytest.mark.parametrize(
    ('kind', 'label', 'metric', 'low', 'high'),
    [
        ('regression', 'count(day)', 'nmae', 0, 0.45),
        ('binary_classification', '(count(day) > 0)::int', 'roc_auc', 0.8, 1),
        ('binary_classification', None, 'roc_auc', 0.8, 0.95),
        ('multiclass_classification', '10 * least(count(day), 2)', 'accuracy_score', 0.6, 0.9),
    ],
)
def test_relbench_example(kind, label, metric, low, high, tmp_path):
    assert low < relbench_task(tmp_path, kind, label)[metric] < high


def test_relbench_example_names_a_kind_that_it_cannot_do(tmp_path, capsys):
    with pytest.raises(SystemExit):
        relbench_task(tmp_path, 'multilabel_classification', '[count(day)]')
    assert 'multilabel_classification' in capsys.readouterr().err


def test_a_supervised_link_makes_no_slot(root):
    found = run_script('examples/link_prediction.py', f'--root={root}', '--epochs=20')
    assert found['test_score'] > 0.8
    train, (grids, edges) = found['train'], found['supervision'](found['train'])
    supervised = {frozenset(pair) for pair in edges.t().tolist()}
    others = [pair for pair in train.edge_index.t().tolist() if frozenset(pair) not in supervised]
    assert 0 < len(others) < train.num_edges
    expected = oracle(torch.tensor(others).t(), 8, train.num_nodes)
    assert torch.equal(read_grids([grids]).slots.cpu(), expected)


def test_the_link_example_repeats_itself(root):
    arguments = 'examples/link_prediction.py', f'--root={root}', '--epochs=2'
    assert run_script(*arguments)['scores'] == run_script(*arguments)['scores']


def test_growing_graph_example():
    found = run_script('examples/growing_graph.py', '--nodes=2000', '--arrivals=100')
    assert found['test_score'] > 0.7


def test_a_benchmark_measures_a_row_of_other_code_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPO / 'benchmarks')
    common, calls = importlib.import_module('common'), []

    def measure():
        calls.append(1)
        return {'score': len(calls)}

    def get(name):
        return common.Results(Namespace(out=tmp_path, device='cpu'), 'job').get(measure, name=name)

    assert [get(name)['score'] for name in 'aba'] == [1, 2, 1]
    monkeypatch.setattr(common, 'ALL_CODE', common.ALL_CODE[1:])
    assert get('a')['score'] == 3
    rows = [json.loads(line) for line in (tmp_path / 'job.jsonl').read_text().splitlines()]
    assert [row['score'] for row in rows] == [2, 3]
    assert rows[1]['commit'] == common.current_commit()


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Returns a folder with a small graph of classes, one of quantities, and one as ogbn-arxiv."""
    monkeypatch.syspath_prepend(REPO / 'benchmarks')
    data = simulated_graph(900, num_features=8, num_train=300, homophily=0.9)
    arrays = {key: value.numpy() for key, value in data.items() if torch.is_tensor(value)}
    np.savez(tmp_path / 'classes.npz', **arrays)
    np.savez(tmp_path / 'values.npz', **arrays | {'y': arrays['y'] + 0.5})
    arrays |= {key: value[:, None] for key, value in arrays.items() if key.endswith('_mask')}
    once = data.edge_index[:, data.edge_index[0] < data.edge_index[1]].numpy()
    arrays |= {'x': arrays['x'][:, :0], 'edge_index': once}
    np.savez(tmp_path / 'ogbn-arxiv-nofeatures.npz', **arrays)
    return tmp_path


def test_arxiv_has_its_published_split_in_both_forms(suite):
    splits, file = importlib.import_module('splits'), np.load(suite / 'ogbn-arxiv-nofeatures.npz')
    given = torch.from_numpy(file['edge_index'])
    for name, edges in ((splits.ARXIV, to_undirected(given)), (splits.DIRECTED_ARXIV, given)):
        data = splits.load_suite_graph(suite, name, 1)
        assert torch.equal(data.edge_index, edges) and data.x is None
        assert all(np.array_equal(data[key], file[key][:, 0]) for key in splits.MASKS)


@pytest.mark.parametrize('peer', ['label propagation', 'Correct and Smooth', 'SGC'])
def test_a_peer_that_propagates_reads_no_test_label(suite, peer):
    splits, peers = map(importlib.import_module, ('splits', 'peers.propagation'))
    data = splits.with_labels(splits.load_suite_graph(suite, 'classes', 0), 20, seed=1)
    assert [int(data[key].sum()) for key in splits.MASKS] == [60, 500, 340]

    def accuracy(probabilities, y):
        return float((probabilities.argmax(1) == y).float().mean())

    found = peers.search_peer(data, peer, 0, accuracy)
    assert accuracy(found[data.test_mask], data.y[data.test_mask]) > 0.85
    data.y[data.test_mask] = 0
    assert torch.equal(peers.search_peer(data, peer, 0, accuracy), found)


def test_the_suite_leaves_out_a_peer_that_cannot_serve(suite, capsys):
    options = '--datasets', 'classes', 'values', '--methods', 'GCN', 'SGC', '--splits', 0
    run_script('benchmarks/suite.py', suite, *options, '--untimed', '--out', suite)
    assert re.search(r'\| values \| ([\d.]+) \|  \| \1 \|', capsys.readouterr().out)


def test_the_benchmark_over_numbers_of_labels(suite, capsys):
    options = '--datasets', 'classes', '--methods', 'label propagation', '--labels', 2, 40
    run_script('benchmarks/suite.py', 'labels', suite, *options, '--untimed', '--out', suite)
    few, many = map(json.loads, (suite / 'labels.jsonl').read_text().splitlines())
    assert (few['labels'], many['labels']) == (2, 40) and few['test'] < many['test']
    assert f'| mean | 40 | {many["test"]:.1f} |' in capsys.readouterr().out


def test_each_stored_row_of_a_benchmark_has_its_commit():
    files = list((REPO / 'benchmarks/results').glob('*.jsonl'))
    commits = [
        json.loads(line)['commit'] for file in files for line in file.read_text().splitlines()
    ]
    assert commits and all(re.fullmatch('[0-9a-f]{7,}', commit) for commit in commits)
