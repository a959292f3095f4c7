"""On directed edges, a node reads the neighbours of both directions, and can tell them apart."""

import copy

import pytest
import torch
from helpers import classifier, regressor, small_task
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, remove_self_loops, scatter

from pyg_node2grids import GridEncoder, NeighborTable, Node2GridsClassifier, split_nodes


def directed(n=300):
    edge_index = remove_self_loops(coalesce(torch.randint(n, (2, 4 * n))))[0]
    data = Data(x=torch.randn(n, 3), edge_index=edge_index, y=torch.randint(3, (n,)))
    return split_nodes(data, seed=0)


def mean_along(values, edge_index):
    return scatter(values[edge_index[0]], edge_index[1], dim_size=len(values), reduce='mean')


def test_symmetric_edges_keep_the_plain_model():
    data = small_task()
    clf = classifier().fit(data)
    assert clf.settings['flow'] == 'source_to_target'
    assert clf.history == classifier(flow='source_to_target').fit(data).history


def test_the_rows_of_labels_are_those_of_each_flow():
    data = directed()
    both = GridEncoder(k=4).fit(data)
    assert both.settings.flow == 'both'

    def labels(encoder):
        return encoder.encode(encoder.read(data), torch.arange(300)).batch().blocks['labels'].values

    for row, flow in [(2, 'source_to_target'), (3, 'target_to_source')]:
        one_way = GridEncoder(k=4, flow=flow).fit(data)
        assert_close(labels(both)[:, row], labels(one_way)[:, 0])


@pytest.mark.parametrize('is_incoming', [True, False])
def test_a_label_that_one_direction_tells(is_incoming):
    data = directed(1200)
    edge_index = data.edge_index if is_incoming else data.edge_index.flip(0)
    data.y = (mean_along(data.x[:, 0], edge_index) > 0).long()
    assert classifier(epochs=10).fit(data).score(data) > 0.93


def told_by_the_largest(is_incoming):
    """Means over one direction, which is all that both directions give, do not tell this label."""
    data = directed(2000)
    source, target = data.edge_index if is_incoming else data.edge_index.flip(0)
    largest = scatter(data.x[source, 0], target, dim_size=2000, reduce='max')
    return data.update({'y': (largest > largest.median()).long()})


@pytest.mark.parametrize('flow', ['source_to_target', 'target_to_source'])
def test_validation_takes_one_direction_where_that_is_better(flow, device, tmp_path):
    data, path = told_by_the_largest(flow == 'source_to_target'), tmp_path / 'run.pt'
    clf = classifier(epochs=25, device=device).fit(data, checkpoint=path)
    assert clf.settings['flow'] == flow
    assert clf.history == classifier(epochs=25, device=device, flow=flow).fit(data).history
    assert clf.score(data) > classifier(epochs=25, flow='both').fit(data).score(data) + 0.03

    resumed = classifier(epochs=25, device=device).fit(data, checkpoint=path)
    assert resumed.settings['flow'] == flow
    assert_close(resumed.predict_proba(data), clf.predict_proba(data))


def test_both_directions_stay_where_one_leads_but_the_other_matters_too():
    data = directed(2000)
    incoming, outgoing = (mean_along(data.x[:, 0], data.edge_index[at]) for at in ([0, 1], [1, 0]))
    data.y = incoming + 0.6 * outgoing
    assert regressor(epochs=5).fit(data).settings['flow'] == 'both'


def test_held_out_labels_choose_the_direction():
    data = split_nodes(told_by_the_largest(is_incoming=False), val=0, seed=0)
    clf = Node2GridsClassifier(seed=0, progress=False).fit(data)
    assert clf.settings['flow'] == 'target_to_source'


def test_reasons_name_a_direction_only_on_directed_edges():
    pytest.importorskip('pandas')
    for data, name in [(directed(), 'outgoing neighbours'), (small_task(), 'neighbours')]:
        reasons = classifier(flow='target_to_source').fit(data).reasons(data, [0], top=None)
        assert f'number of {name}' in set(reasons.column)


def test_a_graph_that_lists_each_edge_once():
    data = small_task(homophily=0.9)
    once = copy.copy(data)
    once.edge_index = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    slots = [
        (encoder := GridEncoder(k=6).fit(g)).encode(encoder.read(g), torch.arange(300)).slots
        for g in (data, once)
    ]
    assert_close(*slots)


def test_a_nodes_own_label_never_reaches_it():
    data = directed()
    data.edge_index = torch.cat([data.edge_index, data.edge_index[:, :300].flip(0)], dim=1)
    clf = classifier().fit(data)
    for node in data.train_mask.nonzero()[:5]:
        changed = copy.copy(data).update({'y': data.y.index_put([node], (data.y[node] + 1) % 3)})
        assert_close(*(clf.transform(g, nodes=node).grid for g in (data, changed)))


@pytest.mark.parametrize('flow', ['source_to_target', 'target_to_source'])
@pytest.mark.parametrize('is_weighted', [False, True])
@pytest.mark.parametrize('net', ['auto', 'context'])
def test_a_table_follows_a_directed_graph(net, is_weighted, flow, tmp_path):
    data = directed()
    edges, weight = data.edge_index, torch.rand(data.num_edges) + 0.1 if is_weighted else None
    data.edge_weight = weight
    classifier(net=net).fit(data).save(tmp_path / 'model.pt')
    clf = Node2GridsClassifier.load(tmp_path / 'model.pt')

    def part(rows):
        return {'edge_index': edges[:, rows], 'edge_weight': weight[rows] if is_weighted else None}

    def check(rows):
        served = Data(x=data.x, y=data.y, train_mask=data.train_mask)
        expected = clf.predict_proba(copy.copy(data).update(part(rows)))
        assert_close(clf.predict_proba(served, table=table), expected)

    table = NeighborTable(k=6, num_nodes=300, flow=flow, **part(slice(800)))
    check(slice(800))
    table.add_edges(**part(slice(800, None)))
    check(slice(None))
    table.remove_edges(edges[:, :400])
    check(slice(400, None))


def test_a_later_graph_without_edges():
    data = directed()
    clf = classifier().fit(data)
    data.edge_index = data.edge_index[:, :0]
    table = NeighborTable(data.edge_index, 6, 300)
    assert_close(clf.predict_proba(data), clf.predict_proba(data, table=table))


def test_explain_finds_the_direction():
    data = directed(900)
    data.y = mean_along(data.x[:, 0], data.edge_index)
    node = int(data.y.argmax())
    effects = regressor(epochs=2).fit(data).explain(data, node).node_mask[:, 0]
    sources = data.edge_index[0, data.edge_index[1] == node]
    assert_close(effects[sources], data.x[sources, 0] / len(sources), atol=0.1, rtol=0.15)
    assert float(effects.sum()) == pytest.approx(float(data.y[node]), rel=0.15)
