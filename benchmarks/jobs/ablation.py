"""Table VI: the paper's presets with and without the second hop, fusion and attention."""

from argparse import ArgumentParser, Namespace
from itertools import product

from common import PLANETOID, Results, make_parser, mean_std, paper_scores, print_table

OFF = {'second_hop': False, 'theta': 0.0, 'heads': 0}


def arguments() -> ArgumentParser:
    return make_parser(__doc__, runs=5, datasets=PLANETOID)


def main(args: Namespace) -> None:
    results = Results(args, 'ablation')
    table = []
    for used in product([False, True], repeat=3):
        changes = {key: OFF[key] for key, on in zip(OFF, used, strict=True) if not on}
        scores = [mean_std(paper_scores(args, results, name, **changes)) for name in args.datasets]
        table.append(['yes' if on else 'no' for on in used] + scores)
    print_table(['second hop', 'fusion', 'attention', *args.datasets], table)
