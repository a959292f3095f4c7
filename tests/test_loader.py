import pickle

import numpy as np
import pytest
import torch
from helpers import random_graph
from torch.testing import assert_close
from torch.utils.data import ConcatDataset, DistributedSampler, Subset
from torch_geometric.data import Data
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader

from pyg_node2grids import GridDataset, GridLoader, Node2GridsNet, Node2GridsTransform

to_table = Node2GridsTransform(4, materialize=False)


@pytest.fixture(params=[True, False], ids=['dense', 'table'])
def graphs(request):
    """Two transformed graphs of 30 and 11 nodes, and their grids and labels."""
    raw = [random_graph(), random_graph(11, 12)]
    for graph in raw:
        graph.train_mask = torch.arange(graph.num_nodes) % 10 == 0
    grid = torch.cat([Node2GridsTransform(4)(graph).grid for graph in raw])
    transform = Node2GridsTransform(4, materialize=request.param)
    return [transform(graph) for graph in raw], grid, torch.cat([graph.y for graph in raw])


def ids_of(loader, grid, y):
    batches = list(loader)
    for batch in batches:
        assert_close(batch.grid, grid[batch.n_id])
        assert torch.equal(batch.y, y[batch.n_id])
        assert batch.num_nodes == len(batch.n_id)
    return torch.cat([batch.n_id for batch in batches]).tolist()


def test_both_loaders(graphs):
    data, *expected = graphs
    for loader in (DataLoader(GridDataset(data), 8, True), GridLoader(data, 8, True)):
        ids = ids_of(loader, *expected)
        assert ids != sorted(ids) == list(range(41))
    assert [batch.batch_size for batch in GridLoader(data, 20)] == [20, 20, 1]
    assert GridDataset(data)[-1].n_id.tolist() == [40]


@pytest.mark.parametrize('workers', [0, 1])
def test_grids_that_are_not_written_out(graphs, workers, device):
    data, grid, _ = graphs
    model = Node2GridsNet(5, 8, 3, k=4).to(device).eval()
    batches = list(GridLoader(data, 16, True, materialize=False, num_workers=workers))
    assert [torch.is_tensor(batch.grid) for batch in batches] == ['grid' in data[0]] * 3
    for batch in batches:
        expected = model(grid[batch.n_id].to(device))
        assert_close(model(batch.to(device)), expected)
    with pytest.raises(ValueError, match='pass the graphs'):
        GridLoader(GridDataset(data), materialize=False)


def test_input_nodes(graphs):
    data, *expected = graphs
    mask = torch.cat([graph.train_mask for graph in data])
    for nodes in ('train_mask', mask, [0, 10, 20, 30, 40], torch.stack([mask, ~mask], 1)):
        assert ids_of(GridLoader(data, 2, input_nodes=nodes), *expected) == [0, 10, 20, 30, 40]
    loader = GridLoader(data, input_nodes=torch.stack([~mask, mask], 1), split=1)
    assert ids_of(loader, *expected) == [0, 10, 20, 30, 40]


def test_concat_dataset_and_subset(graphs):
    data, *expected = graphs
    both = ConcatDataset([GridDataset(data, [3, 4]), Subset(GridDataset(data), [35, 1, 2])])
    for loader in (GridLoader(both, 3), DataLoader(both, 3)):
        assert ids_of(loader, *expected) == [3, 4, 35, 1, 2]
        assert [batch.batch_size for batch in loader] == [3, 2]


def test_distributed_sampler(graphs):
    data, *expected = graphs
    dataset = GridDataset(data, torch.arange(40))
    samplers = [DistributedSampler(dataset, 2, rank) for rank in range(2)]
    ids = [i for s in samplers for i in ids_of(GridLoader(dataset, 8, sampler=s), *expected)]
    assert sorted(ids) == list(range(40))


@pytest.mark.parametrize('context', ['fork', 'spawn'])
def test_workers(context, tmp_path):
    dense, sparse, mapped = (random_graph() for _ in range(3))
    grid = torch.cat([Node2GridsTransform(4)(graph).grid for graph in (dense, sparse, mapped)])
    sparse.x = sparse.x.to_sparse_csr()
    np.save(tmp_path / 'x.npy', mapped.x.numpy())
    mapped.x = np.load(tmp_path / 'x.npy', mmap_mode='r')
    data = [to_table(graph) for graph in (dense, sparse, mapped)]
    loader = GridLoader(data, 16, True, num_workers=1, multiprocessing_context=context, timeout=120)
    assert sorted(ids_of(loader, grid, torch.cat([d.y for d in data]))) == list(range(90))


def test_a_mapped_file_is_not_pickled(tmp_path):
    data = random_graph(100, 100, 5000)
    np.save(tmp_path / 'x.npy', data.x.half().numpy())
    data.x = np.load(tmp_path / 'x.npy', mmap_mode='r')
    dataset = GridDataset(to_table(data))
    pickled = pickle.dumps(dataset)
    assert len(pickled) < data.x.nbytes / 20
    assert_close(pickle.loads(pickled)[7].grid, dataset[7].grid)


def test_sparse_x_is_never_dense():
    n = 1_000_000  # Dense, this would take 4 TB.
    index = torch.arange(n).repeat(2, 1)
    x = torch.sparse_coo_tensor(index, torch.ones(n), check_invariants=True)
    graph = to_table(Data(x=x, edge_index=torch.tensor([[5], [0]])))
    assert_close(GridDataset([graph, graph])[n].grid[0, 0, [0, 5]], torch.tensor([0.4, 0.6]))


def test_reads_each_graph_once():
    seen = []
    dataset = FakeDataset(3, 10, task='node', transform=lambda d: seen.append(d) or to_table(d))
    list(GridLoader(dataset, 4))
    assert len(seen) == 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs CUDA')
def test_cuda_data_in_workers():
    with pytest.raises(ValueError, match='num_workers=0'):
        GridLoader(to_table(random_graph()).cuda(), num_workers=1)


def test_bad_input():
    data = to_table(random_graph())
    cases = {
        'force_reload=True': (random_graph(),),
        'at least one graph': ([],),
        "No attribute 'val_mask'": (data, 'val_mask'),
        'node id 30': (data, [30]),
        'different shapes': ([data, Node2GridsTransform(5, materialize=False)(data)],),
        "values of 'materialize'": ([data, Node2GridsTransform(4)(data)],),
        'one row for each': (data.clone().update({'y': torch.ones(1)}),),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            GridDataset(*arguments)
