"""Writes a simulated shop to a SQLite file. After a fragile product came late, customers leave."""

import argparse
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd

SCHEMA = """
create table customers (id integer primary key, plan text);
create table products (id integer primary key, price real, fragile boolean);
create table orders (
    customer integer references customers, product integer references products,
    placed timestamp, shipping text);
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('file', nargs='?', default='shop.sqlite')
parser.add_argument('--customers', type=int, default=1000)
args = parser.parse_args()

rng, size, count = np.random.default_rng(0), args.customers, 60 * args.customers
customers = pd.DataFrame({'plan': rng.choice(['free', 'plus'], size)})
products = pd.DataFrame({'price': rng.lognormal(3, 1, 100), 'fragile': rng.random(100) < 0.3})
seconds = np.sort(rng.integers(720 * 86_400, size=count))
orders = pd.DataFrame(
    {
        'customer': rng.choice(size, count, p=rng.dirichlet([5] * size)),
        'product': rng.integers(100, size=count),
        'placed': pd.Timestamp('2025-01-01') + pd.to_timedelta(seconds, 's'),
        'shipping': rng.choice(['on time', 'late'], count, p=[0.92, 0.08]),
    }
)
is_last = (orders.shipping == 'late') & orders['product'].map(products.fragile)
has_left = (is_last.groupby(orders.customer).cumsum() - is_last) > 0

with closing(sqlite3.connect(args.file)) as connection:
    connection.executescript(SCHEMA)
    customers.to_sql('customers', connection, if_exists='append', index_label='id')
    products.to_sql('products', connection, if_exists='append', index_label='id')
    orders[~has_left].to_sql('orders', connection, if_exists='append', index=False)
