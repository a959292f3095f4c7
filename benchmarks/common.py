"""What the benchmark scripts share: arguments, result files, timing and memory."""

import argparse
import ctypes
import gc
import json
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.datasets import NamedGraph, load_named
from pyg_node2grids.estimators.problem import Problem
from pyg_node2grids.estimators.run import Run
from pyg_node2grids.estimators.settings import Settings
from pyg_node2grids.training.group import Group
from pyg_node2grids.training.loop import Trainer

RESULTS = Path(__file__).parent / 'results'
IMAGES = Path(__file__).parents[1] / 'docs' / 'images'
PLANETOID = ['cora', 'citeseer', 'pubmed']

load = cache(load_named)


def make_parser(doc: str | None, runs: int, datasets: Sequence[str] = ()) -> Any:
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument('--runs', type=int, default=runs, help=f'default: {runs}')
    parser.add_argument('--root', default=os.environ.get('NODE2GRIDS_DATA', 'data'))
    parser.add_argument('--device', default='cpu')
    parser.add_argument(
        '--out', type=Path, default=RESULTS, help='rows already in this folder are not run again'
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


class Results:
    """A file of one JSON row a measurement. A script that is started again skips those."""

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self.path, self.device = args.out / f'{name}.jsonl', args.device
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.rows = [json.loads(line) for line in lines]

    def where(self, **key: Any) -> list[dict[str, Any]]:
        key['device'] = self.device
        return [row for row in self.rows if all(row.get(k) == v for k, v in key.items())]

    def get(self, measure: Callable[..., dict[str, Any]], *args: Any, **key: Any) -> dict[str, Any]:
        """The row of `key`, which `measure(*args)` makes if it is missing."""
        if found := self.where(**key):
            return found[0]
        row = {**key, 'device': self.device, **measure(*args), 'env': environment(self.device)}
        with self.path.open('a') as file:
            file.write(json.dumps(row) + '\n')
        self.rows.append(row)
        return row


def run_classifier(
    task: NamedGraph,
    device: str,
    seed: int,
    settings: dict[str, Any],
    checkpoint: Path | None = None,
) -> dict[str, Any]:
    """Trains with validation labels alone, then reads the test labels once."""
    start = time.perf_counter()
    classifier = Node2GridsClassifier(seed=seed, device=device, progress=False, **settings)
    history = classifier.fit(task.data, task.val_data, checkpoint=checkpoint).history
    seconds = time.perf_counter() - start
    return {
        'val': round(100 * max(entry['val_score'] for entry in history), 2),
        'test': round(100 * task.test_score(classifier), 2),
        'epochs': len(history),
        'seconds': round(seconds, 3),
    }


def make_trainer(
    data: Any,
    device: str,
    preset: str,
    seed: int = 0,
    edit: Callable[[Problem], None] | None = None,
    **overrides: Any,
) -> Trainer:
    """The loop of `Node2GridsClassifier.fit`, so that an epoch can be timed without selection."""
    run = prepared_run(data, device, preset, **overrides)
    run.seed = seed
    if edit is not None:
        edit(run.problem)
    return run.next_trainer()


def prepared_run(data: Any, device: str, preset: str, **overrides: Any) -> Run:
    """All that `fit` does before it trains."""
    classifier = Node2GridsClassifier(preset, device=device, **overrides)
    return Run(classifier, data, None, Group(classifier.device, False))


def recipes_of(preset: str = 'default', **overrides: Any) -> list[dict[str, Any]]:
    """Part of a row's key, so that a changed preset is measured again."""
    options, plain = Node2GridsClassifier(preset, **overrides)._candidates, Settings().to_dict()
    return [
        {key: value for key, value in recipe.to_dict().items() if value != plain[key]}
        for recipes in options.values()
        for recipe in recipes
    ]


def paper_scores(args: Any, results: Results, name: str, **changes: Any) -> list[float]:
    """The test scores, one a seed, of the paper's preset with some settings changed."""
    settings = {'preset': f'paper/{name}', **changes}

    def run(seed: int) -> dict[str, Any]:
        return run_classifier(load(name, args.root), args.device, seed, settings)

    key = {'dataset': name, 'settings': recipes_of(**settings)}
    return [results.get(run, seed, **key, seed=seed)['test'] for seed in range(args.runs)]


def mean_std(values: Iterable[float]) -> str:
    values = list(values)
    spread = f' ± {statistics.stdev(values):.1f}' if len(values) > 1 else ''
    return f'{statistics.mean(values):.1f}{spread}'


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    for row in (header, ['---'] * len(header), *rows):
        print('| ' + ' | '.join(map(str, row)) + ' |', flush=True)


def anonymous_memory() -> int:
    """Resident bytes that no file backs."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def release_memory() -> None:
    """Hands freed memory back to the system, so that reusing it counts as working memory."""
    gc.collect()
    if platform.libc_ver()[0] == 'glibc':
        ctypes.CDLL('libc.so.6').malloc_trim(0)


def peak_memory(work: Callable[[], Any], device: str = 'cpu') -> float:
    """The most megabytes in use during `work`, less those before it. Polled on the CPU."""
    release_memory()
    if device.startswith('cuda'):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return round((torch.cuda.max_memory_allocated(device) - before) / 1e6, 1)

    readings, done = [anonymous_memory()], threading.Event()

    def poll() -> None:
        while not done.wait(0.002):
            readings.append(anonymous_memory())

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        work()
        readings.append(anonymous_memory())
    finally:
        done.set()
        thread.join()
    return round((max(readings) - readings[0]) / 1e6, 1)


def seconds_of(work: Callable[[], Any], device: str = 'cpu') -> float:
    module = torch.get_device_module(device)
    module.synchronize()
    start = time.perf_counter()
    work()
    module.synchronize()
    return time.perf_counter() - start


def spread(seconds: Sequence[float]) -> dict[str, float]:
    values = {'median': statistics.median(seconds), 'min': min(seconds), 'max': max(seconds)}
    return {name: float(f'{value:.4g}') for name, value in values.items()}


def side_by_side(
    works: dict[str, Callable[[], Any]], runs: int, device: str = 'cpu'
) -> dict[str, dict[str, float]]:
    """Times `works` in turns after a warm-up, and takes their peak memory in a pass of its own."""
    first = {name: round(seconds_of(work, device), 4) for name, work in works.items()}
    turns = [[seconds_of(work, device) for work in works.values()] for _ in range(runs)]
    return {
        name: {**spread(seconds), 'first': first[name], 'mb': peak_memory(work, device)}
        for (name, work), seconds in zip(works.items(), zip(*turns, strict=True), strict=True)
    }


def print_times(row: dict[str, Any]) -> None:
    """Prints each timed entry of a row, and its ratio to the first."""
    timed = {name: t for name, t in row.items() if isinstance(t, dict) and 'median' in t}
    base = next(iter(timed.values()))['median']
    print(f'\n{ {k: v for k, v in row.items() if k not in timed and k != "env"} }')
    for name, t in timed.items():
        rest = {k: v for k, v in t.items() if k not in ('median', 'min', 'max')}
        times = f'{t["median"]:.4g} s ({t["min"]:.4g} to {t["max"]:.4g})'
        print(f'  {name:<34}{times:<34}{t["median"] / base:8.2f}x  {rest}', flush=True)
