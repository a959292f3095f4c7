"""What the benchmarks share: arguments, result files, and every use of an internal name."""

import argparse
import hashlib
import json
import math
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_node2grids import Node2GridsClassifier, compiled, devices
from pyg_node2grids.datasets import NamedGraph, load_named
from pyg_node2grids.estimators.preparation import prepare, read_training
from pyg_node2grids.estimators.run import Run
from pyg_node2grids.estimators.settings import Settings, storable
from pyg_node2grids.features import as_features
from pyg_node2grids.features.statistics import column_statistics, digest
from pyg_node2grids.graph import read_graph, read_split
from pyg_node2grids.nn import noise
from pyg_node2grids.tasks import classification
from pyg_node2grids.training.batcher import infer
from pyg_node2grids.training.group import Group

Row = dict[str, Any]

REPO = Path(__file__).parents[1]
RESULTS = REPO / 'benchmarks' / 'results'
IMAGES = REPO / 'docs' / 'images'
ALL_CODE = ('pyg_node2grids/**/*.py', 'pyg_node2grids/**/*.json', 'benchmarks/**/*.py')
PLANETOID = ['cora', 'citeseer', 'pubmed']
PAPER_NET = "net='paper'"
NETS: dict[str, dict[str, Any]] = {'default': {}, PAPER_NET: {'net': 'paper'}}

load = cache(load_named)


def make_parser(
    doc: str | None, runs: int, datasets: Sequence[str] = ()
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument('--runs', type=int, default=runs, help=f'default: {runs}')
    parser.add_argument('--root', default=os.environ.get('NODE2GRIDS_DATA', 'data'))
    parser.add_argument('--device', default='cpu')
    parser.add_argument(
        '--out', type=Path, default=RESULTS, help='rows of the same code in it are not run again'
    )
    if datasets:
        parser.add_argument('--datasets', nargs='+', default=list(datasets))
    return parser


@cache
def environment(device: str) -> dict[str, Any]:
    cpuinfo = Path('/proc/cpuinfo')
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(': ')[1] for line in lines if line.startswith('model name')]
    return {
        'cpu': names[0] if names else platform.processor(),
        'threads': torch.get_num_threads(),
        'gpu': torch.cuda.get_device_name(device) if device.startswith('cuda') else None,
        **{name: metadata.version(name) for name in ('torch', 'torch_geometric', 'numba')},
    }


def digest_of(*patterns: str) -> str:
    """Returns a hash of the repository's files that match `patterns`."""
    paths = sorted({path for pattern in patterns for path in REPO.glob(pattern)})
    return hashlib.sha256(b''.join(path.read_bytes() for path in paths)).hexdigest()[:12]


def current_commit() -> str | None:
    """Returns the commit, with a '+' if code has changed since, or `None` outside a clone."""
    git = partial(subprocess.run, cwd=REPO, capture_output=True, text=True)
    commit = git(['git', 'rev-parse', '--short', 'HEAD']).stdout.strip()
    changes = git(['git', 'status', '--porcelain', *(f':(glob){each}' for each in ALL_CODE)]).stdout
    return (f'{commit}+' if changes else commit) or None


class Results:
    """A file of one JSON row a measurement, each with its commit and a hash of its code.

    A job that is started again skips the rows of today's code, and replaces those of other code.
    """

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self.path, self.device = args.out / f'{name}.jsonl', args.device
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.commit, self.code = current_commit(), digest_of(*ALL_CODE)

    def _read(self) -> list[Row]:
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def get(
        self, measure: Callable[..., Row], *args: Any, code: str | None = None, **key: Any
    ) -> Row:
        """Returns the row of `key`, which `measure(*args)` makes if it is missing or outdated.

        Args:
            code: The `digest_of` a peer's files. (default: that of the package and the benchmarks)
        """
        key |= {'device': self.device, 'code': code or self.code}
        for row in self._read():
            if key.items() <= row.items():
                return row
        row = key | measure(*args) | {'commit': self.commit, 'env': environment(self.device)}
        same_job = {name: key[name] for name in key.keys() - {'settings', 'code'}}
        kept = [
            old
            for old in self._read()
            if old.get('code') == key['code'] or not same_job.items() <= old.items()
        ]
        partial_file = self.path.with_suffix(f'.{os.getpid()}.tmp')
        partial_file.write_text(''.join(f'{json.dumps(each)}\n' for each in [*kept, row]))
        partial_file.replace(self.path)
        return row

    def repeat(
        self, measure: Callable[..., Row], *args: Any, runs: int, by: str = 'seed', **key: Any
    ) -> list[Row]:
        """The row of `measure(*args, i)` for each `i` under `runs`, which is stored as `by`."""
        return [self.get(measure, *args, i, **key, **{by: i}) for i in range(runs)]


