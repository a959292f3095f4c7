"""Searches for settings on validation. It never reads a test label.

Each trial changes a few settings of one of the best so far. Its merit is the validation score
around the best epoch, which is less noisy than the best score alone. Seeds start at 100, and
reported figures use seeds under 100.
"""

import json
import random
import statistics
import time
from typing import Any

from common import PLANETOID, Results, load, make_parser

from pyg_node2grids import Node2GridsClassifier

NET = {
    'conv_channels': [16, 32, 64],
    'hidden_channels': [16, 32, 64, 200],
    'kernel_size': [1, 2, 3, 5],
    'act': ['none', 'relu', 'elu', 'tanh'],
    'fill': ['fuse', 'zero', 'center'],
}
SPACES: dict[str, dict[str, list[Any]]] = {
    # What the paper leaves open.
    'paper': NET | {'act': [*NET['act'], 'softmax'], 'scaling': ['none', 'l1', 'l2']},
    'tuned': NET
    | {
        'k': [8, 12, 16, 24, 32],
        'theta': [0.1, 0.2, 0.3, 0.4, 0.5],
        'lr': [0.002, 0.005, 0.01, 0.02],
        'weight_decay': [5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2],
        'dropout': [0, 0.3, 0.5, 0.7],
        'conv_dropout': [0, 0.3, 0.5, 0.7],
        'feature_dropout': [0, 0.3, 0.5, 0.7],
        'node_dropout': [0, 0.3, 0.5, 0.7],
        'neighbor_dropout': [0, 0.15, 0.3, 0.5],
        'label_smoothing': [0, 0.1, 0.2],
        'consistency': [0.5, 1, 1.5, 2.5, 4],
        'temperature': [0.1, 0.3, 0.5],
        'share_slots': [False, True],
    },
}


def trial(args: Any, name: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
    task, start = load(name, args.root), time.perf_counter()
    classifier = Node2GridsClassifier(seed=seed, device=args.device, progress=False, **settings)
    scores = [100 * e['val_score'] for e in classifier.fit(task.data, task.val_data).history]
    best, reach = scores.index(max(scores)), max(len(scores) // 20, 1)
    merit = statistics.mean(scores[max(best - reach, 0) : best + reach + 1])
    seconds = round(time.perf_counter() - start, 1)
    return {'merit': round(merit, 2), 'val': round(max(scores), 2), 'seconds': seconds}


def ranking(rows: list[dict[str, Any]]) -> list[tuple[float, int, dict[str, Any]]]:
    """Mean merit, number of seeds and settings. Few seeds count against a setting."""
    merits: dict[str, list[float]] = {}
    for row in rows:
        merits.setdefault(json.dumps(row['settings'], sort_keys=True), []).append(row['merit'])
    found = [(statistics.mean(m), len(m), json.loads(key)) for key, m in merits.items()]
    return sorted(found, key=lambda f: 0.7 / f[1] ** 0.5 - f[0])


def main() -> None:
    parser = make_parser(__doc__, runs=50, datasets=PLANETOID)
    parser.add_argument('--family', choices=SPACES, default='tuned')
    args = parser.parse_args()
    space, results = SPACES[args.family], Results(args, f'search_{args.family}')

    for number in range(args.runs):
        for name in args.datasets:
            rows, rng = results.where(dataset=name), random.Random(f'{name}{number}')
            if len(rows) > number:
                continue
            best = ranking(rows)[:3]
            settings = Node2GridsClassifier(f'{args.family}/{name}').settings
            if best and number % 4 == 3:  # A leader may have been lucky: give it another seed.
                settings = min(best, key=lambda found: found[1])[2]
            elif best:
                changed = rng.sample(sorted(space), rng.randint(1, 3))
                settings = rng.choice(best)[2] | {key: rng.choice(space[key]) for key in changed}
            seed = 100 + len(results.where(dataset=name, settings=settings))
            key = {'dataset': name, 'settings': settings, 'seed': seed}
            results.get(trial, args, name, settings, seed, **key)

    for name in args.datasets:
        print(name, *ranking(results.where(dataset=name))[0])


if __name__ == '__main__':
    main()
