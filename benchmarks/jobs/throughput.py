"""Training nodes a second on the stand-in, against GraphSAGE with sampling and against SIGN.

Times are seconds for a million training nodes, without the one-off preparation.
`NeighborLoader` needs torch_sparse or pyg-lib.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from common import NETS, Loop, Results, Row, make_parser
from peers.mini_batch import Work, graph_sage, sign
from stand_in import stand_in
from timing import print_times, seconds_of, side_by_side
from torch_geometric.data import Data

BATCH = 1024


def node2grids(data: Data, device: str, batch_size: int, **settings: Any) -> Work:
    loop = Loop(data, device, batch_size=batch_size, epoch_steps=1, **settings)
    return Work(loop.run_epoch, int(data.train_mask.sum()))


def prepared(make: Callable[..., Work], data: Data, device: str) -> tuple[Work, float]:
    """The work, and the seconds that it took to prepare."""
    made: list[Work] = []
    seconds = seconds_of(lambda: made.append(make(data, device, BATCH)), device)
    return made[0], seconds


def compare(args: Namespace) -> Row:
    data = stand_in(args.scale)
    if data.train_mask.sum() < BATCH:
        raise SystemExit(f'The training nodes do not fill a batch of {BATCH}: raise --scale')
    makers = {f'Node2Grids, {name}': partial(node2grids, **net) for name, net in NETS.items()}
    makers |= {'SIGN(3) and an MLP': sign, 'GraphSAGE': graph_sage}
    made = {name: prepared(make, data, args.device) for name, make in makers.items()}
    works = {name: work.train for name, (work, _) in made.items()}
    row = side_by_side(works, args.runs, args.device)
    for name, (work, seconds) in made.items():
        for key in ('median', 'min', 'max'):
            row[name][key] = round(row[name][key] * 1e6 / work.num_nodes, 2)
        row[name]['prepare'] = round(seconds, 1)
    return row


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=3)
    parser.add_argument('--scale', type=float, default=0.1, help="of Amazon2M's size")
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'throughput')
    print_times(results.get(compare, args, scale=args.scale))
