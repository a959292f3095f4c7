"""Time and working memory of `from_pandas` on large tables with string ids."""

from argparse import ArgumentParser, Namespace

import numpy as np
import pandas as pd
from common import Results, Row, make_parser
from timing import anonymous_mb, seconds_and_mb

from pyg_node2grids import from_pandas


def make_tables(size: int, text: bool) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng, ids = np.random.default_rng(0), 'account-' + pd.RangeIndex(size).astype(str)
    nodes = pd.DataFrame(rng.normal(size=(size, 8)), ids).mask(rng.random((size, 8)) < 0.1)
    nodes['country'] = rng.choice([f'country {i}' for i in range(30)], size)
    nodes['joined'] = pd.Timestamp('2020') + pd.to_timedelta(rng.integers(2000, size=size), 'D')
    nodes['label'] = rng.choice(np.array(['good', 'bad', None]), size)
    if text:  # Twelve words a row, of 50,000 that are used as unevenly as those of a language.
        words = np.array([f'word{i}' for i in range(50_000)], object)
        nodes['note'] = [' '.join(row) for row in words[rng.zipf(1.2, (size, 12)) % len(words)]]
    edges = {end: ids[rng.integers(size, size=10 * size)] for end in ('source', 'target')}
    return nodes, pd.DataFrame(edges | {'amount': rng.random(10 * size)})


def measure(args: Namespace) -> Row:
    tables = make_tables(args.nodes, args.text)
    before = anonymous_mb()
    seconds, extra = seconds_and_mb(lambda: from_pandas(*tables, y='label', weight='amount'))
    return {'seconds': round(seconds, 1), 'mb': extra, 'process_mb': round(before + extra)}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--nodes', type=int, default=1_000_000, help='with ten edges each')
    parser.add_argument('--text', action='store_true', help='adds a column of free text')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'large_tables')
    for run in range(args.runs):
        print(results.get(measure, args, nodes=args.nodes, text=args.text, run=run))
