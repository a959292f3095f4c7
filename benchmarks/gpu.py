"""All GPU measurements on the stand-in, with one command: python benchmarks/gpu.py

`--device cpu --scale 0.001` tries the script without a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from common import Results, make_parser, print_times, side_by_side
from selection import against_peers
from stand_in import CLASSES, FEATURES, stand_in
from throughput import make_trainer, step
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_node2grids import select_neighbors
from pyg_node2grids.training.loop import infer

SIZES = {'conv_channels': 64, 'hidden_channels': 200, 'kernel_size': 2, 'inductive': False}


class Plain(nn.Module):
    """Gather, fuse and `Conv1d`, as one would first write it."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.attention = nn.Conv1d(FEATURES, 64, 2), nn.Parameter(torch.zeros(50, 15))
        self.lin1, self.lin2 = nn.Linear(64 * 15, 200), nn.Linear(200, CLASSES)

    def forward(self, x: Tensor, nodes: Tensor, table: Tensor) -> Tensor:
        grid = 0.5 * x[nodes, None] + 0.5 * x[table] * (table >= 0)[..., None]
        h = F.dropout(self.conv(grid.transpose(1, 2)).relu()) * (1 + self.attention.mean(0))
        return self.lin2(F.dropout(self.lin1(h.flatten(1)).relu()))


def plain_loop(data: Data, batch_size: int, mode: str | None = None) -> Callable[[], None]:
    model = Plain().to(data.x.device)
    optimizer = torch.optim.NAdam(model.parameters())
    forward = model if mode is None else torch.compile(model, mode=mode)
    table = select_neighbors(data.edge_index, 16, data.num_nodes)
    train = data.train_mask.nonzero().view(-1)

    def epoch() -> None:
        for nodes in train[torch.randperm(len(train), device=train.device)].split(batch_size):
            step(optimizer, forward(data.x, nodes, table[nodes]), data.y[nodes])

    return epoch


def epochs(data: Data, args: Any, batch_size: int, mode: str) -> dict[str, Any]:
    def ours(**options: Any) -> Callable[[], None]:
        options |= SIZES | {'batch_size': batch_size}
        return make_trainer(data, args.device, 'paper/amazon2m', **options).run_epoch

    works = {
        'classifier': ours(),
        'classifier, autocast': ours(autocast=True),
        'plain fp32': plain_loop(data, batch_size),
        f'plain, compiled ({mode})': plain_loop(data, batch_size, mode),
    }
    return side_by_side(works, args.runs, args.device)


def small_batches(data: Data, args: Any) -> dict[str, Any]:
    few = data.clone()
    few.train_mask[few.train_mask.nonzero()[1500:]] = False
    return epochs(few, args, 15, 'reduce-overhead')


def inference(data: Data, args: Any) -> dict[str, Any]:
    trainer = make_trainer(data, args.device, 'paper/amazon2m', **SIZES)
    nodes = torch.arange(data.num_nodes, device=args.device)
    table = select_neighbors(data.edge_index, 16, data.num_nodes)
    feed, copy = trainer.problem.train.feed, torch.empty_like(data.x)
    works = {
        'every node': lambda: sum(1 for _ in infer(trainer.model, feed, nodes, table)),
        # Reading 17 rows a node moves the bytes of 8.5 copies of x.
        'bandwidth floor': lambda: (
            [copy.copy_(data.x) for _ in range(8)],
            copy[: len(copy) // 2].copy_(data.x[: len(copy) // 2]),
        ),
    }
    return side_by_side(works, args.runs, args.device)


def main() -> None:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    parser.set_defaults(device='cuda')
    args = parser.parse_args()
    data, results = stand_in(args.scale).to(args.device), Results(args, 'gpu')
    jobs = {
        'selection': against_peers,
        'epoch': lambda data, args: epochs(data, args, 80_000, 'default'),
        'inference': inference,
        'batches of 15': small_batches,
    }
    for name, job in jobs.items():
        print_times(results.get(job, data, args, work=name, scale=args.scale))


if __name__ == '__main__':
    main()
