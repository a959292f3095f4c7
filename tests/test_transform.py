import pytest
import torch
import torch_geometric.transforms as T
from helpers import oracle, plain_grid, random_graph
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.datasets import Planetoid

from pyg_node2grids import GridDataset, Node2GridsNet, Node2GridsTransform

both_modes = pytest.mark.parametrize('materialize', [True, False])


def grids_of(data):
    dataset = GridDataset(data)
    return dataset.__getitems__(range(len(dataset)))[0].grid


@both_modes
@pytest.mark.parametrize('fill', ['fuse', 'zero', 'center'])
def test_equals_the_definition(materialize, fill, backend, device):
    data = random_graph()
    expected = plain_grid(data.x, oracle(data.edge_index, 5, 30), 0.3, fill)
    before = data.to(device).clone()
    out = Node2GridsTransform(5, 0.3, materialize=materialize, fill=fill, backend=backend)(data)
    assert ('grid' in out) == materialize
    assert_close(grids_of(out), expected.to(device))
    assert_close(data.to_dict(), before.to_dict(), atol=0, rtol=0)


def test_options_reach_selection(device):
    data = random_graph()
    out = Node2GridsTransform(3, second_hop=False, flow='target_to_source', device=device)(data)
    assert_close(out.grid, plain_grid(data.x, oracle(data.edge_index.flip(0), 3, 30, False), 0.4))


def test_cora(root):
    data = Planetoid(root, 'Cora', transform=Node2GridsTransform(k=16, theta=0.4))[0]
    assert data.grid.shape == (2708, 16, 1433)


@both_modes
@pytest.mark.parametrize('num_nodes', [0, 1, 3])
def test_no_edges(materialize, num_nodes):
    data = Data(x=torch.randn(num_nodes, 2), edge_index=torch.empty(2, 0, dtype=torch.long))
    out = Node2GridsTransform(4, materialize=materialize)(data)
    assert_close(grids_of(out), 0.4 * data.x[:, None].expand(-1, 4, -1))
    assert Node2GridsNet(2, 4, 3, k=4)(out).shape == (num_nodes, 3)


@both_modes
def test_batching_before_and_after(materialize):
    graphs = [random_graph(3, 2), random_graph(3, 1), random_graph(7, 9)]
    transform = Node2GridsTransform(4, materialize=materialize)
    expected = torch.cat([Node2GridsTransform(4)(graph).grid for graph in graphs])
    batch = Batch.from_data_list(graphs)
    for out in (transform(batch), Batch.from_data_list([transform(graph) for graph in graphs])):
        assert_close(grids_of(out), expected)
        assert_close(grids_of(out.to_data_list()), expected)
        other = Node2GridsTransform(4, materialize=not materialize)(out)
        assert_close(grids_of(other.to_data_list()), expected)
    assert set(batch[0].keys()) == {'x', 'edge_index', 'y'}


def test_each_table_keeps_its_own_fusion():
    graph, options = random_graph(), [{'theta': 0.1, 'fill': 'zero'}, {'fill': 'center'}]
    tables = [Node2GridsTransform(materialize=False, **o)(graph) for o in options]
    expected = torch.cat([Node2GridsTransform(**o)(graph).grid for o in options])
    assert_close(grids_of(tables), expected)
    assert_close(grids_of(Batch.from_data_list(tables)), expected)


def test_replaces_an_earlier_result():
    table = Node2GridsTransform(3, materialize=False)(Node2GridsTransform(2)(random_graph()))
    assert grids_of(table).size(1) == 3
    assert set(Node2GridsTransform(2)(table).keys()) == {'x', 'edge_index', 'y', 'grid'}


@pytest.mark.parametrize(
    'edit',
    [
        lambda data: data.subgraph(torch.arange(20)),
        lambda data: data.subgraph(torch.randperm(30)),
        lambda data: Batch.from_data_list([data.subgraph(torch.arange(20)), data]),
        T.RemoveIsolatedNodes(),
        T.VirtualNode(),
    ],
)
def test_stale_table(edit):
    data = edit(Node2GridsTransform(materialize=False)(random_graph(num_edges=10)))
    for use in (GridDataset, Node2GridsNet(5, 4, 3)):
        with pytest.raises(ValueError, match='Apply the transform last'):
            use(data)


@both_modes
def test_compose_in_either_order(materialize):
    data, transform = random_graph(), Node2GridsTransform(materialize=materialize)
    raw, scaled = (Node2GridsTransform()(d).grid for d in (data, T.NormalizeFeatures()(data)))
    others = [T.NormalizeFeatures(), T.ToSparseTensor(layout=torch.sparse_csr)]
    assert_close(grids_of(T.Compose([*others, transform])(data)), scaled)
    # A dense grid is a snapshot of `x`, while a table reads the current one.
    assert_close(grids_of(T.Compose([transform, *others])(data)), raw if materialize else scaled)


class Stored(InMemoryDataset):
    processed_file_names = 'data.pt'

    def __init__(self, root, graphs, pre_transform):
        self.graphs = graphs
        super().__init__(str(root), pre_transform=pre_transform, log=False)
        self.load(self.processed_paths[0])

    def process(self):
        self.save([self.pre_transform(graph) for graph in self.graphs], self.processed_paths[0])


@both_modes
@pytest.mark.parametrize('count', [1, 3])
def test_pre_transform_with_a_reload(tmp_path, materialize, count):
    graphs = [random_graph(5 + i, 8) for i in range(count)]
    Stored(tmp_path, graphs, Node2GridsTransform(4, materialize=materialize))
    torch.load(tmp_path / 'processed' / 'data.pt', weights_only=True)
    reloaded = Stored(tmp_path, None, Node2GridsTransform(4, materialize=materialize))
    assert_close(grids_of(reloaded), torch.cat([Node2GridsTransform(4)(g).grid for g in graphs]))
    with pytest.warns(UserWarning, match='pre_transform'):
        Stored(tmp_path, None, Node2GridsTransform(4, 0.5, materialize=materialize))


def test_repr_names_what_changes_the_result():
    # Users' caches hold this text, and PyG warns if it differs.
    assert repr(Node2GridsTransform(device='cpu', backend='numba')) == (
        'Node2GridsTransform(k=16, theta=0.4, materialize=True, second_hop=True, '
        "fill='fuse', flow='source_to_target')"
    )


def test_bad_input():
    transform = Node2GridsTransform()
    with pytest.raises(TypeError, match='to_homogeneous'):
        transform(HeteroData())
    with pytest.raises(ValueError, match=r'T\.LocalDegreeProfile'):
        transform(Data(edge_index=torch.tensor([[0], [1]])))
    with pytest.raises(ValueError, match='neither'):
        transform(Data(x=torch.ones(2, 1)))
    with pytest.raises(MemoryError, match='materialize=False'):
        transform(Data(x=torch.ones(1, 1).expand(10**6, 10**6), edge_index=torch.empty(2, 0)))
    for option in ({'k': 0}, {'theta': -1}, {'fill': ''}, {'flow': ''}, {'backend': ''}):
        with pytest.raises(ValueError, match=f"'{next(iter(option))}' must be"):
            Node2GridsTransform(**option)
