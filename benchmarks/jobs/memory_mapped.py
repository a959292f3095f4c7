"""An epoch on a feature file of 8 GB, memory-mapped and then loaded."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import torch
from common import Results, Row, exactly, make_classifier, make_parser
from timing import anonymous_mb, seconds_and_mb

from pyg_node2grids.datasets import simulated_graph

WIDTH = 1000


def write_features(path: Path, num_nodes: int) -> None:
    file = np.lib.format.open_memmap(path, 'w+', np.float32, (num_nodes, WIDTH))
    block = torch.randn(10_000, WIDTH).numpy()
    for start in range(0, num_nodes, len(block)):
        file[start : start + len(block)] = block[: num_nodes - start]
    file.flush()


def evict(path: Path) -> None:
    """Drops the file from the page cache, so that the run starts by reading the disk."""
    with path.open('rb') as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(args: Namespace) -> Row:
    num_nodes = round(args.gigabytes * 1e9 / (4 * WIDTH))
    data = simulated_graph(num_nodes, num_features=5, num_train=num_nodes // 10)
    path = Path(args.root, 'benchmark_features.npy')
    path.parent.mkdir(parents=True, exist_ok=True)
    clf = make_classifier(args.device, **exactly(1))
    clf.fit(simulated_graph(200_000, num_features=5))  # Loads numba.
    row: Row = {'training_nodes': num_nodes // 10}
    try:
        write_features(path, num_nodes)
        evict(path)
        for name, mode in {'mapped, cold': 'r', 'mapped, cached': 'r', 'in memory': None}.items():
            data.x = np.load(path, mmap_mode=mode)
            before = anonymous_mb()
            seconds, extra = seconds_and_mb(lambda: clf.fit(data))
            row[name] = {'seconds': round(seconds, 1), 'anonymous_mb': round(before + extra)}
    finally:
        path.unlink(missing_ok=True)
    return row


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('--gigabytes', type=float, default=8.0)
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'memory_mapped')
    for run in range(args.runs):
        print(results.get(measure, args, gigabytes=args.gigabytes, run=run))
