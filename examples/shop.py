"""Predicts from a shop's tables who will not order next month, then scores today's customers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from pyg_node2grids import Node2GridsClassifier, from_tables, split_nodes

START, MONTH = pd.Timestamp('2025-01-01'), pd.Timedelta(days=30)
LINKS = {
    'orders': {'customer_id': 'customers', 'product_id': 'products'},
    'examples': {'customer_id': 'customers'},
}
TIMES = {'orders': 'placed_at', 'examples': 'as_of'}


def make_tables(size: int) -> dict[str, pd.DataFrame]:
    """Two years of orders. After a fragile product that came late, a customer may leave."""
    rng = np.random.default_rng(0)
    customers = pd.DataFrame({'plan': rng.choice(['free', 'plus'], size)})
    customers.index = pd.Index([f'c{i}' for i in range(size)], name='customer_id')
    products = pd.DataFrame({'price': rng.lognormal(3, 1, 100), 'fragile': rng.random(100) < 0.3})
    count = 50 * size
    orders = pd.DataFrame(
        {
            'customer_id': rng.choice(customers.index, count, p=rng.dirichlet([5] * size)),
            'product_id': rng.integers(100, size=count),
            'placed_at': START + pd.to_timedelta(np.sort(rng.random(count)) * 720, 'D').round('s'),
            'shipping': rng.choice(['on time', 'late'], count, p=[0.85, 0.15]),
        }
    )
    is_last = (orders.shipping == 'late') & orders.product_id.map(products.fragile)
    has_left = (is_last.groupby(orders.customer_id).cumsum() - is_last) > 0
    return {'customers': customers, 'products': products, 'orders': orders[~has_left]}


def examples_at(orders: pd.DataFrame, as_of: pd.Timestamp) -> pd.DataFrame:
    """One row for each customer of the last month, and whether the next has no order of theirs."""
    before = orders[orders.placed_at.between(as_of - MONTH, as_of)]
    after = orders[orders.placed_at.between(as_of, as_of + MONTH, inclusive='right')]
    examples = pd.DataFrame({'customer_id': before.customer_id.unique(), 'as_of': as_of})
    return examples.assign(churned=~examples.customer_id.isin(after.customer_id))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--customers', type=int, default=2000)
args = parser.parse_args()

tables = make_tables(args.customers)
months = [examples_at(tables['orders'], START + i * MONTH) for i in range(2, 23)]
tables['examples'] = pd.concat(months, ignore_index=True)
data = from_tables(tables, LINKS, y=('examples', 'churned'), time=TIMES)
data = split_nodes(data, val=0.2, test=0.2, by='time', gap=MONTH)
classifier = Node2GridsClassifier(metric='roc_auc', seed=0).fit(data)
test_score = classifier.score(data, 'test_mask')
print(f'Test AUC: {test_score:.3f}')

with tempfile.TemporaryDirectory() as folder:
    classifier.save(Path(folder, 'model.pt'))
    classifier = Node2GridsClassifier.load(Path(folder, 'model.pt'))

# Today's examples have no labels yet. Their index names the rows of the result.
today = examples_at(tables['orders'], START + 24 * MONTH).drop(columns='churned')
tables['examples'] = today.set_index('customer_id', drop=False)
data = from_tables(tables, LINKS, time=TIMES)
at_risk = classifier.predict_frame(data).nlargest(5, True)
print(at_risk)
print(pd.Series(classifier.explain(data, at_risk.index[0]).block_effects).nlargest(3))
