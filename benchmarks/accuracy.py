"""Tables II and III: test accuracy, and time from the raw graph to the trained model.

For times, run nothing else beside it. `--datasets amazon2m --methods paper` measures Table V.
"""

import statistics
from typing import Any

from baselines import BASELINES, run_baseline
from common import (
    PLANETOID,
    Results,
    load,
    make_parser,
    mean_std,
    print_table,
    recipes_of,
    run_classifier,
)

METHODS = ('paper', 'tuned', 'default', 'default/v1', *BASELINES)
VARIANTS = {f'{name}, bfloat16': {'autocast': True} for name in ('default', 'default/v1')}


def options_of(name: str, method: str) -> dict[str, Any]:
    preset = f'{method}/{name}' if method in ('paper', 'tuned') else method.split(',')[0]
    return {'preset': preset, **VARIANTS.get(method, {})}


def run(args: Any, name: str, method: str, seed: int) -> dict[str, Any]:
    task = load(name, args.root)
    if method in BASELINES:  # PyG's examples normalise the rows of the Planetoid sets only.
        patience = 50 if method == 'GAT' else None  # Its epochs are the slowest by far.
        return run_baseline(task.data, args.device, seed, method, name in PLANETOID, patience)
    return run_classifier(task, args.device, seed, options_of(name, method))


def main() -> None:
    parser = make_parser(__doc__, runs=10, datasets=PLANETOID)
    parser.add_argument('--methods', nargs='+', default=METHODS, choices=[*METHODS, *VARIANTS])
    parser.add_argument('--name', default='accuracy', help='of the result file')
    args = parser.parse_args()
    results = Results(args, args.name)

    def cell(name: str, method: str) -> str:
        key: dict[str, Any] = {'dataset': name, 'method': method}
        if method not in BASELINES:
            key['settings'] = recipes_of(**options_of(name, method))
        rows = [results.get(run, args, name, method, s, **key, seed=s) for s in range(args.runs)]
        seconds = statistics.median(row['seconds'] for row in rows)
        return f'{mean_std(row["test"] for row in rows)} ({seconds:.1f} s)'

    rows = [[method, *(cell(name, method) for name in args.datasets)] for method in args.methods]
    print_table([f'{args.runs} seeds', *args.datasets], rows)


if __name__ == '__main__':
    main()
