import importlib.util
import sys

import pytest
import torch
from helpers import run_script, write_products
from torch.testing import assert_close
from torch_geometric.utils import homophily

from pyg_node2grids.datasets import load_products, simulated_graph

needs_ogb = pytest.mark.skipif(not importlib.util.find_spec('ogb'), reason='ogb is not installed')


def test_simulated_graph():
    data = simulated_graph(30_000, num_features=30, homophily=0.7)
    assert data.is_undirected() and not data.has_self_loops()
    assert data.num_edges / data.num_nodes == pytest.approx(6, abs=0.01)
    assert homophily(data.edge_index, data.y) == pytest.approx(0.7, abs=0.01)
    assert data.y.bincount().tolist() == [10_000] * 3
    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert masks.sum(1).tolist() == [500, 500, 29_000] and masks.any(0).all()

    means = torch.stack([data.x[data.y == c].mean(0) for c in range(3)])
    assert means[:, :5].std(0).max() > 0.4 and means[:, 20:].abs().max() < 0.05
    assert torch.linalg.matrix_rank(data.x[:100, :20]) == 5
    assert torch.equal(simulated_graph(30_000, num_features=30, homophily=0.7).x, data.x)


@needs_ogb
def test_products_twice(tmp_path, monkeypatch):
    monkeypatch.setenv('HOME', str(tmp_path))
    expected = write_products(tmp_path)
    registered = set(torch.serialization.get_safe_globals())
    for root in ('~', tmp_path):  # The second time reads ogb's cache.
        data = load_products(root)
        assert_close(
            data.coalesce().to_dict() | {'num_nodes': 0}, expected.to_dict() | {'num_nodes': 0}
        )
    assert set(torch.serialization.get_safe_globals()) >= registered
    assert 'outdated' not in sys.modules

    data = load_products(tmp_path, 'paper')
    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert masks.sum(1).tolist() == [209, 1, 90] and masks.any(0).all()


@needs_ogb
def test_example_on_products(tmp_path):
    write_products(tmp_path)
    for split in ('official', 'paper'):
        options = ['--dataset=products', f'--root={tmp_path}', f'--split={split}']
        found = run_script('examples/amazon.py', *options)
        assert found['train_data'].num_nodes == (209 if split == 'paper' else 300)
        assert found['evaluate']('train_mask') > 0.4


def test_an_incomplete_folder_is_left_alone(tmp_path):
    with pytest.raises(FileNotFoundError, match='download=True'):
        load_products(tmp_path)
    write_products(tmp_path)
    (tmp_path / 'ogbn_products/RELEASE_v1.txt').unlink()
    with pytest.raises(FileNotFoundError, match='RELEASE_v1'):
        load_products(tmp_path)
    assert (tmp_path / 'ogbn_products/raw/edge.csv.gz').exists()
