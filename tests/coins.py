"""Small databases whose labels are coin tosses, or follow from one planted cause."""

import numpy as np
import pytest
from typed_helpers import classifier

from pyg_node2grids import from_tables, split_nodes

pd = pytest.importorskip('pandas')
DAY, START = pd.Timedelta(days=1), pd.Timestamp('2024-01-01')
LINKS = {'events': {'user': 'users'}, 'asked': {'user': 'users'}}
TIME = {'events': 'at', 'asked': 'as_of'}


def days(numbers):
    return START + pd.to_timedelta(numbers, 'D')


def coins(lag=DAY, n=600):
    """Each user is asked about once. A label of 1 gives rise to an event `lag` later."""
    rng = np.random.default_rng(0)
    asked = pd.DataFrame({'user': range(n), 'as_of': days(rng.integers(30, 300, n))})
    asked['y'] = rng.integers(2, size=n)
    early = pd.DataFrame({'user': rng.integers(n, size=n), 'at': days(rng.integers(25, size=n))})
    caused = pd.DataFrame({'user': asked.user, 'at': asked.as_of + lag})[asked.y == 1]
    events = pd.concat([early.assign(v=0.0), caused.assign(v=1.0)], ignore_index=True)
    return {'users': pd.DataFrame({'a': rng.random(n)}), 'events': events, 'asked': asked}


def payments(n=1500):
    """A payment's label is whether it is larger than its user's payment before."""
    rng = np.random.default_rng(0)
    pays = pd.DataFrame(
        {'user': rng.integers(30, size=n), 'at': days(range(n)), 'v': rng.random(n)}
    )
    return pays.assign(y=pays.v > pays.groupby('user').v.shift())


def of_payments(pays, **more):
    tables = {'users': pd.DataFrame(index=range(30)), 'pays': pays} | more
    time = {name: 'at' for name in tables if name != 'users'}
    links = {name: {'user': 'users'} for name in time}
    return from_tables(tables, links, y=('pays', 'y') if 'y' in pays else None, time=time)


def linked(tables, links=LINKS, time=TIME, gap=0, **options):
    return split_nodes(from_tables(tables, links, y=('asked', 'y'), time=time, **options), gap=gap)


def fitted(data, **options):
    return classifier(**{'epochs': 12, 'epoch_steps': 4} | options).fit(data)


def accuracy(data, **options):
    return fitted(data, **options).score(data)


def is_chance(data, **options):
    """Within three standard errors, on 120 examples."""
    return abs(accuracy(data, **options) - 0.5) < 0.14
