"""Trains Node2Grids on a simulated or a named graph, and prints its score beside a baseline."""

import argparse
import time
from collections.abc import Sequence

from .datasets import NAMES, load_named
from .estimators import Node2GridsClassifier
from .training.group import current_rank


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line with the arguments `argv`, or else with those of the process."""
    parser = argparse.ArgumentParser(prog='python -m pyg_node2grids', description=__doc__)
    parser.add_argument('--dataset', type=str.lower, choices=NAMES, default='simulated')
    parser.add_argument('--root', default='data', help='where data sets are kept (default: data)')
    parser.add_argument('--preset', default='default', help="such as 'tuned/cora'")
    parser.add_argument('--epochs', type=int, help="at most this many (default: the preset's)")
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--device', help='default: the GPU, if there is one')
    args = parser.parse_args(argv)

    options = {'seed': args.seed, 'device': args.device}
    if args.epochs is not None:
        options['epochs'] = args.epochs
    if args.dataset == 'amazon2m':  # The paper's split is inductive, whatever the preset.
        options['inductive'] = True
    try:
        classifier = Node2GridsClassifier(args.preset, **options)
        start = time.perf_counter()
        dataset = load_named(args.dataset, args.root)
    except (ValueError, RuntimeError, OSError, ImportError) as error:
        parser.error(str(error))

    loaded = time.perf_counter()
    classifier.fit(dataset.data, dataset.val_data)
    fitted = time.perf_counter()
    score = dataset.test_score(classifier)
    if current_rank() == 0:
        metric = 'micro-F1' if args.dataset == 'ppi' else 'accuracy'
        print(
            f'load {loaded - start:.1f} s, fit {fitted - loaded:.1f} s '
            f'({len(classifier.history)} epochs), predict {time.perf_counter() - fitted:.1f} s'
        )
        name, baseline = dataset.baseline()
        print(f'{args.dataset}, preset {args.preset}: test {metric} {score:.2%}')
        print(f'To compare, {name}: {baseline:.2%}')


if __name__ == '__main__':
    main()
