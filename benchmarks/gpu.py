"""All GPU measurements on the stand-in, with one command: python benchmarks/gpu.py

It prints which paths ran, and fails if one fell back to its plain form. `first` is the time of the
first call, which compiles kernels and captures graphs, and `mb` the working memory.
`--device cpu --scale 0.001` tries the script without a GPU.
"""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import (
    Results,
    make_parser,
    make_trainer,
    peak_memory,
    print_times,
    seconds_of,
    side_by_side,
)
from selection import against_peers
from stand_in import CLASSES, FEATURES, stand_in
from throughput import sign, step
from torch import Tensor, nn
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier, devices, select_neighbors
from pyg_node2grids.training.batcher import infer
from pyg_node2grids.training.loop import Trainer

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


def paths_of(trainer: Trainer) -> dict[str, Any]:
    """What ran, as seen in one more pass."""
    batcher, model = trainer.step.batcher, trainer.step.model
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as record:
        infer(model, batcher, torch.arange(16))
    return {
        'x': f'{batcher.source.dtype} on {batcher.source.device}',
        'kernel': any(event.name == 'pyg_node2grids::gather_conv' for event in record.events()),
        'graph': all(getattr(f, 'replay', None) for f in (trainer.accumulate, trainer.update)),
    }


def epochs(data: Data, args: Any, batch_size: int, mode: str) -> dict[str, Any]:
    made, options = [], SIZES | {'batch_size': batch_size}
    set_up = seconds_of(
        lambda: made.append(make_trainer(data, args.device, PRESET, **options)), args.device
    )
    # A graph keeps its memory, so only the first epoch shows it.
    first = []
    mb = peak_memory(lambda: first.append(seconds_of(made[0].run_epoch, args.device)), args.device)
    works = {
        'fit': made[0].run_epoch,
        'fit, float32': make_trainer(
            data, args.device, PRESET, autocast=False, **options
        ).run_epoch,
        'plain': plain_loop(data, batch_size),
        f'plain, compiled ({mode})': plain_loop(data, batch_size, mode),
    }
    row = side_by_side(works, args.runs, args.device)
    row['fit'] |= {'first': round(first[0], 4), 'mb': mb, 'set_up': round(set_up, 2)}
    return row | {'paths': paths_of(made[0])}


def small_batches(data: Data, args: Any) -> dict[str, Any]:
    few = data.clone()
    few.train_mask[few.train_mask.nonzero()[1500:]] = False
    return epochs(few, args, 15, 'reduce-overhead')


def inference(data: Data, args: Any) -> dict[str, Any]:
    data = data.clone().update({'train_mask': torch.ones_like(data.train_mask)})
    trained, nodes = (
        make_trainer(data, args.device, PRESET, **SIZES).step,
        torch.arange(len(data.y)),
    )
    table, plain = select_neighbors(data.edge_index, 16, len(data.y)), Plain().to(args.device)
    nodes = nodes.to(args.device)
    works = {
        'predict': lambda: infer(trained.model, trained.batcher, nodes),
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


def whole_fit(data: Data, args: Any) -> dict[str, Any]:
    """Preparation and the same number of epochs, each way in batches of 4,096."""
    options = {'device': args.device, 'epochs': FIT_EPOCHS, 'batch_size': FIT_BATCH}

    def with_sign() -> None:
        train, _ = sign(data, args.device, FIT_BATCH)
        for _ in range(FIT_EPOCHS):
            train()

    works = {
        'default': lambda: Node2GridsClassifier(seed=0, progress=False, **options).fit(data),
        'SIGN(3) and an MLP': with_sign,
    }
    trainer = make_trainer(data, args.device, 'default', batch_size=FIT_BATCH)
    trainer.run_epoch()
    paths = paths_of(trainer)
    del trainer
    return side_by_side(works, args.runs, args.device) | {'paths': paths}


def without_fallback(job: Callable[..., dict[str, Any]], data: Data, args: Any) -> dict[str, Any]:
    row = job(data, args)
    if devices.fallbacks or (args.device != 'cpu' and not all(row.get('paths', {}).values())):
        sys.exit(f'A fast path did not run: {devices.fallbacks or row["paths"]}')
    return row


def main() -> None:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('--scale', type=float, default=1.0, help="of Amazon2M's size")
    parser.add_argument('--release', type=Path, help='a checkout of release 0.1.0 to compare with')
    parser.set_defaults(device='cuda')
    args = parser.parse_args()
    data, results = stand_in(args.scale).to(args.device), Results(args, 'gpu')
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
