"""Columns and keys as users keep them give the right values, or an error that names the cause."""

import datetime
from decimal import Decimal

import numpy as np
import pytest
import torch
from helpers import regressor, small_task
from torch.testing import assert_close
from typed_helpers import classifier

from pyg_node2grids import GridEncoder, describe_tables, from_pandas, from_tables, split_nodes
from pyg_node2grids.features import DenseFeatures
from pyg_node2grids.features.tokens import splitter

pd = pytest.importorskip('pandas')
NO_EDGES = pd.DataFrame({'source': [0], 'target': [1]})
RNG = np.random.default_rng(0)


def graph(**columns):
    return split_nodes(from_pandas(pd.DataFrame(columns), NO_EDGES, y='y'), seed=0)


def noisy(y):
    """The labels with a few changed, so that no feature is their copy."""
    return np.where(np.arange(len(y)) % 17 == 0, 0, y)


def fitted(data):
    return classifier(epochs=30, epoch_steps=4).fit(data)


@pytest.mark.parametrize(
    ('values', 'kind', 'x'),
    [
        (['1.5', ' 2', '', '1e3'], 'number', [1.5, 2, 0, 1000]),
        (list(map(str, range(201))), 'number', list(range(201))),
        (list(map(str, range(200))), 'category', None),
        ([f'{i:04}' for i in range(300)], 'large category', None),
        (['1', '2', '3', '4', '5+'], 'number and category', [1, 2, 3, 4, 0]),
        ([datetime.time(9, 30), datetime.time(18)], 'number', [9.5, 18]),
        (['1970-01-03', '9999-12-31'], 'date', [2, 2_932_896]),
        (['1970-02', '1970-01'], 'date', [31, 0]),
    ],
)
def test_strings_are_parsed_unless_they_are_codes(values, kind, x):
    data = from_pandas(pd.DataFrame({'v': values * 2}), NO_EDGES)
    assert data.column_kinds.tolist() == [('v', kind)]
    assert x is None or data.x[:, 0].tolist() == x * 2


def test_large_numbers_keep_their_differences():
    sent = 1_700_000_000_000 + RNG.integers(60_000, size=600)
    data = graph(sent=sent, y=sent > np.median(sent))
    assert len(data.x.unique()) == 1 and fitted(data).score(data) > 0.93


def test_words_of_any_script():
    assert splitter('text')('Ab, दिल दाल 很好吃') == [
        'ab',
        'दिल',
        'दाल',
        '很',
        '好',
        '吃',
        '很好',
        '好吃',
    ]
    y, signs = RNG.integers(2, size=600), [chr(0x4E00 + i) for i in range(40)]
    data = graph(review=[''.join(RNG.choice(signs, 8)) + '差好'[i] for i in y], y=y)
    assert fitted(data).score(data) > 0.9


@pytest.mark.parametrize(
    ('before', 'now', 'message'),
    [
        (['free', 'plus'], ['free', 'Plus'], "'Plus' in place of 'plus'"),
        (['101', '102'], ['101.0', '102.0'], "'101.0' in place of '101'"),
        (['free', 'plus'], ['F', 'P'], 'only others'),
    ],
)
def test_categories_that_have_changed_are_refused(before, now, message):
    y = np.arange(300) % 2
    clf = classifier().fit(graph(plan=np.array(before)[y], y=np.sort(y)))
    with pytest.raises(ValueError, match=message):
        clf.predict(graph(plan=np.array(now)[y], y=y))
    assert len(clf.predict(graph(plan=np.array([before[0], 'gold'])[y], y=y))) == 300


def test_other_numbers_of_the_edges_are_their_features():
    edges = pd.DataFrame({'source': [0, 0, 2], 'target': [1, 1, 1], 'sum': [1, 3, None]})
    data = from_pandas(pd.DataFrame(index=range(3)), edges.assign(hours=[5, 5, 7]))
    assert data.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]]
    expected = torch.tensor([[2, 5], [2, 5], [np.nan, 7], [np.nan, 7]])
    assert_close(data.edge_attr, expected, equal_nan=True)


def test_a_key_of_two_columns_and_a_key_that_is_the_index():
    seasons = pd.DataFrame({'team': ['a', 'a', 'b'], 'year': [1, 2, 1], 'wins': [3, 4, 5]})
    games = pd.DataFrame(
        {'team': ['b', None, 'a'], 'year': [1, 1, 2]}, pd.Index([7, 8, 9], name='id')
    )
    tables = {'seasons': seasons.set_index(['team', 'year']), 'games': games}
    tables['notes'] = pd.DataFrame({'id': [9, 7], 'stars': [1, 2]}).set_index('id')
    links = {'games': {('year', 'team'): 'seasons'}, 'notes': {'id': 'games'}}
    data = from_tables(tables, links)
    assert data['games', 'year+team', 'seasons'].edge_index.tolist() == [[0, 2], [2, 1]]
    assert data['notes', 'id', 'games'].edge_index.tolist() == [[0, 1], [2, 0]]
    data = from_tables(tables | {'games': games.assign(year=[5, 1, 2])}, links)
    assert data['games', 'year+team', 'seasons'].edge_index.tolist() == [[2], [1]]
    with pytest.raises(ValueError, match=r"2 rows of 'games'.*\(5, 'b'\)"):
        from_tables(tables | {'games': games.assign(year=5)}, links)


