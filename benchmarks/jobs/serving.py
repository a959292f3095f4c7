"""Seconds of `forecast` for all customers and for ten, and of `feature_frame` beside `predict`.

The shop is that of large_database.py. Its tables are in memory.
"""

from argparse import ArgumentParser, Namespace

from common import Results, Row, make_classifier, make_parser
from timing import print_times, side_by_side

from jobs.large_database import make_tables
from pyg_node2grids import Forecast, from_tables


def measure(args: Namespace) -> Row:
    tables = make_tables(args.orders, has_hub=False)
    del tables['examples']
    links = {'orders': {'customer': 'customers', 'product': 'products'}}
    forecast = Forecast('customers', 'orders', '14D', every='28D')
    data = from_tables(tables, links, y=forecast, time={'orders': 'placed'})
    model = make_classifier(args.device, epochs=1).fit(data)
    works = {
        'forecast, all': lambda: model.forecast(tables),
        'forecast, ten': lambda: model.forecast(tables, entities=range(10)),
        'predict': lambda: model.predict(data, 'latest_mask'),
        'feature_frame': lambda: model.feature_frame(data, 'latest_mask'),
    }
    return side_by_side(works, args.runs, args.device)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('--orders', type=int, default=1_000_000)
    return parser


def main(args: Namespace) -> None:
    print_times(Results(args, 'serving').get(measure, args, orders=args.orders, runs=args.runs))
