"""Columns and keys as users keep them give the right values, or an error that names the cause."""

import datetime

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from typed_helpers import classifier

from pyg_node2grids import from_pandas, from_tables, split_nodes
from pyg_node2grids.features.tokens import splitter

pd = pytest.importorskip('pandas')
NO_EDGES = pd.DataFrame({'source': [0], 'target': [1]})
RNG = np.random.default_rng(0)


def graph(**columns):
    return split_nodes(from_pandas(pd.DataFrame(columns), NO_EDGES, y='y'), seed=0)


def fitted(data):
    return classifier(epochs=30, epoch_steps=4).fit(data)


@pytest.mark.parametrize(
    ('values', 'kind', 'x'),
    [
        (['1.5', ' 2', '', '1e3'], 'number', [1.5, 2, 0, 1000]),
        (list(map(str, range(201))), 'number', list(range(201))),
        (list(map(str, range(200))), 'category', None),
        ([f'{i:04}' for i in range(300)], 'large category', None),
        (['1', '2', '3', '4', '5+'], 'category', None),
        ([datetime.time(9, 30), datetime.time(18)], 'number', [9.5, 18]),
        (['1970-01-03', '9999-12-31'], 'date', [2, 2_932_896]),
        (['1970-02', '1970-01'], 'date', [31, 0]),
    ],
)
def test_strings_are_parsed_unless_they_are_codes(values, kind, x):
    data = from_pandas(pd.DataFrame({'v': values * 2}), NO_EDGES)
    assert data.column_kinds.tolist() == [('v', kind)]
    assert x is None or data.x[:, 0].tolist() == x * 2


def test_a_message_about_a_column_names_its_table():
    for values in ([pd.Timestamp(0), 'n/a'], [{'a': 1}] * 2, [1, np.inf]):
        with pytest.raises((ValueError, TypeError), match="The column 'v' of 'shops'"):
            from_tables({'shops': pd.DataFrame({'v': values})}, {})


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
        (['free', 'plus'], ['free', 'Plus'], "held 'plus' in training, but now holds 'Plus'"),
        (['101', '102'], ['101.0', '102.0'], "held '101' in training"),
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
    edges = pd.DataFrame({'source': [0, 0, 2], 'target': [1, 1, 1], 'sum': [1, 3, None], 'by': 'a'})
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
    with pytest.raises(ValueError, match=r"1 rows of 'games'.*\('b', 5\)"):
        from_tables(tables | {'games': games.assign(year=[5, 1, 2])}, links)


def test_ids_match_by_value_and_a_further_column_is_ignored():
    def build(kind, **more):
        sales = pd.DataFrame({'shop': np.arange(300) % 6, 'y': np.arange(300) % 2, **more})
        shops = pd.DataFrame(index=pd.Index(range(6)).astype(kind))
        tables, links = {'sales': sales, 'shops': shops}, {'sales': {'shop': 'shops'}}
        return split_nodes(from_tables(tables, links, y=('sales', 'y')), seed=0)

    clf = classifier().fit(build(int))
    assert torch.equal(clf.predict_proba(build(float, extra=1.5)), clf.predict_proba(build(int)))
