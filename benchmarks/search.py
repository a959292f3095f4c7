"""Searches for settings on validation, with Optuna. It never reads a test label.

A trial's merit is the validation score around the best epoch, which is less noisy than the best
score alone, over several seeds: 500 nodes are easy to overfit. A trial that is behind after a seed
is pruned. Seeds start at 100, and reported figures use seeds under 100.
"""

import statistics
from argparse import Namespace
from functools import partial
from typing import Any

import optuna
from common import PLANETOID, Results, Row, load, make_classifier, make_parser, recipes_of

# The first value of each list is where the search starts.
SPACES: dict[str, dict[str, list[Any]]] = {
    'paper': {  # What the paper leaves open.
        'conv_channels': [64, 16, 32],
        'hidden_channels': [64, 16, 32, 200],
        'kernel_size': [1, 2, 3],
        'act': ['tanh', 'relu', 'none', 'elu'],
        'scaling': ['none', 'l2'],
        'feature_dropout': [0.0, 0.5],  # It gives a rate of 0.5, but not where.
        'node_dropout': [0.0, 0.5],
        'conv_dropout': [0.0, 0.5],
        'dropout': [0.5, 0.0],
    },
    'tuned': {
        'k': [16, 32],
        'hidden_channels': [64, 32],
        'act': ['none', 'relu'],
        'lr': [0.01, 0.02],
        'weight_decay': [0.003, 0.001, 0.006],
        'dropout': [0.5, 0.2, 0.7],
        'feature_dropout': [0.5, 0.7],
        'node_dropout': [0.3, 0.5],
        'label_smoothing': [0.1, 0.0, 0.2],
        'consistency': [3.0, 1.5, 6.0],
        'temperature': [0.1, 0.3],
        'batch_norm': [False, True],
    },
}


def start_of(family: str, name: str) -> dict[str, Any]:
    if family == 'paper':
        return {'preset': f'paper/{name}'}
    return {'net': 'mean', 'patience': None, 'epoch_steps': 1}


def train(args: Namespace, name: str, options: dict[str, Any], seed: int) -> Row:
    task = load(name, args.root)
    classifier = make_classifier(args.device, seed, **options)
    scores = [100 * e['val_score'] for e in classifier.fit(task.data, task.val_data).history]
    best, reach = scores.index(max(scores)), max(len(scores) // 20, 1)
    merit = statistics.mean(scores[max(best - reach, 0) : best + reach + 1])
    return {'merit': round(merit, 2), 'val': round(max(scores), 2)}


def objective(args: Namespace, results: Results, name: str, trial: optuna.Trial) -> float:
    space = SPACES[args.family]
    chosen = {key: trial.suggest_categorical(key, values) for key, values in space.items()}
    options, merits = start_of(args.family, name) | chosen, []
    for seed in range(100, 100 + args.seeds):
        key = {'dataset': name, 'settings': recipes_of(**options), 'seed': seed}
        merits.append(results.get(train, args, name, options, seed, **key)['merit'])
        trial.report(statistics.mean(merits), len(merits))
        if len(merits) < args.seeds and trial.should_prune():
            raise optuna.TrialPruned
    return statistics.mean(merits)


def main() -> None:
    parser = make_parser(__doc__, runs=60, datasets=PLANETOID)
    parser.add_argument('--family', choices=SPACES, default='tuned')
    parser.add_argument('--seeds', type=int, default=3, help='of each trial')
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    results, studies = Results(args, f'search_{args.family}'), {}
    for name in args.datasets:
        # The sampler is seeded, so a search that is started again replays its stored rows.
        studies[name] = optuna.create_study(
            direction='maximize',
            sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=6),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
        )
        studies[name].enqueue_trial({key: values[0] for key, values in SPACES[args.family].items()})
    for number in range(args.runs):
        for name, study in studies.items():
            study.optimize(partial(objective, args, results, name), n_trials=1)
            print(number + 1, name, f'{study.best_value:.2f}', study.best_params, flush=True)


if __name__ == '__main__':
    main()
