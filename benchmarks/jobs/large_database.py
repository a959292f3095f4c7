"""Time and memory of `from_tables` on a shop, and of all that `fit` does before it trains.

There is one example for every ten orders. The memory is the peak of the whole process, tables
included, so run one size a process.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np
import pandas as pd
from common import Results, Row, make_parser, prepared_run
from timing import peak_process_mb, seconds_and_mb, seconds_of

from pyg_node2grids import Forecast, GridEncoder, from_tables, split_nodes

DAYS = 730


def make_tables(num_orders: int, has_hub: bool) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(0)
    num_customers = num_orders // 50
    num_products = num_orders // 500
    num_examples = num_orders // 10

    def moments(days: np.ndarray) -> np.ndarray:
        return np.datetime64('2020-01-01', 's') + (days * 86_400).astype('timedelta64[s]')

    def categories(size: int) -> pd.Categorical:
        return pd.Categorical.from_codes(rng.integers(5, size=size), list('abcde'))

    orders = pd.DataFrame(
        {f'number {i}': rng.normal(size=num_orders).astype('f4') for i in range(4)}
    )
    orders['status'] = categories(num_orders)
    orders['customer'] = rng.integers(num_customers, size=num_orders)
    orders['product'] = rng.integers(num_products, size=num_orders)
    orders['placed'] = moments(DAYS * rng.random(num_orders))
    examples = pd.DataFrame({'customer': rng.integers(num_customers, size=num_examples)})
    examples['as_of'] = moments(30 * rng.integers(1, DAYS // 30, num_examples))
    examples['y'] = rng.integers(2, size=num_examples)
    if has_hub:
        orders.loc[::2, 'customer'] = 0
        examples.loc[::2, 'customer'] = 0
    customers = pd.DataFrame(
        {'age': rng.normal(size=num_customers), 'plan': categories(num_customers)}
    )
    products = pd.DataFrame({'price': rng.random(num_products), 'kind': categories(num_products)})
    return {'customers': customers, 'products': products, 'orders': orders, 'examples': examples}


def measure(args: Namespace) -> Row:
    tables = make_tables(args.orders, args.hub)
    links = {'orders': {'customer': 'customers', 'product': 'products'}}
    links['examples'] = {'customer': 'customers'}

    def prepare() -> None:
        times = {'orders': 'placed', 'examples': 'as_of'}
        data = from_tables(tables, links, y=('examples', 'y'), time=times)
        prepared_run(split_nodes(data, test=0, gap='30D'), args.device)

    seconds = round(seconds_of(prepare), 1)
    return {'seconds': seconds, 'peak_process_mb': peak_process_mb()}


def measure_forecast(args: Namespace) -> Row:
    """What a `Forecast` adds to `from_tables`, beside fitting an encoder and encoding them all."""
    tables = make_tables(args.orders, args.hub)
    del tables['examples']
    links = {'orders': {'customer': 'customers', 'product': 'products'}}
    read = partial(from_tables, tables, links, time={'orders': 'placed'})
    forecast = partial(read, y=Forecast('customers', 'orders', '30D', every='150D'))
    from_tables({**tables, 'orders': tables['orders'][:10_000]}, **forecast.keywords, links=links)
    plain, whole = seconds_and_mb(read), seconds_and_mb(forecast)
    data = forecast()
    return {
        'examples': data['examples'].num_nodes,
        'seconds': round(whole[0] - plain[0], 1),
        'mb': round(whole[1] - plain[1]),
        'seconds_to_prepare': round(seconds_of(lambda: GridEncoder().fit(data)(data)), 1),
    }


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--orders', type=int, default=10_000_000)
    parser.add_argument('--hub', action='store_true', help='one customer has half of all rows')
    parser.add_argument('--forecast', action='store_true', help='the making of the examples')
    return parser


def main(args: Namespace) -> None:
    key = {'orders': args.orders, 'hub': args.hub, 'forecast': args.forecast}
    row = Results(args, 'large_database').get(
        measure_forecast if args.forecast else measure, args, **key
    )
    print({key: value for key, value in row.items() if key != 'env'})
