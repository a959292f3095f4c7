"""Two-class graphs: AUC, average precision and calibration, beside gradient boosting.

The trees get a node's features, the means of its neighbours' and its degree. Validation stops both.
"""

from pathlib import Path
from statistics import mean
from typing import Any

from boosting import boosted
from common import Results, make_parser, print_table, recipes_of
from graphs import load_graph
from sklearn.metrics import average_precision_score, roc_auc_score

from pyg_node2grids import Node2GridsClassifier

METHODS: dict[str, dict[str, Any] | None] = {
    'default': {'metric': 'roc_auc'},
    'default, balanced': {'metric': 'roc_auc', 'class_weight': 'balanced'},
    'gradient boosting': None,
}


def run(args: Any, name: str, options: dict[str, Any] | None, split: int) -> dict[str, Any]:
    data = load_graph(args.folder, name, split)
    if options is None:
        proba = boosted(data, split)
    else:
        classifier = Node2GridsClassifier(seed=split, device=args.device, progress=False, **options)
        proba = classifier.fit(data).predict_proba(data)
    y, p = data.y[data.test_mask], proba[data.test_mask, 1]
    found = {
        'AUC': roc_auc_score(y, p),
        'average precision': average_precision_score(y, p),
        'recall': (p[y == 1] > 0.5).float().mean(),
        'predicted rate': p.mean(),
        'true rate': y.float().mean(),
    }
    return {key: round(100 * float(value), 2) for key, value in found.items()}


def main() -> None:
    parser = make_parser(__doc__, runs=3, datasets=['anomaly-reddit', 'twitch-de'])
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    args = parser.parse_args()
    results, table = Results(args, 'rare_classes'), []
    columns = ['AUC', 'average precision', 'recall', 'predicted rate', 'true rate']
    for name in args.datasets:
        for method, options in METHODS.items():
            key = {'dataset': name, 'method': method, 'settings': options and recipes_of(**options)}
            rows = [
                results.get(run, args, name, options, s, **key, split=s) for s in range(args.runs)
            ]
            table.append([name, method, *(f'{mean(row[c] for row in rows):.1f}' for c in columns)])
    print_table([f'test, {args.runs} splits', 'method', *columns], table)


if __name__ == '__main__':
    main()
