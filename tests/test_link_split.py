"""Grids that were made before the edges were split would hold the edges to predict."""

import copy

import pytest
import torch
import torch_geometric.transforms as T
from helpers import REPO, small_task
from torch.testing import assert_close
from torch_geometric.data import Batch, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

from pyg_node2grids import (
    GridDataset,
    GridEncoder,
    GridLoader,
    GridNet,
    Node2GridsNet,
    Node2GridsTransform,
)

OLDER = r'older than the link labels.*Split the edges first'
WRITES, READS = ('user', 'writes', 'item'), ('user', 'reads', 'item')


def typed_graph():
    data = HeteroData()
    data['user'].x, data['item'].x = torch.randn(40, 3), torch.randn(30, 4)
    data['user'].y = torch.randint(2, (40,))
    for key in (WRITES, READS):
        data[key].edge_index = torch.stack([torch.randint(40, (90,)), torch.randint(30, (90,))])
    return data


class Setup:
    """A graph, the function that gives it grids, and the net that reads those."""

    def __init__(self, kind):
        self.is_typed = kind == 'typed'
        self.data = typed_graph() if self.is_typed else small_task()
        if kind in ('dense', 'table'):
            self.transform = Node2GridsTransform(4, materialize=kind == 'dense')
            self.net = Node2GridsNet(10, 8, 3, k=4).eval()
        else:
            self.transform = GridEncoder(4).fit(self.data)
            self.net = GridNet(self.transform.channels, 8, 3).eval()

    def split(self, **options):
        how = {'edge_types': WRITES} if self.is_typed else {'is_undirected': True}
        return T.RandomLinkSplit(**how | options)

    def assert_refused(self, data):
        uses = [self.net, GridDataset, GridLoader, lambda data: GridLoader([data, data])]
        for use in uses:
            with pytest.raises(ValueError, match=OLDER):
                use(data)

    def assert_right(self, data, graph):
        """Asserts that `data` has the grids that `graph` would get without its link labels."""
        graph = copy.copy(graph)
        for store in graph.edge_stores:
            for key in [key for key in store if 'label' in key]:
                del store[key]
        expected = self.net(self.transform(graph))
        assert_close(self.net(data), expected)
        for loader in (GridLoader(data, 64), DataLoader(GridDataset(data), 64)):
            assert_close(torch.cat([self.net(batch) for batch in loader]), expected)


@pytest.fixture(params=['dense', 'table', 'encoded', 'typed'])
def setup(request):
    return Setup(request.param)


@pytest.fixture(params=['dense', 'table', 'encoded'])
def plain(request):
    return Setup(request.param)


@pytest.mark.parametrize(
    'options',
    [{}, {'split_labels': True}, {'key': 'rating'}, {'disjoint_train_ratio': 0.3}],
    ids=str,
)
def test_compose_in_either_order(setup, options):
    split = setup.split(**options)
    for part in T.Compose([setup.transform, split])(setup.data):
        setup.assert_refused(part)
        setup.assert_right(setup.transform(part), part)
    for part in T.Compose([split, setup.transform])(setup.data):
        setup.assert_right(part, part)


def test_a_further_split(setup):
    data = setup.transform(setup.split(split_labels=True)(setup.data)[2])
    setup.assert_refused(setup.split(split_labels=True)(data)[0])
    if setup.is_typed:
        setup.assert_refused(setup.split(edge_types=READS)(data)[0])


def test_a_split_by_hand(plain):
    data = plain.transform(plain.data)
    data.edge_label_index, data.edge_index = data.edge_index.tensor_split([50], dim=1)
    plain.assert_refused(data)


def test_batches(setup):
    def batch(graphs):
        return Batch.from_data_list(graphs)

    setup.assert_refused(batch([setup.split()(setup.transform(setup.data))[0]] * 2))
    setup.assert_refused(setup.split()(setup.transform(batch([setup.data] * 2)))[0])
    parts = setup.split()(setup.data)
    setup.assert_right(setup.transform(batch(parts)), batch(parts))
    if not setup.is_typed:  # PyG does not shift `grid_index` in a batch of `HeteroData`.
        setup.assert_right(batch([setup.transform(part) for part in parts]), batch(parts))


def test_the_graphs_of_a_transformed_batch(plain):
    parts = plain.split()(plain.data)
    transformed = plain.transform(Batch.from_data_list(parts))
    for data, part in zip(transformed.to_data_list(), parts, strict=True):
        plain.assert_right(data, part)


class Stored(InMemoryDataset):
    processed_file_names = 'data.pt'

    def __init__(self, root, graph, **transforms):
        self.graph = graph
        super().__init__(str(root), log=False, **transforms)
        self.load(self.processed_paths[0], type(graph))

    def process(self):
        graphs = self.pre_transform(self.graph)
        self.save(graphs if isinstance(graphs, list) else [graphs], self.processed_paths[0])


def test_a_cache(setup, tmp_path):
    split = setup.split()
    late = Stored(tmp_path / 'a', setup.data, pre_transform=setup.transform, transform=split)
    setup.assert_refused(late[0][0])
    early = Stored(tmp_path / 'b', setup.data, pre_transform=T.Compose([split, setup.transform]))
    assert len(early) == 3
    for part in early:
        setup.assert_right(part, part)


def test_a_cache_of_an_earlier_release(plain, tmp_path):
    """Such a graph has no `grid_links`."""

    def earlier(data):
        parts = [plain.transform(part) for part in plain.split()(data)]
        return [part.update({'grid_links': None}) for part in parts]

    for part in Stored(tmp_path, plain.data, pre_transform=earlier):
        assert 'grid_links' not in part
        plain.assert_right(part, part)


def test_a_graph_that_an_earlier_release_encoded():
    folder = REPO / 'tests/fixtures/release_4'
    data = torch.load(folder / 'inputs.pt', weights_only=False)['context']['encoded']
    with pytest.raises(ValueError, match=OLDER):
        GridLoader(T.RandomLinkSplit()(data)[0])


def fewer_edges(data):
    return copy.copy(data).update({'edge_index': data.edge_index[:, ::2]})


def other_labels(data):
    return copy.copy(data).update({'edge_label_index': data.edge_index[:, :7]})


def sampled(data):
    """Sets what `LinkNeighborLoader` sets, in its order, as if it had reached every node."""
    return other_labels(fewer_edges(data).update({'input_id': torch.arange(7)}))


@pytest.mark.parametrize('has_labels', [False, True])
@pytest.mark.parametrize(
    'edit',
    [fewer_edges, sampled, T.AddSelfLoops(), T.ToSparseTensor(layout=torch.sparse_csr)],
)
def test_other_edits_leave_the_snapshot(plain, edit, has_labels):
    graph = plain.split()(plain.data)[1] if has_labels else plain.data
    plain.assert_right(edit(plain.transform(graph)), graph)


def test_new_negatives_leave_the_snapshot(plain):
    train = plain.split()(plain.data)[0]
    plain.assert_right(other_labels(plain.transform(train)), train)


def test_a_subgraph_keeps_its_dense_grids():
    setup = Setup('dense')
    train = setup.transform(setup.split()(setup.data)[0])
    assert_close(setup.net(train.subgraph(torch.arange(99))), setup.net(train)[:99])
