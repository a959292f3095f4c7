"""Small typed graphs and tables whose labels follow from their links."""

from functools import partial

import helpers
import numpy as np
import torch
from torch_geometric.data import HeteroData

from pyg_node2grids import from_tables, split_nodes

WRITES, CITES, IN = (
    ('author', 'writes', 'paper'),
    ('paper', 'cites', 'paper'),
    ('paper', 'in', 'venue'),
)
LINKS = {
    'orders': {'customer': 'customers', 'product': 'products'},
    'lines': {'order': 'orders', 'product': 'products'},
    'examples': {'customer': 'customers'},
}
TIMES = {'orders': ['placed', 'returned'], 'examples': 'as_of', 'lines': None, 'customers': None}
# A graph with times has no slots, so a number of them would be refused.
classifier = partial(helpers.classifier, k='auto')
regressor = partial(helpers.regressor, k='auto')


def papers(n=300, seed=0):
    """A paper's class is the sign of the mean of its authors' first feature."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count, size):
        return torch.randint(count, (size,), generator=generator)

    data = HeteroData()
    data['paper'].x = torch.randn(n, 3, generator=generator)
    data['author'].x = torch.randn(n, 4, generator=generator)
    data['venue'].num_nodes = 5
    authors = ids(n, 3 * n)
    data[WRITES].edge_index = torch.stack([authors, torch.arange(n).repeat_interleave(3)])
    data[CITES].edge_index = ids(n, 4 * n).view(2, -1)
    data[IN].edge_index = torch.stack([torch.arange(n), ids(5, n)])
    data['paper'].y = (data['author'].x[authors, 0].view(n, 3).mean(1) > 0).long()
    return split_nodes(data, seed=0)


def shop(customers=60, orders=900, seed=0, days=200):
    """An example's label is whether the customer's orders of the last 30 days were dear."""
    import pandas as pd

    rng = np.random.default_rng(seed)

    def dates(numbers):
        return pd.Timestamp('2024-01-01') + pd.to_timedelta(numbers, 'D')

    names = np.array([f'c{i}' for i in range(customers)])
    day = rng.integers(days, size=orders)  # With many ties.
    returned = np.where(rng.random(orders) < 0.3, day + rng.integers(40, size=orders), np.nan)
    tables = {
        'customers': pd.DataFrame(
            {
                'plan': rng.choice(['a', 'b'], customers),
                'born': dates(-rng.integers(9000, size=customers)),
            },
            names,
        ),
        'products': pd.DataFrame({'weight': rng.random(20)}, pd.Index(range(100, 120), name='id')),
        'orders': pd.DataFrame(
            {
                'customer': rng.choice(names, orders),
                'product': rng.integers(100, 120, orders),
                'placed': dates(day),
                'returned': dates(returned),
                'price': rng.normal(size=orders),
            }
        ),
        'lines': pd.DataFrame(
            {
                'order': rng.integers(orders, size=orders),
                'product': rng.integers(100, 120, orders),
                'count': rng.integers(1, 5, orders),
            }
        ),
    }
    snapshots = dates(np.arange(30, days, 15))
    examples = pd.MultiIndex.from_product([snapshots, names], names=['as_of', 'customer'])
    examples = examples.to_frame(index=False)
    pairs = examples.reset_index().merge(tables['orders'], on='customer')
    pairs = pairs[(pairs.as_of - pairs.placed).dt.days.between(0, 29)]
    examples['dear'] = (pairs.groupby('index').price.sum().reindex(examples.index) > 0).astype(int)
    return tables | {'examples': examples}


def shop_graph(tables, split=True, gap=0):
    y = ('examples', 'dear') if 'dear' in tables['examples'] else None
    data = from_tables(tables, LINKS, y=y, time=TIMES)
    return split_nodes(data, gap=gap) if split else data


def assert_equal(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)
