"""`HeteroData` in the estimators and in the encoder."""

import copy
import warnings

import pytest
import torch
import torch_geometric.transforms as T
from helpers import classifier, regressor
from internals import typed_blocks
from torch import tensor
from torch_geometric.data import HeteroData
from typed_helpers import CITES, IN, WRITES, assert_equal, papers

from pyg_node2grids import GridEncoder, Node2GridsTransform, split_nodes
from pyg_node2grids.encoding.relations import reader


def test_all_three_tasks_learn_from_another_type():
    data = papers(600)
    signal = data['author'].x[data[WRITES].edge_index[0], 0].view(-1, 3).mean(1)
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        assert classifier(epochs=60).fit(data).score(data, 'test_mask') > 0.85
    data['paper'].y = torch.stack([signal > 0, signal > 0.3], 1).float()
    assert classifier(epochs=60).fit(data).score(data, 'test_mask') > 0.8
    data['paper'].y = 100 + 5 * signal
    assert regressor(epochs=60).fit(data).score(data, 'test_mask') > 0.8


def test_means_along_two_relations():
    data = HeteroData()
    data['paper'].update({'num_nodes': 3, 'y': tensor([0, 1, 0])})
    data['author'].x = tensor([[-1.0], [1.0], [-1.0], [1.0]])
    data[WRITES].edge_index = tensor([[0, 1, 3, 1, 2], [0, 0, 0, 1, 1]])
    blocks = typed_blocks(GridEncoder().fit(data), data)
    # The log count, and then the mean. In the second hop, the count is a mean as well.
    expected = tensor([[4, 2.7183 ** (1 / 3)], [3, 1], [1, 1]]).log()
    expected = torch.cat([expected, tensor([[1.0], [0], [0]])], 1)  # The sum.
    torch.testing.assert_close(blocks['author: means'][:, 0], expected, atol=1e-3, rtol=0)
    expected = tensor([(2 * 3 * 2) ** (1 / 3), (3 * 2) ** 0.5, 1]).log()
    torch.testing.assert_close(
        blocks['author > paper: means'][:, 0, 0], expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize('form', ['both ways', 'shuffled', 'twice', 'adj_t', 'int32', 'extras'])
def test_the_form_of_a_relation_changes_nothing(form):
    data, other = papers(), papers()
    edges = other[WRITES].edge_index
    if form == 'both ways':
        other['paper', 'by', 'author'].edge_index = edges.flip(0).flip(1)
    elif form == 'shuffled':
        other[WRITES].edge_index = edges[:, torch.randperm(edges.size(1))]
    elif form == 'twice':
        other[WRITES].edge_index = torch.cat([edges, edges[:, :100]], 1)
    elif form == 'adj_t':
        other = T.ToSparseTensor(layout=torch.sparse_coo)(T.RemoveDuplicatedEdges()(other))
    elif form == 'int32':
        other[WRITES].edge_index = edges.int()
    else:
        other['editor'].num_nodes = 4
        other['editor', 'edits', 'paper'].edge_index = edges[:, :0]
    assert_equal(*(classifier().fit(graph).predict_proba(graph) for graph in (data, other)))


def test_sparse_features_learn_too():
    data = papers(600)
    words = torch.cat([data['author'].x[:, :1] > 0, torch.rand(600, 99) < 0.03], 1).float()
    data['author'].x = words.to_sparse_csr()
    data['paper'].x = (torch.rand(600, 50) < 0.05).float().to_sparse()
    data['paper'].y = (words[data[WRITES].edge_index[0], 0].view(-1, 3).sum(1) > 1).long()
    assert classifier(epochs=60).fit(data).score(data, 'test_mask') > 0.8


def test_a_few_nodes_without_features_are_categories():
    data = papers()
    data['paper'].y = data[IN].edge_index[1] % 2
    clf = classifier(epochs=60, use_labels=False).fit(data)
    assert clf.score(data, 'test_mask') > 0.95
    data['venue'].num_nodes = 6
    with pytest.raises(ValueError, match="5 nodes of 'venue' by their rows"):
        clf.predict(data)


def two_communities(seed):
    generator = torch.Generator().manual_seed(seed)
    data = HeteroData()
    data['paper'].y = torch.arange(400) % 2
    data['author'].num_nodes = 200
    paper = torch.arange(400).repeat(3)
    author = 2 * torch.randint(100, (1200,), generator=generator) + paper % 2
    data[WRITES].edge_index = torch.stack([author, paper])
    return split_nodes(data, seed=0)


def test_without_any_features_the_structure_tells_and_another_graph_is_refused():
    data = two_communities(0)
    clf = classifier(epochs=40, use_labels=False).fit(data)
    assert clf.score(data, 'test_mask') > 0.95
    grown = copy.copy(data)
    grown['paper'].update({'y': None, 'train_mask': None, 'num_nodes': 401})
    new = tensor([[1, 3, 5], [400, 400, 400]])
    grown[WRITES].edge_index = torch.cat([data[WRITES].edge_index, new], 1)
    assert clf.predict(grown, [400]).tolist() == [1]
    with pytest.raises(ValueError, match='seems to number them anew'):
        clf.predict(two_communities(1))


def test_labels_arrive_along_paths_that_return():
    data = two_communities(0)
    data['paper'].x = torch.randn(400, 2)
    assert classifier(epochs=40).fit(data).score(data, 'test_mask') > 0.95
    assert classifier(epochs=40, use_labels=False).fit(data).score(data, 'test_mask') < 0.85


def test_a_nodes_own_label_never_reaches_it():
    data = papers(40)
    data[CITES].edge_index = torch.cat([data[CITES].edge_index, torch.arange(40).repeat(2, 1)], 1)
    data[CITES].edge_attr = torch.randn(120, 1)
    encoder = GridEncoder(k=4).fit(data)
    before = typed_blocks(encoder, data)
    assert {'author > paper: labels', 'venue > paper: labels'} <= set(before)
    for node in range(40):
        flipped = copy.copy(data)
        flipped['paper'].y = data['paper'].y ^ (torch.arange(40) == node)
        after = typed_blocks(encoder, flipped)
        assert_equal(*({name: b[node] for name, b in blocks.items()} for blocks in (before, after)))
        reaches_others = not torch.equal(
            after['venue > paper: labels'], before['venue > paper: labels']
        )
        assert reaches_others == data['paper'].train_mask[node]


def test_a_few_nodes_are_encoded_without_the_others(monkeypatch):
    data = papers(3000)
    del data[IN]
    encoder = GridEncoder().fit(data)
    whole = typed_blocks(encoder, data)
    read, call = [], reader.narrow_columns
    monkeypatch.setattr(
        reader, 'narrow_columns', lambda c, t, rows: read.append(len(rows)) or call(c, t, rows)
    )
    assert_equal(
        typed_blocks(encoder, data, [7, 3, 7]), {n: b[[7, 3, 7]] for n, b in whole.items()}
    )
    assert 0 < max(read) < 100


def test_lists_and_inductive_training():
    graphs = [papers(200, seed) for seed in range(3)]
    clf = classifier(epochs=40).fit(graphs)
    together = clf.predict_proba(graphs, 'test_mask')
    apart = torch.cat([clf.predict_proba(graph, 'test_mask') for graph in graphs])
    torch.testing.assert_close(together, apart, atol=0.05, rtol=0)
    assert clf.score(papers(200, 9), 'test_mask') > 0.8

    data, other = papers(), papers()
    other['paper'].x[~data['paper'].train_mask] = 50
    for graph in (data, other):
        del graph['paper'].val_mask
    assert_equal(*(classifier(inductive=True).fit(g).model.state_dict() for g in (data, other)))


def test_what_is_missing_later_is_named():
    data = papers()
    clf = classifier().fit(data)
    del data[CITES]
    with pytest.raises(ValueError, match=r'cites.*lacks them'):
        clf.predict(data)
    data[CITES].edge_index = torch.zeros(2, 0).long()
    assert clf.predict(data).shape == (300,)
    data = papers()
    data['author'].x = data['author'].x[:, :2]
    with pytest.raises(ValueError, match="In 'author': 'x' has 2 features, but training has 4"):
        clf.predict(data)
    with pytest.raises(TypeError, match="Expected 'HeteroData'"):
        clf.predict(papers().to_homogeneous())


def test_refusals():
    data = papers()
    for preset, options in [('paper/cora', {}), ('default', {'net': 'mean'})]:
        with pytest.raises((TypeError, ValueError), match="cannot read 'HeteroData'"):
            classifier(preset, **options).fit(data)
    with pytest.raises(TypeError, match='GridEncoder'):
        Node2GridsTransform()(data)
    with pytest.raises(ValueError, match="no node type 'book'"):
        classifier(node_type='book').fit(data)
    data['author'].y = torch.zeros(300)
    with pytest.raises(ValueError, match="Choose one with 'node_type'"):
        classifier().fit(data)
    data['author'].x[5, 0] = torch.nan
    with pytest.raises(ValueError, match=r"In 'author'.*NaN.*row 5"):
        classifier(node_type='paper').fit(data)
    assert classifier(node_type='paper', missing='mean').fit(data).predict(data).shape == (300,)
    data[IN].edge_index[1, 0] = 5
    with pytest.raises(ValueError, match=r'venue.*node id 5'):
        classifier(node_type='paper', missing='mean').fit(data)


def test_rare_counts_do_not_drown_the_measurements_beside_them():
    data = papers(600)
    counts = 2.0 * (torch.rand(600, 800) < 0.005)
    data['author'].x = torch.cat([data['author'].x, counts], 1)
    columns = GridEncoder().fit(data).sources[-1].nodes['author']
    assert_equal(columns.basis[:4], torch.eye(4, 804))
