"""Training nodes a second on the stand-in, against GraphSAGE with sampling and against SIGN.

Times are seconds for a million training nodes, without the one-off preparation.
`NeighborLoader` needs torch_sparse or pyg-lib.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from common import Results, make_parser, make_trainer, print_times, seconds_of, side_by_side
from stand_in import CLASSES, FEATURES, stand_in
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import MLP, GraphSAGE
from torch_geometric.transforms import SIGN

BATCH = 1024
Work = tuple[Callable[[], Any], int]  # A call, and the nodes that it trains on.


def node2grids(data: Data, device: str, preset: str) -> Work:
    trainer = make_trainer(data, device, preset, batch_size=BATCH, inductive=False)
    return trainer.run_epoch, trainer.num_labelled


def step(optimizer: torch.optim.Optimizer, logits: torch.Tensor, y: torch.Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(logits, y).backward()
    optimizer.step()


def graph_sage(data: Data, device: str) -> Work:
    loader = NeighborLoader(data, [15, 10, 5], data.train_mask, batch_size=BATCH, shuffle=True)
    model = GraphSAGE(FEATURES, 256, 3, CLASSES, dropout=0.5).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def batches() -> Any:
        while True:
            yield from (batch for batch in loader if batch.batch_size == BATCH)

    def train(stream: Any) -> None:
        batch = next(stream).to(device)
        step(optimizer, model(batch.x, batch.edge_index)[:BATCH], batch.y[:BATCH])

    stream = batches()
    return lambda: train(stream), BATCH


def sign(data: Data, device: str, batch_size: int = BATCH) -> Work:
    hops, ids = SIGN(3)(data), data.train_mask.nonzero().view(-1)
    x = torch.cat([hops[key][ids] for key in ('x', 'x1', 'x2', 'x3')], dim=1).to(device)
    y = data.y[ids].to(device)
    model = MLP([4 * FEATURES, 256, 256, CLASSES], dropout=0.5, norm=None).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        for rows in torch.randperm(len(x), device=device).split(batch_size):
            step(optimizer, model(x[rows]), y[rows])

    return train, len(x)


def compare(args: Any) -> dict[str, Any]:
    data, works, prepared = stand_in(args.scale), {}, {}
    makers = {
        'Node2Grids, default': lambda: node2grids(data, args.device, 'default'),
        'Node2Grids, default/v1': lambda: node2grids(data, args.device, 'default/v1'),
        'SIGN(3) and an MLP': lambda: sign(data, args.device),
        'GraphSAGE': lambda: graph_sage(data, args.device),
    }
    for name, make in makers.items():
        prepared[name] = seconds_of(lambda: works.update({name: make()}), args.device)  # noqa: B023
    row = side_by_side({name: work for name, (work, _) in works.items()}, args.runs, args.device)
    for name, (_, nodes) in works.items():
        row[name] |= {
            key: round(row[name][key] * 1e6 / nodes, 2) for key in ('median', 'min', 'max')
        }
        row[name]['prepare'] = round(prepared[name], 1)
    return row


def main() -> None:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--scale', type=float, default=0.1, help="of Amazon2M's size")
    args = parser.parse_args()
    print_times(Results(args, 'throughput').get(compare, args, scale=args.scale))


if __name__ == '__main__':
    main()
