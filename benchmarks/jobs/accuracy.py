"""Tables II and III: test accuracy, and time from the raw graph to the trained model.

For times, run nothing else beside it. `--datasets amazon2m --methods paper` measures Table V.
"""

import statistics
from argparse import ArgumentParser, Namespace
from typing import Any

from common import (
    NETS,
    PLANETOID,
    Results,
    Row,
    load,
    make_parser,
    mean_std,
    print_table,
    recipes_of,
    run_classifier,
)
from peers.pyg import BASELINES, run_baseline

METHODS = ('paper', 'tuned', *NETS, *BASELINES)
VARIANTS = {f'{name}, bfloat16': options | {'autocast': True} for name, options in NETS.items()}


def options_of(name: str, method: str) -> dict[str, Any]:
    if method in ('paper', 'tuned'):
        return {'preset': f'{method}/{name}'}
    return (NETS | VARIANTS)[method]


def run(args: Namespace, name: str, method: str, seed: int) -> Row:
    task = load(name, args.root)
    if method in BASELINES:  # PyG's examples normalise the rows of the Planetoid sets only.
        patience = 50 if method == 'GAT' else None  # Its epochs are the slowest by far.
        return run_baseline(task.data, args.device, seed, method, name in PLANETOID, patience)
    return run_classifier(task, args.device, seed, options_of(name, method))


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=10, datasets=PLANETOID)
    parser.add_argument('--methods', nargs='+', default=METHODS, choices=[*METHODS, *VARIANTS])
    parser.add_argument('--name', default='accuracy', help='of the result file')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, args.name)

    def cell(name: str, method: str) -> str:
        key: dict[str, Any] = {'dataset': name, 'method': method}
        if method not in BASELINES:
            key['settings'] = recipes_of(**options_of(name, method))
        rows = results.repeat(run, args, name, method, runs=args.runs, **key)
        seconds = statistics.median(row['seconds'] for row in rows)
        return f'{mean_std(row["test"] for row in rows)} ({seconds:.1f} s)'

    rows = [[method, *(cell(name, method) for name in args.datasets)] for method in args.methods]
    print_table([f'{args.runs} seeds', *args.datasets], rows)