def test_ids_match_by_value_and_a_further_column_is_ignored():
    def build(kind, **more):
        sales = pd.DataFrame({'shop': np.arange(300) % 6, 'y': np.arange(300) % 2, **more})
        shops = pd.DataFrame(index=pd.Index(range(6)).astype(kind))
        tables, links = {'sales': sales, 'shops': shops}, {'sales': {'shop': 'shops'}}
        return split_nodes(from_tables(tables, links, y=('sales', 'y')), seed=0)

    clf = classifier().fit(build(int))
    assert torch.equal(clf.predict_proba(build(float, extra=1.5)), clf.predict_proba(build(int)))


@pytest.mark.parametrize(
    ('values', 'numbers'),
    [
        (['21000.00', '3.00'], [21000, 3]),
        (['$1,386.25', '-$5', '($7.50)', '$1,200'], [1386.25, -5, -7.5, 1200]),
        (['$950', '$1,200'], [950, 1200]),
        (['1.386,25 €', '1.200 €', '5,5 €'], [1386.25, 1200, 5.5]),
        (['1,386,000', '12,34,567', "1'000", '1 000'], [1_386_000, 1_234_567, 1000, 1000]),
        (['USD 5.50', 'USD 7'], [5.5, 7]),
        (['12.5%', '7%'], [12.5, 7]),
        (['13:30:00', '0:15', '1:30 PM', '12:00 am'], [13.5, 0.25, 13.5, 0]),
        ([Decimal('1.5'), '', 2], [1.5, 0, 2]),
        ([1, np.inf], [1, 0]),
    ],
)
def test_amounts_and_hours(values, numbers):
    data = from_pandas(pd.DataFrame({'v': values}), NO_EDGES)
    assert data.column_kinds.tolist() == [('v', 'number')] and data.x[:, 0].tolist() == numbers


@pytest.mark.parametrize('values', [['1,100', '950'], ['€1.200', '€5']])
def test_only_two_sets_of_numbers_are_an_error(values):
    with pytest.raises(ValueError, match=r"(?s)2 problems.*'v' of 'nodes'.*thousands.*'w' of"):
        from_pandas(pd.DataFrame({'v': values, 'w': values}), NO_EDGES)


@pytest.mark.parametrize(
    ('values', 'kind', 'role'),
    [
        ([b'\xff\xd8', None], 'other', 'left out'),
        ([{'a': 1}, 'b'], 'other', 'left out'),
        ([[0.5], [1.5]], 'other', 'left out'),
        (['01/02/2020', '02/02/2020'], 'unread date', 'left out'),
        (['2020-01-01', 'never'], 'unread date', 'left out'),
        (['2024/01/05', '2024/1/6'], 'date', 'feature'),
        (['a', ['b', 'c']], 'tags', 'feature'),
        (['$5', '€5'], 'category', 'feature'),
        (['1.2.10', '2.0.1'], 'category', 'feature'),
        (['May', 'Mar 1'], 'category', 'feature'),
        ([f'u{i}' for i in range(60)], 'id', 'left out'),
    ],
)
def test_no_column_stops_the_job(values, kind, role, recwarn):
    data = from_pandas(pd.DataFrame({'v': values}), NO_EDGES)
    assert describe_tables(data).iloc[0, :4].tolist() == ['nodes', 'v', kind, role]
    assert not recwarn and (data.x is None or role == 'feature')


def test_partly_numbers_are_read_as_both_and_so_is_any_later_row():
    y, is_word = RNG.integers(2, size=900), np.arange(900) % 4 == 0
    numbers = pd.Series(RNG.integers(1, 4000, 900) + 5000 * y)
    area = numbers.astype(str).mask(is_word, np.where(y, '10000+', 'unknown'))
    clf = fitted(data := graph(area=area, y=y))
    assert clf.score(data) > 0.97
    for later in (area[is_word], area[~is_word], numbers[~is_word], area[2:5]):
        later = later[1:]  # The first two nodes have an edge.
        found = clf.predict_proba(from_pandas(later.to_frame('area'), NO_EDGES[:0]))
        assert_close(found, clf.predict_proba(data)[later.index.tolist()])


