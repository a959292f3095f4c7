"""Seconds and memory of `default` on a random graph of papers100M's shape, which lies in files.

The degrees are skewed, the int32 edges are unsorted and go both ways, the features are float16, and
the labels are random. Memory is the peak of anonymous memory, above the level before the call. The
graph is written to FOLDER once. Run one way a process.
"""

import ctypes
import os
import shutil
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from common import Results, Row, exactly, make_classifier, make_parser, prepared_run
from timing import seconds_and_mb, seconds_of
from torch_geometric.data import Data
from torch_geometric.transforms import SIGN

NODES, PAIRS, FEATURES, CLASSES = 111_059_956, 1_615_685_872, 128, 172
SHARES = {'train_mask': 0.011, 'val_mask': 0.0011, 'test_mask': 0.002}
PART = 2**22
EVICTION_SECONDS = 3
MADV_PAGEOUT = 21  # This advice reclaims the pages of a mapping, and loses no data.


def write_graph(folder: Path, share: float) -> None:
    rng, num_nodes, pairs = np.random.default_rng(0), round(NODES * share), round(PAIRS * share)
    folder.mkdir(parents=True, exist_ok=True)
    ids = rng.permutation(num_nodes).astype(np.int32)
    edges = np.lib.format.open_memmap(folder / 'edges.npy', 'w+', np.int32, (2, 2 * pairs))
    for start in range(0, pairs, PART):
        size = min(PART, pairs - start)
        ends = ids[(rng.random((2, size)) ** 2 * num_nodes).astype(np.int32)]
        edges[:, start : start + size] = ends
        edges[:, pairs + start : pairs + start + size] = ends[::-1]
    x = np.lib.format.open_memmap(folder / 'x.npy', 'w+', np.float16, (num_nodes, FEATURES))
    block = rng.normal(size=(100_003, FEATURES)).astype(np.float16)
    for start in range(0, num_nodes, len(block)):
        x[start : start + len(block)] = block[: num_nodes - start]
    edges.flush()
    x.flush()
    np.save(folder / 'y.npy', rng.integers(CLASSES, size=num_nodes, dtype=np.int16))


def mapped_graph(folder: Path, share: float) -> Data:
    folder = folder / f'graph-{share}'
    if not (folder / 'y.npy').exists():
        write_graph(folder, share)
    x, edges = (np.load(folder / name, mmap_mode='r') for name in ('x.npy', 'edges.npy'))
    data = Data(x=x, edge_index=edges, y=torch.from_numpy(np.load(folder / 'y.npy')).long())
    draws, start = torch.rand(len(x), generator=torch.Generator().manual_seed(0)), 0.0
    for name, size in SHARES.items():
        data[name] = (start <= draws) & (draws < start + size)
        start += size
    return data


@contextmanager
def repeating(work: Callable[[], None], seconds: float) -> Iterator[None]:
    """Runs `work` in a thread, every so many `seconds`."""
    is_done = threading.Event()

    def repeat() -> None:
        while not is_done.wait(seconds):
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def evict(folder: Path) -> None:
    """Drops from the page cache all that this process has open or mapped under `folder`, on Linux.

    `posix_fadvise` spares the pages that are mapped in or unwritten, so two steps come before it.
    """
    madvise = ctypes.CDLL(None).madvise
    for line in Path('/proc/self/maps').read_text().splitlines():
        if f' {folder}/' in line:
            start, end = (int(address, 16) for address in line.split()[0].split('-'))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_PAGEOUT)
    for link in Path('/proc/self/fd').iterdir():  # These links reach files without a name too.
        with suppress(OSError):
            if link.readlink().is_relative_to(folder):
                with link.open('rb') as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def with_eviction(args: Namespace, data: Data, work_dir: Path) -> Row:
    """The preparation as usual and under eviction, and the gigabytes that each reads from disk."""
    row, evict_all = {}, partial(evict, args.folder.resolve())
    for name, work in {'cached': lambda: None, 'evicted': evict_all}.items():
        shutil.rmtree(work_dir, ignore_errors=True)
        work()
        before = psutil.Process().io_counters().read_bytes
        with repeating(work, EVICTION_SECONDS):
            row[name] = seconds_of(lambda: prepared_run(data, args.device, work_dir=work_dir))
        row[f'{name}_read_gb'] = (psutil.Process().io_counters().read_bytes - before) / 1e9
    return row


