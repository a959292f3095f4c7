"""The compiled windows against their definition, one example and one row at a time."""

from itertools import product

import numpy as np
import pytest
from internals import columns_of

from pyg_node2grids import GridEncoder, from_tables
from pyg_node2grids.databases.streams import history
from pyg_node2grids.databases.streams.expressions import Field, Key, Pair, Stream, Window

pd = pytest.importorskip('pandas')
USER, SHOP = Key(('user',), ('user',)), Key(('shop',), ('shop',))
ORDERS, PRICE = Stream('orders', (USER,)), Field('number', (), 'price')
SHAPES = [(None, None), (5.0, None), (None, 1), (None, 4)]
STATISTICS = {
    'mean': lambda rows, now: rows.price.mean(),
    'sum': lambda rows, now: rows.price.sum(),
    'spread': lambda rows, now: rows.price.std(ddof=0) if rows.price.count() > 1 else np.nan,
    'largest': lambda rows, now: rows.price.max(),
    'least': lambda rows, now: rows.price.min(),
}


@pytest.fixture(params=[0, 1], ids=['whole', 'float'])
def shop(request):
    rng, unit = np.random.default_rng(request.param), 0.5 if request.param else 1

    def rows(count):
        links = {'user': rng.integers(5, size=count), 'shop': rng.integers(3, size=count)}
        return pd.DataFrame(links).assign(at=rng.integers(30, size=count) * unit)

    price = np.where(rng.random(120) < 0.2, np.nan, rng.normal(size=120).astype(np.float32))
    tables = {'orders': rows(120).assign(price=price), 'asked': rows(40).assign(y=rng.random(40))}
    tables |= {'users': pd.DataFrame(index=range(6)), 'shops': pd.DataFrame(index=range(3))}
    tables['follows'] = pd.DataFrame({'user': [0, 0, 1], 'other': [1, 2, 5]})
    links = {name: {'user': 'users', 'shop': 'shops'} for name in ('orders', 'asked')}
    links['follows'] = {'user': 'users', 'other': 'users'}
    return tables, from_tables(
        tables, links, y=('asked', 'y'), time={'orders': 'at', 'asked': 'at', 'follows': None}
    )


def window(rows, now, span, latest):
    rows = rows[rows['at'] <= now]
    if span is not None:
        return rows[rows['at'] > now - span]
    return rows if latest is None else rows[rows['at'] >= rows['at'].nlargest(latest).min()]


def check(shop, expected):
    """`expected` has, for each column, its value as a function of an example's row."""
    tables, data = shop
    data['asked'].train_mask = data['asked'].time >= 0
    encoder = GridEncoder(include_cutoff=True, label_delay=2).fit(data)
    found = columns_of(encoder, data, list(expected))
    for column, function in expected.items():
        values = [
            function(row) for row in tables['asked'].rename(columns={'at': 'now'}).itertuples()
        ]
        np.testing.assert_allclose(found[column], values, atol=2e-3, err_msg=str(column))


def test_each_statistic_in_each_window(shop):
    orders = shop[0]['orders']

    def of(function, *shape):
        return lambda row: function(
            window(orders[orders.user == row.user], row.now, *shape), row.now
        )

    expected = {
        Window(ORDERS, name, PRICE, *shape): of(function, *shape)
        for (name, function), shape in product(STATISTICS.items(), SHAPES)
    }
    for shape in SHAPES:
        expected[Window(ORDERS, 'count', None, *shape)] = of(lambda rows, now: len(rows), *shape)
        expected[Window(ORDERS, 'age', None, *shape)] = of(
            lambda r, now: now - r['at'].min(), *shape
        )
    expected |= {
        Window(ORDERS, 'since', PRICE): of(
            lambda r, now: now - r['at'][r.price > 0].max(), None, None
        ),
        Window(ORDERS, 'first', PRICE): of(
            lambda r, now: now - r['at'][r.price > 0].min(), None, None
        ),
        Window(ORDERS, 'sum', Field('new', ('shop',))): of(
            lambda r, now: r.shop.nunique(), None, None
        ),
    }
    last, total = Window(ORDERS, 'sum', PRICE, latest=1), Window(ORDERS, 'sum', PRICE)
    expected[Pair(last, total, '-')] = lambda row: expected[last](row) - expected[total](row)
    check(shop, expected)


@pytest.mark.parametrize('lookup', [2**24, 0])
def test_keys_labels_and_second_hops(shop, lookup, monkeypatch):
    monkeypatch.setattr(history, 'MAX_LOOKUP', lookup)
    orders, asked, follows = (shop[0][name] for name in ('orders', 'asked', 'follows'))

    def count(now, **keys):
        return (
            (orders[list(keys)] == list(keys.values())).all(axis=1) & (orders['at'] <= now)
        ).sum()

    def of_shops(row):
        own = orders[(orders.user == row.user) & (orders['at'] <= row.now)]
        return pd.Series(
            map(lambda at, shop: count(at, shop=shop), own['at'], own.shop), dtype=float
        ).mean()

    def of_followed(row):
        others = follows.other[follows.user == row.user]
        return others.map(lambda user: count(row.now, user=user)).astype(float).mean()

    def labels(row):
        known = asked.y[(asked.user == row.user) & (asked['at'] + 2 <= row.now)]
        return (known.mean() - asked.y.mean()) / asked.y.std(ddof=0)

    of_other = Window(Stream('orders', (Key(('other',), ('user',)),)), 'count')
    label = Field('label')
    expected = {
        Window(Stream('orders', (USER, SHOP)), 'count'): lambda r: count(
            r.now, user=r.user, shop=r.shop
        ),
        Window(Stream('orders', ()), 'count'): lambda row: (orders['at'] <= row.now).sum(),
        Window(ORDERS, 'mean', Window(Stream('orders', (SHOP,)), 'count')): of_shops,
        Window(Stream('follows', (USER,)), 'mean', of_other): of_followed,
        Window(Stream('asked', (USER,), label), 'mean', label): labels,
    }
    check(shop, expected)
