"""All GPU measurements on the stand-in, with one command: python benchmarks/gpu.py

It prints which paths ran, and fails if one fell back to its plain form. `first` is the time of the
first call, which compiles kernels and captures graphs, and `mb` the working memory.
`--device cpu --scale 0.001` tries the script without a GPU.
"""

import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import Loop, Results, Row, exactly, fallbacks, make_classifier, make_parser
from jobs.selection import against_peers
from peers.mini_batch import sign, step
from stand_in import CLASSES, FEATURES, stand_in
from timing import print_times, seconds_and_mb, seconds_of, side_by_side
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_node2grids import select_neighbors

PRESET = 'paper/amazon2m'
FIT_EPOCHS, FIT_BATCH = 5, 4096
SIZES = {'conv_channels': 64, 'hidden_channels': 200, 'kernel_size': 2, 'inductive': False}


class Plain(nn.Module):
    """Gather, fuse and `Conv1d`, as one would first write it."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.attention = nn.Conv1d(FEATURES, 64, 2), nn.Parameter(torch.zeros(50, 15))
        self.lin1, self.lin2 = nn.Linear(64 * 15, 200), nn.Linear(200, CLASSES)

    def forward(self, x: Tensor, nodes: Tensor, table: Tensor) -> Tensor:
        grid = 0.5 * x[nodes, None] + 0.5 * x[table] * (table >= 0)[..., None]
        h = F.dropout(self.conv(grid.transpose(1, 2)).relu(), 0.5, self.training)
        h = self.lin1((h * (1 + self.attention.mean(0))).flatten(1))
        return self.lin2(F.dropout(h.relu(), 0.5, self.training))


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


def epochs(data: Data, args: Namespace, batch_size: int, mode: str) -> Row:
    make_loop = partial(Loop, data, args.device, preset=PRESET, batch_size=batch_size, **SIZES)
    made: list[Loop] = []
    set_up = seconds_of(lambda: made.append(make_loop()), args.device)
    loop = made[0]
    # A graph keeps its memory, so only the first epoch shows it.
    first, mb = seconds_and_mb(loop.run_epoch, args.device)
    works = {
        'fit': loop.run_epoch,
        'fit, float32': make_loop(autocast=False).run_epoch,
        'plain': plain_loop(data, batch_size),
        f'plain, compiled ({mode})': plain_loop(data, batch_size, mode),
    }
    row = side_by_side(works, args.runs, args.device)
    row['fit'] |= {'first': round(first, 4), 'mb': mb, 'set_up': round(set_up, 2)}
    return row | {'paths': loop.paths()}


def small_batches(data: Data, args: Namespace) -> Row:
    few = data.clone()
    few.train_mask[few.train_mask.nonzero()[1500:]] = False
    return epochs(few, args, 15, 'reduce-overhead')


def inference(data: Data, args: Namespace) -> Row:
    data = data.clone().update({'train_mask': torch.ones_like(data.train_mask)})
    loop = Loop(data, args.device, preset=PRESET, **SIZES)
    nodes = torch.arange(len(data.y), device=args.device)
    table = select_neighbors(data.edge_index, 16, len(data.y))
    plain = Plain().to(args.device)
    works = {
        'predict': lambda: loop.logits(nodes),
        'plain': torch.no_grad()(
            lambda: [plain.eval()(data.x, part, table[part]) for part in nodes.split(80_000)]
        ),
    }
    if args.release:
        works['release 0.1.0'] = released_inference(args.release, data, nodes, table)
    return side_by_side(works, args.runs, args.device)


def released_inference(folder: Path, data: Data, nodes: Tensor, table: Tensor) -> Callable[[], int]:
    spec = importlib.util.spec_from_file_location('old', folder / 'pyg_node2grids/__init__.py')
    sys.modules['old'] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    old = package.training
    settings = old.settings.Settings.from_preset(PRESET, **SIZES)
    feed = old.problem.build_problem(data, None, settings, data.x.device).train.feed
    model = settings.net(FEATURES, CLASSES).to(data.x.device)
    return lambda: sum(1 for _ in old.loop.infer(model, feed, nodes, table))


def whole_fit(data: Data, args: Namespace) -> Row:
    """Preparation and the same number of epochs, each way in batches of 4,096."""
    options = exactly(FIT_EPOCHS) | {'batch_size': FIT_BATCH}

    def with_sign() -> None:
        work = sign(data, args.device, FIT_BATCH)
        for _ in range(FIT_EPOCHS):
            work.train()

    works = {
        'default': lambda: make_classifier(args.device, **options).fit(data),
        'SIGN(3) and an MLP': with_sign,
    }
    loop = Loop(data, args.device, batch_size=FIT_BATCH)
    loop.run_epoch()
    paths = loop.paths()
    del loop
    return side_by_side(works, args.runs, args.device) | {'paths': paths}


def without_fallback(job: Callable[..., Row], data: Data, args: Namespace) -> Row:
    row = job(data, args)
    if fallbacks() or (args.device != 'cpu' and not all(row.get('paths', {}).values())):
        sys.exit(f'A fast path did not run: {fallbacks() or row["paths"]}')
    return row


def main() -> None:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    parser.add_argument('--release', type=Path, help='a checkout of release 0.1.0 to compare with')
    parser.set_defaults(device='cuda')
    args = parser.parse_args()
    data = stand_in(args.scale).to(args.device)
    results = Results(args, 'gpu')
    jobs = {
        'selection': against_peers,
        'epoch': partial(epochs, batch_size=80_000, mode='default'),
        'inference': inference,
        'batches of 15': small_batches,
        'fit': whole_fit,
    }
    for name, job in jobs.items():
        print_times(results.get(without_fallback, job, data, args, work=name, scale=args.scale))


if __name__ == '__main__':
    main()
