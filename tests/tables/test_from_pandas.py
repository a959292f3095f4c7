import datetime
import decimal

import numpy as np
import pytest
import torch
from helpers import small_task
from torch.testing import assert_close
from torch_geometric.data import InMemoryDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN
from typed_helpers import classifier, regressor

from pyg_node2grids import Node2GridsClassifier, from_pandas, split_nodes

pd = pytest.importorskip('pandas')
LINKS = pd.DataFrame(
    {'source': ['b', 'a', 'a', 'b'], 'target': ['c', 'b', 'b', 'a'], 'w': [1, 2, 3, 4]}
)


def three(**columns):
    return pd.DataFrame({'one': 1} | columns, index=pd.Index(list('cab'), name='id'))


@pytest.mark.parametrize(
    ('column', 'expected'),
    [
        (np.array([3, 1, 2], np.uint64), {'v': [3, 1, 2]}),
        ([True, None, False], {'v': [1, 0, 0], 'v is missing': [0, 1, 0]}),
        (pd.array([5, None, 7], 'Int64'), {'v': [5, 0, 7], 'v is missing': [0, 1, 0]}),
        ([decimal.Decimal('1.5'), 2, 3], {'v': [1.5, 2, 3]}),
        (['y', 'x', None], {'v=x': [0, 1, 0], 'v=y': [1, 0, 0], 'v is missing': [0, 0, 1]}),
        (pd.Categorical([7.0, 7.0, 9.0], [9.0, 8.0, 7.0]), {'v=7': [1, 1, 0], 'v=9': [0, 0, 1]}),
        (
            pd.to_datetime(['1970-01-03', None, '1970-01-02']),
            {'v': [2, 0, 1], 'v is missing': [0, 1, 0]},
        ),
        (pd.to_datetime(['1970-01-02T06:00+06:00'] * 3), {'v': [1, 1, 1]}),
        ([datetime.date(1970, 1, day) for day in (1, 2, 3)], {'v': [0, 1, 2]}),
        (pd.to_timedelta([12, 24, 0], 'h'), {'v': [0.5, 1, 0]}),
        ([datetime.date(9999, 12, 31)] * 3, {'v': [2_932_896] * 3}),
        (np.array(['9999-12-31'] * 3, 'datetime64[s]'), {'v': [2_932_896] * 3}),
        (np.array([pd.Period('1970-02', 'M')] * 3, object), {'v': [31] * 3}),
        (pd.period_range('1970-01', periods=3, freq='M'), {'v': [0, 31, 59]}),
        ([(1, 2), (1, 2), (3,)], {'v=(1, 2)': [1, 1, 0], 'v=(3,)': [0, 0, 1]}),
        ([None] * 3, {'v is missing': [1, 1, 1]}),
    ],
)
def test_kinds_of_column(column, expected):
    data = from_pandas(three(v=column), LINKS)
    assert (
        dict(zip(data.feature_names, data.x.t().tolist(), strict=True))
        == {'one': [1, 1, 1]} | expected
    )


def test_edges_weights_and_labels():
    data = from_pandas(three(y=['no', None, 'yes']), LINKS, y='y', weight='w')
    assert data.edge_index.tolist() == [[0, 1, 2, 2], [2, 2, 0, 1]]
    assert data.edge_weight.tolist() == [1, 5, 1, 5] and data.y.tolist() == [0, -1, 1]
    assert (list(data.class_names), list(data.node_names)) == (['no', 'yes'], list('cab'))
    data = from_pandas(three(y=[-1, 0, 1]), LINKS, y='y', weight='w', directed=True)
    assert data.edge_index.tolist() == [[1, 2, 2], [2, 0, 1]] and data.edge_weight.tolist() == [
        5,
        1,
        4,
    ]
    assert_close(data.y, torch.tensor([-1.0, 0, 1]))
    (batch,) = DataLoader([data.to('cpu'), data.clone()], 2)
    assert data.validate() and GCN(1, 4, 1)(batch.x, batch.edge_index).shape == (6, 4)
    assert from_pandas(three()[[]], LINKS[:0]).x is None


@pytest.mark.parametrize(
    'ids', [[30, 10, 20], pd.date_range('2020', periods=3), [(1, 'a'), (1, 'b'), (2, 'a')]]
)
def test_ids_of_any_type(ids):
    links = pd.DataFrame({'from': [ids[2]], 'to': [ids[0]]})
    data = from_pandas(
        three().set_axis(pd.Index(ids)), links, source='from', target='to', directed=True
    )
    assert data.edge_index.tolist() == [[2], [0]]


