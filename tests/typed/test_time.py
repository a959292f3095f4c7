"""An example reads nothing that is later than itself."""

import copy
import datetime

import numpy as np
import pytest
import torch
from internals import typed_blocks
from torch import tensor
from torch_geometric.data import Data, HeteroData
from typed_helpers import assert_equal, classifier, shop, shop_graph

from pyg_node2grids import GridEncoder, split_nodes

MONTH = datetime.timedelta(days=30)


def random_timed(seed):
    """Times on two types of node and on one of edge, with ties. Shops and friendships have none."""
    generator = torch.Generator().manual_seed(seed)

    def ints(high, *shape):
        return torch.randint(high, shape, generator=generator)

    data = HeteroData()
    for name, size in (('user', 30), ('post', 50), ('shop', 8)):
        data[name].x = torch.randn(size, 2, generator=generator)
    scale = 0.5 if seed % 2 else 1
    data['post'].time = ints(20, 50) * scale
    data['user'].input_time = (5 + ints(15, 30)) * scale
    if seed % 3 == 0:
        data['user'].time = ints(6, 30) * scale
    data['user', 'knows', 'user'].edge_index = ints(30, 2, 60)
    data['user', 'wrote', 'post'].edge_index = torch.stack([ints(30, 50), torch.arange(50)])
    data['user', 'likes', 'post'].edge_index = torch.stack([ints(30, 200), ints(50, 200)])
    data['user', 'likes', 'post'].time = ints(20, 200) * scale
    data['user', 'likes', 'post'].edge_attr = torch.randn(200, 2, generator=generator)
    data['shop', 'serves', 'user'].edge_index = torch.stack([ints(8, 30), torch.arange(30)])
    data['user'].y = ints(3, 30)
    data['user'].train_mask = data['user'].input_time <= 14 * scale
    return data


def cut(data, now, delay):
    """The oracle: the graph with every edge, feature and label removed that `now` may not see."""
    data = copy.copy(data)
    is_there = {
        name: store.time <= now
        if 'time' in store
        else torch.ones(store.num_nodes, dtype=torch.bool)
        for name, store in data.node_items()
    }
    for name, store in data.node_items():
        store.x = store.x * is_there[name][:, None]
    for (source, _, target), store in data.edge_items():
        keep = is_there[source][store.edge_index[0]] & is_there[target][store.edge_index[1]]
        if 'time' in store:
            keep &= store.time <= now
        for key, value in list(store.items()):
            store[key] = value[:, keep] if key == 'edge_index' else value[keep]
    user = data['user']
    user.y = user.y.masked_fill(user.input_time + delay > now, -1)
    return data


@pytest.mark.parametrize('seed', range(6))
def test_equals_encoding_the_graph_as_it_was(seed):
    data = random_timed(seed)
    encoder = GridEncoder(k=3, time_attr='time', label_delay=2).fit(data)
    whole = typed_blocks(encoder, data)
    times = data['user'].input_time
    for now in times.unique():
        nodes = (times == now).nonzero().view(-1)
        found = typed_blocks(encoder, cut(data, now, 2), nodes)
        assert_equal(found, {name: block[nodes] for name, block in whole.items()})


def cut_tables(tables, now):
    """The tables as a database would have given them at `now`."""
    orders = tables['orders'][tables['orders'].placed <= now]
    orders = orders.assign(returned=orders.returned.where(orders.returned <= now))
    examples = tables['examples'][tables['examples'].as_of <= now]
    examples = examples.assign(dear=examples.dear.where(examples.as_of + MONTH <= now))
    lines = tables['lines'][tables['lines'].order.isin(orders.index)]
    return tables | {'orders': orders, 'lines': lines, 'examples': examples}


@pytest.mark.parametrize('seed', range(2))
def test_equals_encoding_the_tables_as_they_were(seed):
    pytest.importorskip('pandas')
    tables = shop(12, 200, seed, days=120)
    data = shop_graph(tables)
    encoder = GridEncoder(k=4, label_delay=MONTH).fit(data)
    whole = typed_blocks(encoder, data)
    for now, rows in tables['examples'].groupby('as_of').groups.items():
        found = typed_blocks(encoder, shop_graph(cut_tables(tables, now), False), list(rows))
        assert_equal(found, {name: block[list(rows)] for name, block in whole.items()})


