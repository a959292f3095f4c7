"""A shop whose visits tell who orders next, and a model of it."""

from functools import cache

import numpy as np
import pytest
from typed_helpers import classifier

from pyg_node2grids import Forecast, from_tables

pd = pytest.importorskip('pandas')
START, DAY = pd.Timestamp('2024-01-01'), pd.Timedelta('1D')
END = START + 540 * DAY
LINKS = {'orders': {'customer': 'customers'}, 'visits': {'customer': 'customers'}}
TIME = {'orders': 'placed', 'visits': 'placed'}
CHURN = Forecast('customers', 'orders', '30D', every='30D', at=END)


def shop(days=540, size=200):
    """A customer has busy months, and her visits are longer in the month before one."""
    rng = np.random.default_rng(0)
    ids = pd.Index(1000 + np.arange(size), name='id')
    is_busy = rng.random((size, 40)) < 0.5

    def events(each):
        count = size * each * days // 540
        seconds = np.sort(rng.integers(days * 86_400, size=count))
        rows = rng.integers(size - 1, size=count)  # The last customer has none.
        table = pd.DataFrame(
            {'customer': ids[rows], 'placed': START + pd.to_timedelta(seconds, 's')}
        )
        return (
            table,
            is_busy[rows, seconds // (30 * 86_400)],
            is_busy[rows, seconds // (30 * 86_400) + 1],
        )

    orders, is_now, _ = events(80)
    visits, _, is_next = events(150)
    visits['minutes'] = rng.lognormal(2 + is_next, 0.5)
    orders = orders[is_now].assign(amount=rng.lognormal(3, 1, is_now.sum()).round(2))
    customers = pd.DataFrame({'age': rng.integers(18, 80, size)}, ids)
    return {'customers': customers, 'orders': orders, 'visits': visits}


def graph(tables, y=CHURN, links=LINKS, time=TIME):
    return from_tables(tables, links, y=y, time=time)


def until(tables, time):
    """The tables as they were at `time`."""
    return {name: t[t.placed < time] if 'placed' in t else t for name, t in tables.items()}


@cache
def served():
    """The tables, their graph and a fitted classifier. No test may change them."""
    tables = shop()
    data = graph(tables)
    return tables, data, classifier(epochs=6).fit(data)
