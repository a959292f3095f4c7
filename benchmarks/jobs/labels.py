"""The default beside a GCN and three peers that propagate, at several numbers of labels a class.

Training nodes are drawn at random, 500 nodes validate, and the rest are the test. The score is the
AUC for two classes, and else the accuracy. Seconds include all preparation and each peer's search;
pass `--untimed` if anything else runs on the machine.
"""

from argparse import ArgumentParser, Namespace
from itertools import product
from pathlib import Path
from statistics import mean

from common import Results, Row, make_parser, print_table
from peers.propagation import PROPAGATION
from splits import load_suite_graph, with_labels

from jobs.scores import code_of, measure, settings_of, warm_up

EIGHT = (
    *('cora', 'citeseer', 'pubmed', 'amazon-photo', 'squirrel-filtered', 'twitch-de'),
    *('fb100-amherst41', 'minesweeper'),
)
METHODS = ('default', 'GCN', *PROPAGATION)

Rows = dict[tuple[str, int, str], list[Row]]  # By graph, labels and method, with a row a split.


def run(args: Namespace, name: str, per_class: int, method: str, split: int) -> Row:
    data = load_suite_graph(args.folder, name, split)
    if data.y.is_floating_point():
        raise ValueError(f"The labels of '{name}' are quantities, but this job needs classes")
    data = with_labels(data, per_class, split).to(args.device)
    metric = 'roc_auc' if data.y.max() == 1 else 'accuracy'
    return measure(args, data, method, split, metric)


def report(rows: Rows, args: Namespace) -> None:
    def score(names: list[str], labels: list[int], method: str) -> float:
        return mean(row['test'] for cell in product(names, labels) for row in rows[(*cell, method)])

    def line(names: list[str], labels: list[int]) -> list[str]:
        return [f'{score(names, labels, method):.1f}' for method in args.methods]

    def seconds(method: str) -> str:
        times = [
            rows[(*cell, method)][-1]['seconds'] for cell in product(args.datasets, args.labels)
        ]
        return '' if None in times else f'{sum(times):.1f}'

    table = [[name, n, *line([name], [n])] for name, n in product(args.datasets, args.labels)]
    table += [['mean', n, *line(args.datasets, [n])] for n in args.labels]
    table.append(['mean', 'all', *line(args.datasets, args.labels)])
    table.append(['seconds, last split', 'all', *map(seconds, args.methods)])
    print_table([f'test, splits {args.splits}', 'labels a class', *args.methods], table)

    if args.chart is not None:
        from chart import draw_curves

        panels = {f'mean of {len(args.datasets)} graphs': args.datasets}
        panels |= {name: [name] for name in args.datasets}
        curves = {
            title: {m: [score(names, [n], m) for n in args.labels] for m in args.methods}
            for title, names in panels.items()
        }
        draw_curves(curves, args.labels, args.chart)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1, datasets=EIGHT)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--labels', type=int, nargs='+', default=[20, 60, 200], help='a class')
    parser.add_argument('--splits', type=int, nargs='+', default=[1], help='also the seeds')
    parser.add_argument('--methods', nargs='+', default=list(METHODS), choices=METHODS)
    parser.add_argument('--untimed', action='store_true')
    parser.add_argument('--chart', type=Path, help='an image of score against labels, to write')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'labels')
    rows: Rows = {}
    warm_up(args)
    for split, name, n, method in product(args.splits, args.datasets, args.labels, args.methods):
        key = {'dataset': name, 'labels': n, 'method': method, 'split': split}
        key['settings'] = settings_of(method)
        code = code_of(method, 'benchmarks/splits.py', 'benchmarks/jobs/labels.py')
        row = results.get(run, args, name, n, method, split, code=code, **key)
        rows.setdefault((name, n, method), []).append(row)
    report(rows, args)