def test_later_rows_keep_the_decimal_comma_of_training():
    y = np.arange(300) % 2
    price = pd.Series(np.where(y, '1.200', '1,2'))
    clf = fitted(data := graph(price=price, y=noisy(y)))
    assert data.x[:2, 0].tolist() == pytest.approx([1.2, 1200])
    found = clf.predict_proba(from_pandas(price[3:4].to_frame('price'), NO_EDGES[:0]))
    assert_close(found, clf.predict_proba(data)[3:4])


@pytest.mark.parametrize(
    ('before', 'now'),
    [
        (['1', '2', ''], [1, 2, None]),
        (['$1.50', '$2.00'], [1.5, 2]),
        (["['a', 'b']", "['b', 'a']"], [['a', 'b'], ['b', 'a']]),
    ],
)
def test_a_category_that_now_comes_in_its_own_type(before, now):
    y = np.arange(300) % len(before)
    clf = fitted(data := graph(v=pd.Categorical([before[i] for i in y]), y=noisy(y)))
    assert_close(
        clf.predict_proba(graph(v=[now[i] for i in y], y=noisy(y))), clf.predict_proba(data)
    )


def test_dates_decimals_and_categories_of_the_edges_are_read():
    edges = pd.DataFrame({'source': [0, 0, 1], 'target': [1, 1, 2], 'kind': ['a', 'b', 'b']})
    edges = edges.assign(since=pd.to_datetime(['1970-01-03'] * 3), sum=[Decimal('0.5')] * 3)
    nodes = pd.DataFrame({'y': [0, 1, 0]})
    data = from_pandas(nodes, edges.assign(photo=b'\xff'), y='y', directed=True)
    assert data.link_columns.tolist() == ['kind=a', 'kind=b', 'since', 'sum']
    assert data.edge_attr.tolist() == [[0.5, 0.5, 2, 0.5], [0, 1, 2, 0.5]]
    assert describe_tables(data).role.tolist()[-2:] == ['feature', 'left out']
    data.train_mask = torch.ones(3, dtype=torch.bool)
    assert len(classifier(epochs=1).fit(data).predict(from_pandas(nodes, edges[2:]))) == 3
    with pytest.raises(ValueError, match=r"\['tags'\] of 'edges' hold text, tags"):
        from_pandas(nodes, edges.assign(tags=[['a']] * 3))


def test_categories_stay_out_of_an_x_that_would_be_too_large(monkeypatch):
    y = noisy(np.arange(300) % 2)
    columns = {'few': RNG.choice([*'ab'], 300), 'many': np.array([*'cdefgh'])[np.arange(300) % 6]}
    clf = fitted(whole := graph(**columns, y=y))
    monkeypatch.setattr('pyg_node2grids.tables.attributes.MAX_ONE_HOT', 1000)
    data = graph(**columns, y=y)
    assert data.feature_names.tolist() == ['few=a', 'few=b']
    assert_close(clf.predict_proba(data), clf.predict_proba(whole))
    assert fitted(data).score(data) > 0.9


def test_a_few_columns_of_a_wide_x_are_read_without_a_copy_of_it(monkeypatch):
    sizes, take = [], DenseFeatures.take
    monkeypatch.setattr(
        DenseFeatures, 'take', lambda x, ids: sizes.append(len(ids) * x.width) or take(x, ids)
    )
    rows = pd.DataFrame(
        {'at': range(20_000), 'v': RNG.random(20_000), 'y': RNG.integers(2, size=20_000)}
    )
    rows['kind'] = pd.Categorical(RNG.integers(190, size=20_000))
    data = from_tables({'rows': rows}, {}, y=('rows', 'y'), time={'rows': 'at'})
    GridEncoder().fit(split_nodes(data))
    assert 0 < max(sizes) < data['rows'].x.numel() / 4


def test_a_forgotten_index_is_refused_beside_orphans():
    users, orders = pd.DataFrame({'id': range(4, 100)}), pd.DataFrame({'user': range(1, 100)})
    with pytest.raises(ValueError, match=r"users.set_index\('id'\)"):
        from_tables({'users': users, 'orders': orders}, {'orders': {'user': 'users'}})


def test_a_quantity_of_minus_one_is_learned_or_refused():
    data = small_task()
    data.y = data.y - 1
    split = split_nodes(data, seed=0)
    for y in (data.y, data.y.float()):
        with pytest.raises(ValueError, match=r'-1 .* for a missing class.*split again'):
            regressor().fit(split.update({'y': y}))
    predicted = regressor(epochs=30).fit(split_nodes(split, seed=0)).predict(data)
    assert predicted[data.y == -1].mean() < -0.3
