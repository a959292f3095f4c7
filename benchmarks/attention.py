"""Fig. 6: the attention that Cora's eight slots learn, in three orders (kernel 1, theta 0)."""

from typing import Any

import torch
from common import IMAGES, Results, load, make_parser, make_trainer, print_table, recipes_of
from matplotlib import pyplot
from torch import Tensor

from pyg_node2grids.estimators.problem import Problem

ORDERS = ('by falling degree', 'reversed', 'centre in the first three')


def reorder(order: str, nodes: Tensor, neighbors: Tensor) -> Tensor:
    if order == 'reversed':
        return neighbors.flip(1)
    if order == 'centre in the first three':
        return torch.cat([nodes[:, None].expand(-1, 3), neighbors[:, :-3]], dim=1)
    return neighbors.clone()


def run(args: Any, order: str, seed: int) -> dict[str, Any]:
    def edit(problem: Problem) -> None:
        for part in (problem.train, problem.val):
            part.slots.copy_(reorder(order, part.nodes, part.slots))

    data, changes = load('cora', args.root).data, {'k': 8, 'theta': 0.0, 'kernel_size': 1}
    trainer = make_trainer(data, args.device, 'paper/cora', seed, edit, **changes)
    while not trainer.is_done:
        trainer.run_epoch()
    return {'attention': [round(a, 4) for a in trainer.best['attention'].mean(0).tolist()]}


def main() -> None:
    parser = make_parser(__doc__, runs=10)
    parser.add_argument('--image', default=IMAGES / 'attention.png')
    args = parser.parse_args()
    results, table, key = Results(args, 'attention'), [], {'settings': recipes_of('paper/cora')}
    figure, axes = pyplot.subplots(1, 3, figsize=(10, 2.8), layout='constrained', sharey=True)
    for order, ax in zip(ORDERS, axes, strict=True):
        rows = [
            results.get(run, args, order, s, **key, order=order, seed=s) for s in range(args.runs)
        ]
        values = torch.tensor([row['attention'] for row in rows])
        ax.bar(range(8), values.mean(0), yerr=values.std(0, correction=0), color='#0072b2')
        ax.axhline(0, color='black', linewidth=0.8)
        ax.set(title=order, xlabel='slot', xticks=range(8))
        table.append([order, *(f'{value:.3f}' for value in values.mean(0))])
    axes[0].set_ylabel(f'mean of the heads, {args.runs} seeds')
    figure.savefig(args.image, dpi=110)
    print_table(['order', *range(8)], table)


if __name__ == '__main__':
    main()