def test_later_rows_change_no_bit_of_a_fit():
    pd = pytest.importorskip('pandas')
    tables = shop(20, 400)
    rng = np.random.default_rng(0)
    tables['orders']['note'] = [' '.join(rng.choice(list('abcdefgh'), 5)) for _ in range(400)]
    data = shop_graph(tables)
    nodes = ~data['examples'].test_mask
    last = tables['examples'].as_of[nodes.numpy()].max()
    other = copy.deepcopy(tables)
    is_later = other['orders'].placed > last
    other['orders'].loc[is_later, 'price'] = 1e6
    other['orders'].loc[is_later, 'note'] += ' new words'
    other['orders'].loc[is_later, 'customer'] = 'c0'
    other['orders'] = pd.concat([other['orders'], other['orders'][is_later]], ignore_index=True)
    results = [
        classifier(consistency=1.0).fit(graph).predict_proba(graph, nodes)
        for graph in (data, shop_graph(other))
    ]
    assert_equal(*results)


def told_by_the_future(n=600):
    """A node's class is that of the signal which it is linked with after its own time."""
    y = torch.randint(2, (n,))
    time = torch.arange(n)
    signals = torch.stack([2.0 * y - 1, torch.ones(n)], 1)
    data = Data(x=torch.cat([torch.zeros(n, 2), signals]), y=torch.cat([y, torch.full((n,), -1)]))
    data.edge_index = torch.stack([time + n, time])
    data.edge_time = time + 1
    data.input_time = torch.cat([time, time])
    return split_nodes(data, by='time')


def test_labels_that_only_the_future_tells_score_as_chance():
    data = told_by_the_future()
    options = {'epochs': 20, 'metric': 'roc_auc'}
    assert classifier(time_attr=None, **options).fit(data).score(data, 'test_mask') > 0.99
    for name in ('auto', 'time', 'edge_time'):
        score = classifier(time_attr=name, **options).fit(data).score(data, 'test_mask')
        assert score == pytest.approx(0.5, abs=0.15)  # Three standard errors, on 120 nodes.
    data.edge_time = data.edge_time - 1  # A tie is no future.
    assert classifier(time_attr='time', **options).fit(data).score(data, 'test_mask') > 0.99


@pytest.mark.parametrize(
    ('change', 'options', 'error'),
    [
        (lambda d: d['user'].pop('input_time'), {}, r"data\['user'\].input_time"),
        (lambda d: d['post'].time.index_fill_(0, tensor([4]), torch.nan), {}, 'lacks 1 times'),
        (lambda d: d['post'].update({'time': torch.arange(3)}), {}, 'has 3 times, but needs 50'),
        (lambda d: d['post'].update({'time': ['2020'] * 50}), {}, 'to_datetime'),
        (lambda d: d['user'].pop('input_time'), {'time_attr': 'when'}, "times 'when'"),
        (lambda d: None, {'label_delay': MONTH}, 'unknown unit'),
        (lambda d: None, {'label_delay': 0}, 'positive'),
        (lambda d: None, {'label_delay': 1, 'time_attr': None}, 'needs times'),
    ],
)
def test_refusals(change, options, error):
    data = random_timed(1)
    change(data)
    with pytest.raises((ValueError, TypeError), match=error):
        classifier(**{'time_attr': 'time'} | options).fit(data)


def test_a_graph_that_has_lost_its_times_is_refused():
    data = random_timed(1)
    clf = classifier(time_attr='time').fit(data)
    del data['post'].time
    with pytest.raises(ValueError, match=r"\['post'\] had times in training"):
        clf.predict(data)


def test_a_split_by_time_keeps_ties_together_and_leaves_a_gap():
    data = Data(y=torch.zeros(10).long(), time=tensor([9, 1, 2, 3, 4, 5, 5, 5, 8, 0]), num_nodes=10)
    data.edge_index = torch.zeros(2, 0).long()

    def parts(**options):
        split = split_nodes(data, **options)
        return [data.time[split[f'{name}_mask']].tolist() for name in ('train', 'val', 'test')]

    assert parts() == [[1, 2, 3, 4, 0], [5, 5, 5], [9, 8]]
    assert parts(gap=2) == [[1, 2, 3, 0], [5, 5, 5], [9, 8]]
    assert parts(val=0) == [[1, 2, 3, 4, 5, 5, 5, 0], [], [9, 8]]
    assert parts(gap=4) == [[1, 0], [5, 5, 5], [9]]  # The test starts later, to leave some.
    with pytest.raises(ValueError, match='no nodes left'):
        parts(gap=5)
    with pytest.raises(ValueError, match="by='time'"):
        split_nodes(data, by='class', gap=1)
