"""Fig. 5: the paper's presets over k and theta. It describes; no preset is chosen from it."""

import statistics
from argparse import ArgumentParser, Namespace

from common import IMAGES, PLANETOID, Results, make_parser, paper_scores, print_table
from matplotlib import pyplot

KS = (4, 12, 24)
THETAS = (0.0, 0.4, 0.7)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3, datasets=PLANETOID)
    parser.add_argument('--image', default=IMAGES / 'sweep.png')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'sweep')
    count = len(args.datasets)
    figure, (axes,) = pyplot.subplots(
        1, count, figsize=(3.6 * count, 3.4), layout='constrained', squeeze=False
    )
    for name, ax in zip(args.datasets, axes, strict=True):
        table = []
        for theta in THETAS:
            scores = [paper_scores(args, results, name, k=k, theta=theta) for k in KS]
            means = [statistics.mean(values) for values in scores]
            spreads = [statistics.pstdev(values) for values in scores]
            ax.errorbar(KS, means, spreads, marker='o', markersize=4, label=f'theta = {theta}')
            table.append([theta, *(f'{mean:.1f}' for mean in means)])
        ax.set(title=name, xlabel='k', xticks=KS)
        print_table([name, *KS], table)
    axes[0].set_ylabel(f'test accuracy (%), {args.runs} seeds')
    figure.legend(*axes[0].get_legend_handles_labels(), loc='outside lower center', ncols=3)
    figure.savefig(args.image, dpi=110)
