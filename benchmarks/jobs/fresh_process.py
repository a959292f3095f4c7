"""The first `fit` of a new process: with an empty cache of compiled loops, a full one, and none.

The seconds leave out the imports, which all ways share.
"""

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from common import Results, Row, make_classifier, make_parser, turn_off_compiled_loops
from timing import print_times, seconds_of, spread

from .small_graphs import GCN, fit_gcn, small_graph

WAYS = ('cold cache', 'warm cache', 'plain torch', GCN)
COMMAND = [sys.executable, str(Path(__file__).parents[1] / 'speed.py'), 'fresh_process']


def first_fit(name: str, way: str, root: str) -> float:
    data = small_graph(name, root)
    if way == GCN:
        return seconds_of(lambda: fit_gcn(data, name))
    options = {}
    if way == 'plain torch':
        turn_off_compiled_loops()
        options['backend'] = 'torch'
    classifier = make_classifier('cpu', **options)
    return seconds_of(lambda: classifier.fit(data))


def compare(args: Namespace, name: str) -> Row:
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(args.runs):
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {'NUMBA_CACHE_DIR': cache}
            for way in WAYS:
                command = [*COMMAND, '--root', args.root, '--child', name, way]
                seconds[way].append(float(subprocess.check_output(command, env=env)))
    return {way: spread(values) for way, values in seconds.items()}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1, datasets=['200', '2000', 'cora'])
    parser.add_argument('--child', nargs=2, help='for the job itself')
    return parser


def main(args: Namespace) -> None:
    if args.child:
        print(first_fit(*args.child, args.root))
        return
    results = Results(args, 'fresh_process')
    for name in args.datasets:
        print_times(results.get(compare, args, name, dataset=name))
