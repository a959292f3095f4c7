"""Two-class graphs: AUC, average precision and calibration, beside gradient boosting.

The trees get a node's features, the means of its neighbours' and its degree. Validation stops both.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import mean
from typing import Any

from common import Results, Row, make_parser, print_table, recipes_of
from graphs import fit_predict, load_graph
from peers.boosting import boosted
from sklearn.metrics import average_precision_score, roc_auc_score

METHODS: dict[str, dict[str, Any] | None] = {
    'default': {'metric': 'roc_auc'},
    'default, balanced': {'metric': 'roc_auc', 'class_weight': 'balanced'},
    'gradient boosting': None,
}
COLUMNS = ['AUC', 'average precision', 'recall', 'predicted rate', 'true rate']


def run(args: Namespace, name: str, options: dict[str, Any] | None, split: int) -> Row:
    data = load_graph(args.folder, name, split)
    if options is None:
        proba = boosted(data, split)
    else:
        proba = fit_predict(data, args.device, split, **options)
    y = data.y[data.test_mask]
    p = proba[data.test_mask, 1]
    found = {
        'AUC': roc_auc_score(y, p),
        'average precision': average_precision_score(y, p),
        'recall': (p[y == 1] > 0.5).float().mean(),
        'predicted rate': p.mean(),
        'true rate': y.float().mean(),
    }
    return {key: round(100 * float(value), 2) for key, value in found.items()}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3, datasets=['anomaly-reddit', 'twitch-de'])
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'rare_classes')
    table = []
    for name in args.datasets:
        for method, options in METHODS.items():
            key = {'dataset': name, 'method': method, 'settings': options and recipes_of(**options)}
            rows = results.repeat(run, args, name, options, runs=args.runs, by='split', **key)
            means = [mean(row[column] for row in rows) for column in COLUMNS]
            table.append([name, method, *(f'{value:.1f}' for value in means)])
    print_table([f'test, {args.runs} splits', 'method', *COLUMNS], table)
