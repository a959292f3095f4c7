"""Table IV: micro-F1 on PPI, with and without attention. A stopped run resumes mid-way."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from common import (
    Results,
    Row,
    exactly,
    load,
    make_parser,
    mean_std,
    print_table,
    recipes_of,
    run_classifier,
)

METHODS = {
    'paper': {'preset': 'paper/ppi'},
    'paper-no-attention': {'preset': 'paper/ppi', 'heads': 0},
    'tuned': {'preset': 'tuned/ppi'},
    'default': {'preset': 'default'},
}


def options_of(args: Namespace, method: str) -> dict[str, Any]:
    if args.epochs is None:
        return METHODS[method]
    return METHODS[method] | exactly(args.epochs)


def run(args: Namespace, method: str, seed: int) -> Row:
    checkpoint = Path(args.root, 'checkpoints', f'ppi-{method}-{seed}.pt')
    task = load('ppi', args.root)
    row = run_classifier(task, args.device, seed, options_of(args, method), checkpoint)
    checkpoint.unlink()
    del row['seconds']  # A resumed run has only part of its time.
    return row


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--methods', nargs='+', default=list(METHODS), choices=METHODS)
    parser.add_argument('--epochs', type=int, help="default: the preset's")
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'ppi')
    table = []
    for method in args.methods:
        key = {'method': method, 'settings': recipes_of(**options_of(args, method))}
        rows = results.repeat(run, args, method, runs=args.runs, **key)
        scores = [mean_std(row[part] for row in rows) for part in ('val', 'test')]
        table.append([method, *scores])
    print_table([f'{args.runs} seeds', 'validation', 'test'], table)