@pytest.mark.parametrize(
    ('nodes', 'edges', 'message'),
    [
        (three()[:2], LINKS, r"2 edges have a 'source'.*\['b'\]"),
        (three().set_axis(list('aab')), LINKS, r"duplicate ids, such as \['a'\]"),
        (
            three().set_axis([1, 2, 3]),
            LINKS.replace({'a': '1'}),
            'numbers in one table and strings',
        ),
        (three().reset_index(), LINKS, r"set_index\('id'\)"),
        (three(), LINKS.assign(w=[1, None, 1, 1]), "weights in 'w'.*row 1"),
        (three(), LINKS.drop(columns='target'), r"no column \['target'\]"),
    ],
)
def test_bad_tables(nodes, edges, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_pandas(nodes, edges, weight='w')


@pytest.mark.parametrize(
    ('count', 'dtype', 'width', 'kind'),
    [
        (3000, str, 1, 'id'),
        (300, str, 1, 'large category'),
        (3000, 'category', 1, 'id'),
        (300, 'category', 301, 'large category'),
    ],
)
def test_many_categories(count, dtype, width, kind):
    nodes = pd.DataFrame(
        {'one': 1, 'v': pd.Series([f'n{i % count}' for i in range(3000)], dtype=dtype)}
    )
    data = from_pandas(nodes, LINKS[:0])
    assert data.x.size(1) == width and dict(data.column_kinds.tolist()) == {
        'one': 'number',
        'v': kind,
    }


def test_a_target_under_a_first_level_is_no_feature():
    nodes = three(a=[0, 1, 1], b=[1, 1, 0])
    nodes.columns = pd.MultiIndex.from_tuples([('own', 'one'), ('y', 'a'), ('y', 'b')])
    data = from_pandas(nodes, LINKS, y='y')
    assert data.x.tolist() == [[1]] * 3 and data.y.tolist() == [[0, 1], [1, 1], [1, 0]]


def test_arguments_of_the_wrong_type_name_the_cure():
    with pytest.raises(TypeError, match=r"'y' must be the name of a column.*nodes.assign"):
        from_pandas(three(), LINKS, y=three()['one'])
    with pytest.raises(TypeError, match=r"'weight' must be the name of a column"):
        from_pandas(three(), LINKS, weight=LINKS['w'])
    with pytest.raises(TypeError, match=r'pyarrow.Table.*to_pandas'):
        from_pandas(pytest.importorskip('pyarrow').table({'a': [1]}), LINKS)


def test_arrows_types():
    pa = pytest.importorskip('pyarrow')
    table = pa.table(
        {
            'f': pa.array([1, np.nan, None]),
            's': pa.array(['b', None, 'a'], pa.string_view()),
            'd': pa.array([datetime.date(1970, 1, 2), datetime.date(9999, 12, 31), None]),
            't': pa.array([86_400, 0, 0], pa.timestamp('s')),
            'l': pa.array([['p', 'q'], [], None]),
        }
    )
    data = from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), LINKS[:0])
    assert dict(zip(data.feature_names, data.x.t().tolist(), strict=True)) == {
        'f': [1, 0, 0],
        's=a': [0, 0, 1],
        's=b': [1, 0, 0],
        'd': [1, 2_932_896, 0],
        't': [1, 0, 0],
        'f is missing': [0, 1, 1],
        's is missing': [0, 1, 0],
        'd is missing': [0, 0, 1],
    }
    assert [kind for _, kind in data.column_kinds] == ['number', 'category', 'date', 'date', 'tags']


@pytest.fixture
def tables():
    data, ids = small_task(), np.array([f'u{i}' for i in range(300)])
    nodes = pd.DataFrame(data.x[:, :4].numpy() + 50, ids, list('abcd'))
    nodes['plan'] = np.array(['free', 'paid', 'team'])[np.arange(300) % 3]
    nodes['kind'] = pd.Series(np.array(['ant', 'bee', 'cat'])[data.y], ids).mask(
        np.arange(300) % 10 == 0
    )
    nodes.iloc[::7, 0] = np.nan
    return nodes, pd.DataFrame(ids[data.edge_index.t()], columns=['source', 'target'])


def test_the_split_is_stratified_and_leaves_out_the_unlabelled(tables):
    data = split_nodes(from_pandas(*tables, y='kind'), val=0.1, test=0.3, seed=0)
    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert torch.equal(masks.sum(0), (data.y >= 0).long())
    counts = torch.stack([data.y[mask].bincount() for mask in masks])
    assert ((counts - counts.sum(0) * torch.tensor([[0.6], [0.1], [0.3]])).abs() <= 1).all()
    assert torch.equal(split_nodes(data, 0.1, 0.3, seed=0).val_mask, data.val_mask)