def mean_std(values: Iterable[float]) -> str:
    values = list(values)
    spread = f' ± {statistics.stdev(values):.1f}' if len(values) > 1 else ''
    return f'{statistics.mean(values):.1f}{spread}'


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ['---'] * len(header), *rows):
        print('| ' + ' | '.join(map(str, row)) + ' |', flush=True)


def make_classifier(device: str, seed: int = 0, **settings: Any) -> Node2GridsClassifier:
    return Node2GridsClassifier(seed=seed, device=device, progress=False, **settings)


def exactly(epochs: int) -> dict[str, Any]:
    """The settings for one net that goes through the training nodes at most so many times."""
    return {'epochs': epochs, 'epoch_steps': 1, 'try_without_edges': False}


def run_classifier(
    task: NamedGraph,
    device: str,
    seed: int,
    settings: dict[str, Any],
    checkpoint: Path | None = None,
) -> Row:
    """Trains with validation labels alone, then reads the test labels once."""
    start = time.perf_counter()
    classifier = make_classifier(device, seed, **settings)
    history = classifier.fit(task.data, task.val_data, checkpoint=checkpoint).history
    seconds = time.perf_counter() - start
    return {
        'val': round(100 * max(entry['val_score'] for entry in history), 2),
        'test': round(100 * task.test_score(classifier), 2),
        'epochs': len(history),
        'seconds': round(seconds, 3),
    }


def paper_scores(
    args: argparse.Namespace, results: Results, name: str, **changes: Any
) -> list[float]:
    """The test scores, one a seed, of the paper's preset with some settings changed."""
    settings = {'preset': f'paper/{name}', **changes}

    def run(seed: int) -> Row:
        return run_classifier(load(name, args.root), args.device, seed, settings)

    rows = results.repeat(run, runs=args.runs, dataset=name, settings=recipes_of(**settings))
    return [row['test'] for row in rows]


# All that follows reaches into the package.

dropout = noise.dropout


def recipes_of(preset: str = 'default', **overrides: Any) -> list[dict[str, Any]]:
    """Returns all that a call may train with, as part of a row's key."""
    candidates = Node2GridsClassifier(preset, **overrides)._call.candidates
    plain = vars(Settings())
    return [
        {key: value for key, value in storable(vars(recipe)).items() if value != plain[key]}
        for recipes in candidates.values()
        for recipe in recipes
    ]


def prepared_run(data: Data | HeteroData, device: str, **settings: Any) -> Run:
    """All that `fit` does before it trains."""
    classifier = make_classifier(device, **settings)
    group, work_dir = Group(classifier.device, True), settings.get('work_dir')
    split = read_training(classifier._call.lead, data, None, None, None, classification)
    return prepare(classifier._call, split, classifier.device, group, work_dir=work_dir)


class Loop:
    """The loop of `fit` for its first net, so that an epoch can be timed without selection."""

    def __init__(self, data: Data, device: str, **settings: Any) -> None:
        self._trainer = prepared_run(data, device, **settings).next_trainer()

    def run_epoch(self) -> None:
        self._trainer.run_epoch()

    def logits(self, positions: Tensor) -> Tensor:
        """Of the training nodes at `positions`."""
        step = self._trainer.step
        return infer(step.model, step.batcher, positions)

    def paths(self) -> dict[str, Any]:
        """What ran, as seen in one more pass."""
        trainer = self._trainer
        x = trainer.step.batcher.x
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as record:
            self.logits(torch.arange(16))
        return {
            'x': f'{x.dtype} on {x.device}',
            'kernel': any(event.name == 'pyg_node2grids::gather_conv' for event in record.events()),
            'graph': all(getattr(f, 'replay', None) for f in (trainer.accumulate, trainer.update)),
        }


def learned_attention(
    data: Data, device: str, seed: int, reorder: Callable[[Tensor, Tensor], Tensor], **settings: Any
) -> Tensor:
    """The attention of the best epoch, `[heads, k]`, on the slots `reorder(centers, slots)`."""
    run = prepared_run(data, device, **settings)
    run.seed = seed
    for grids in (run.train.grids, run.val.grids):
        grids.slots.copy_(reorder(grids.centers, grids.slots))
    trainer = run.next_trainer()
    while not trainer.is_done:
        trainer.run_epoch()
    return trainer.best['attention']


def check_input(data: Data) -> None:
    """The checks, the statistics and the hash of a `fit`."""
    read_split(read_graph(data), None, 0, classification)
    column_statistics(as_features(data.x))
    digest(as_features(data.x))


def turn_off_compiled_loops() -> None:
    compiled.MIN_ELEMENTS = math.inf


def fallbacks() -> dict[Any, str]:
    """The cause, for each fast path that was given up in this process."""
    return devices.fallbacks