def fit_and_predict(args: Namespace, data: Data, work_dir: Path | None) -> Row:
    """A fit of three epochs, a prediction of 0.2%, and the preparation of a second fit."""
    classifier = make_classifier(args.device, work_dir=work_dir, **exactly(3))
    ends, used = [], [shutil.disk_usage(args.folder).used]
    fit = partial(classifier.fit, data, callback=lambda _: ends.append(time.perf_counter()))
    with repeating(lambda: used.append(shutil.disk_usage(args.folder).used), 1):
        start = time.perf_counter()
        seconds, mb = seconds_and_mb(fit)
        predict_seconds, predict_mb = seconds_and_mb(lambda: classifier.predict(data, 'test_mask'))
    row = {'fit': seconds, 'prepare': ends[0] - start - (ends[1] - ends[0]), 'fit_mb': mb}
    row |= {
        'predict': predict_seconds,
        'predict_mb': predict_mb,
        'disk_gb': (max(used) - used[0]) / 1e9,
    }
    if work_dir is not None:
        row['prepare_again'] = seconds_of(
            lambda: prepared_run(data, args.device, work_dir=work_dir)
        )
    return row


def with_ranks(args: Namespace, work_dir: Path) -> Row:
    """The preparation by one rank of one thread, and by two that share the folder."""
    seconds, row = torch.multiprocessing.get_context('spawn').SimpleQueue(), {}
    for size in (1, 2):
        shutil.rmtree(work_dir, ignore_errors=True)
        with tempfile.TemporaryDirectory() as meeting:
            torch.multiprocessing.spawn(one_rank, (size, meeting, args, work_dir, seconds), size)
        row[f'prepare_{size}'] = max(seconds.get() for _ in range(size))
    return row


def one_rank(
    rank: int, size: int, meeting: str, args: Namespace, work_dir: Path, seconds: SimpleQueue
) -> None:
    torch.set_num_threads(1)
    warm_up(args, work_dir.with_name(f'warm-{rank}'))
    data = mapped_graph(args.folder, args.share)
    dist.init_process_group('gloo', f'file://{meeting}/ranks', world_size=size, rank=rank)
    seconds.put(seconds_of(lambda: prepared_run(data, args.device, work_dir=work_dir)))
    dist.destroy_process_group()


def warm_up(args: Namespace, work_dir: Path) -> None:
    """Loads the compiled loops."""
    data = mapped_graph(args.folder, 0.002)
    for folder in (None, work_dir):
        make_classifier(args.device, work_dir=folder, **exactly(1)).fit(data)
    shutil.rmtree(work_dir)


def measure(args: Namespace) -> Row:
    data, work_dir = mapped_graph(args.folder, args.share), args.folder / 'work'
    shutil.rmtree(work_dir, ignore_errors=True)
    warm_up(args, work_dir)
    if args.way == 'sign':
        x, edges = torch.tensor(data.x).float(), torch.tensor(data.edge_index).long()
        row = dict(
            zip(('prepare', 'fit_mb'), seconds_and_mb(lambda: SIGN(3)(Data(x, edges))), strict=True)
        )
    elif args.way == 'ranks':
        row = with_ranks(args, work_dir)
    elif args.way == 'evicted':
        row = with_eviction(args, data, work_dir)
    else:
        row = fit_and_predict(args, data, work_dir if args.way == 'work_dir' else None)
    shutil.rmtree(work_dir, ignore_errors=True)
    return {key: round(value, 1) for key, value in row.items()}


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1)
    parser.add_argument('folder', type=Path)
    parser.add_argument('--share', type=float, default=0.02, help='of the size of papers100M')
    ways = ('work_dir', 'memory', 'evicted', 'ranks', 'sign')
    parser.add_argument('--way', choices=ways, default='work_dir')
    return parser


def main(args: Namespace) -> None:
    row = Results(args, 'large_graph').get(measure, args, share=args.share, way=args.way)
    print({key: value for key, value in row.items() if key != 'env'})