def test_next_months_tables_are_matched_by_name(tables, kind, tmp_path):
    nodes, edges = tables
    classifier(**kind).fit(split_nodes(from_pandas(nodes, edges, y='kind'))).save(tmp_path / 'm.pt')
    clf, nodes = Node2GridsClassifier.load(tmp_path / 'm.pt'), nodes.drop(columns='kind')
    expected = clf.predict_frame(from_pandas(nodes, edges))
    assert list(expected.columns) == ['prediction', 'ant', 'bee', 'cat'] and expected.index.equals(
        nodes.index
    )
    assert (expected['prediction'] == expected.iloc[:, 1:].idxmax(axis=1)).all()

    # A newcomer without edges brings a new category, a new gap and a value far from the mean.
    later = pd.concat([nodes, pd.DataFrame({'a': 1e6, 'plan': 'basic'}, ['new'])]).assign(extra=1.0)
    found = clf.predict_frame(from_pandas(later.iloc[:, ::-1], edges), ['u14', 'u2'])
    pd.testing.assert_frame_equal(found, expected.loc[['u14', 'u2']], atol=1e-5)
    part = from_pandas(nodes, edges).subgraph(torch.tensor([5, 2]))
    assert list(clf.predict_frame(part).index) == ['u5', 'u2']

    with pytest.raises(ValueError, match=r"\['b', 'plan'\], which are missing"):
        clf.predict(from_pandas(nodes.drop(columns=['b', 'plan']), edges))
    with pytest.raises(ValueError, match="'c' held numbers in training"):
        clf.predict(from_pandas(nodes.assign(c='high'), edges))


def test_gaps_are_filled_with_the_mean_of_training(tables):
    nodes, edges = tables
    clf = classifier(net='paper', scaling='none').fit(
        split_nodes(from_pandas(nodes, edges, y='kind'))
    )
    later = nodes.assign(a=nodes['a'] + 100, b=np.nan, plan='paid')
    x = clf.transform(from_pandas(later, edges, y='kind'), check=False).x
    expected = [nodes['a'].mean(), nodes['b'].mean(), *nodes.iloc[0, 2:4], 0, 1, 0, 1]
    assert x[0].tolist() == pytest.approx(expected) and x[1, -1] == 0


def test_nan_in_a_plain_x_is_filled_only_on_request():
    data = small_task()
    data.x[::2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"row 0.*missing='mean'"):
        classifier().fit(data)
    x = classifier(net='paper', scaling='none', missing='mean').fit(data).transform(data).x
    assert_close(x[:2, [3, 10]], torch.tensor([[data.x[1::2, 3].mean(), 1], [data.x[1, 3], 0]]))


def test_a_frame_as_x_is_matched_by_name():
    data = small_task()
    data.x = pd.DataFrame(data.x.numpy(), columns=list('abcdefghij'))
    clf = classifier().fit(data)
    expected, data.x = clf.predict_proba(data), data.x.iloc[:, ::-1]
    assert_close(clf.predict_proba(data), expected)


def test_several_targets(tables):
    nodes, edges = tables
    targets = {'p': -nodes['b'].round(1), 'q': nodes['a'].round(1)}
    data = split_nodes(from_pandas(nodes.assign(**targets), edges, y=['p', 'q']), seed=0)
    frame = regressor(epochs=30).fit(data).predict_frame(data)
    assert (
        list(frame.columns) == ['p', 'q']
        and (frame['p'] + nodes['b']).abs().mean() < 0.6 * nodes['b'].std()
    )


@pytest.mark.parametrize(
    'ids',
    [
        lambda: pd.Index(['a', 'b', 'c'], name='user'),
        lambda: pd.RangeIndex(3),
        lambda: pd.Index([2**63 + 1, 5, 1], dtype='uint64'),
        lambda: pd.date_range('2020-01-01', periods=3, tz='Europe/Paris'),
        lambda: pd.CategoricalIndex(['c', 'a', 'b']),
        lambda: pd.MultiIndex.from_tuples([('a', 1), ('a', 2), ('b', 1)], names=['shop', 'till']),
    ],
)
def test_a_graph_loads_without_code(ids, tmp_path):
    nodes = pd.DataFrame(
        {'age': [1.0, 2, 3], 'tags': [['a'], None, []], 'status': ['bad', 'good', 'bad']}, ids()
    )
    edges = pd.DataFrame({'source': list(nodes.index[:2]), 'target': list(nodes.index[1:])})
    data = from_pandas(nodes, edges, y='status')
    dataset = InMemoryDataset()
    dataset.save([data.clone(), data], tmp_path / 'data.pt')
    for _ in range(2):  # What was loaded can be saved again.
        torch.load(tmp_path / 'data.pt', weights_only=True)
        dataset.load(tmp_path / 'data.pt')
        dataset.save(list(dataset), tmp_path / 'data.pt')
    pd.testing.assert_index_equal(dataset[0].node_names, nodes.index)
    assert dataset[1].class_names.tolist() == ['bad', 'good']
    assert dataset[1].feature_names.tolist() == ['age']
    assert dataset[1].column_values.equals(data.column_values)
    assert '__reduce_ex__' not in vars(nodes.index)


def test_the_columns_of_y_are_matched_by_name():
    data = small_task()
    data.y = pd.DataFrame({'high': data.x[:, 0] > 1, 'low': data.x[:, 1] < 0}).astype(int)
    clf = classifier().fit(data)
    expected = clf.predict_proba(data), clf.score(data)
    data.y = data.y[['low', 'high']]
    assert_close((clf.predict_proba(data), clf.score(data)), expected, atol=0, rtol=0)
