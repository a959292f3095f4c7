"""Fig. 6: the attention that Cora's eight slots learn, in three orders (kernel 1, theta 0)."""

from argparse import ArgumentParser, Namespace
from functools import partial

import torch
from common import (
    IMAGES,
    Results,
    Row,
    learned_attention,
    load,
    make_parser,
    print_table,
    recipes_of,
)
from matplotlib import pyplot
from torch import Tensor

ORDERS = ('by falling degree', 'reversed', 'centre in the first three')
PRESET = 'paper/cora'
SETTINGS = {'preset': PRESET, 'k': 8, 'theta': 0.0, 'kernel_size': 1}


def reorder(order: str, nodes: Tensor, neighbors: Tensor) -> Tensor:
    if order == 'reversed':
        return neighbors.flip(1)
    if order == 'centre in the first three':
        return torch.cat([nodes[:, None].expand(-1, 3), neighbors[:, :-3]], dim=1)
    return neighbors.clone()


def run(args: Namespace, order: str, seed: int) -> Row:
    data = load('cora', args.root).data
    attention = learned_attention(data, args.device, seed, partial(reorder, order), **SETTINGS)
    return {'attention': [round(value, 4) for value in attention.mean(0).tolist()]}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=10)
    parser.add_argument('--image', default=IMAGES / 'attention.png')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'attention')
    table = []
    figure, axes = pyplot.subplots(1, 3, figsize=(10, 2.8), layout='constrained', sharey=True)
    for order, ax in zip(ORDERS, axes, strict=True):
        key = {'settings': recipes_of(PRESET), 'order': order}
        rows = results.repeat(run, args, order, runs=args.runs, **key)
        values = torch.tensor([row['attention'] for row in rows])
        ax.bar(range(8), values.mean(0), yerr=values.std(0, correction=0), color='#0072b2')
        ax.axhline(0, color='black', linewidth=0.8)
        ax.set(title=order, xlabel='slot', xticks=range(8))
        table.append([order, *(f'{value:.3f}' for value in values.mean(0))])
    axes[0].set_ylabel(f'mean of the heads, {args.runs} seeds')
    figure.savefig(args.image, dpi=110)
    print_table(['order', *range(8)], table)
