"""The presets, an ablation of the default and nine ordinary peers, on a folder of graphs.

Every choice is made on validation, the best peer too. Seconds include all preparation; pass
`--untimed` if anything else runs on the machine. graphs.py describes the files, and splits.py the
two forms of ogbn-arxiv. A peer that only classifies is left out for quantities.
"""

import copy
import math
import time
from argparse import ArgumentParser, Namespace
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from common import PAPER_NET, Results, Row, digest_of, make_parser, print_table, recipes_of
from graphs import TWELVE, fit_predict, metric_of, percent, val_and_test
from peers.full_batch import PEERS, train_peer
from peers.propagation import PROPAGATION, search_peer
from splits import ARXIV, load_suite_graph
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import LocalDegreeProfile

from pyg_node2grids import GridEncoder, GridLoader, GridNet
from pyg_node2grids.datasets import simulated_graph

PRESETS: dict[str, dict[str, Any]] = {
    'default': {},
    'best': {'preset': 'best'},
    PAPER_NET: {'net': 'paper'},
    'default, bfloat16': {'autocast': True},
}
ABLATION: dict[str, dict[str, Any]] = {
    'no cards': {'card_channels': 0},
    'no labels': {'use_labels': False},
    'no summaries': {'summaries': False},
    'neither': {'use_labels': False, 'summaries': False},
}
ALL_PEERS = PEERS | PROPAGATION
GROUPS = {
    'peers': list(ALL_PEERS),
    'propagation': list(PROPAGATION),
    'ablation': ['default', *ABLATION],
}
PEER_CODE = ('benchmarks/peers/full_batch.py', 'benchmarks/graphs.py')
HIDDEN = 'default, labels hidden'  # The default's model, on the graph without its labels.
OWN_LOOP = 'own loop'
OWN_LOOP_STEPS, OWN_LOOP_EPOCHS = 600, 30  # The least of each.

cached_graph = lru_cache(1)(load_suite_graph)


def options_of(method: str) -> dict[str, Any]:
    return (PRESETS | ABLATION | {HIDDEN: {}, OWN_LOOP: {}})[method]


def settings_of(method: str) -> Any:
    """Returns all that `method` may train with, as part of a row's key."""
    return ALL_PEERS.get(method) or recipes_of(**options_of(method))


def code_of(method: str, *others: str) -> str | None:
    """Returns the hash of a peer's files and of `others`, or `None` for the package's methods."""
    if method in PROPAGATION:
        return digest_of(*PEER_CODE, 'benchmarks/peers/propagation.py', *others)
    return digest_of(*PEER_CODE, *others) if method in PEERS else None


def train_ours(data: Data, method: str, seed: int, metric: str, device: str) -> Tensor:
    if method == OWN_LOOP:
        return train_own_loop(data, seed, metric, device)
    if method == PAPER_NET and data.x is None:  # The paper's grid needs features.
        data = LocalDegreeProfile()(data)
    later = copy.copy(data).update({'y': None}) if method == HIDDEN else None
    return fit_predict(data, device, seed, metric, later, **options_of(method))


def train_own_loop(data: Data, seed: int, metric: str, device: str) -> Tensor:
    """The loop of examples/own_loop.py: no weight averaging, and the best epoch on validation."""
    torch.manual_seed(seed)
    encoder = GridEncoder().fit(data)
    encoded = encoder(data)
    model = GridNet(encoder.channels, 128, int(data.y.max()) + 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.006, weight_decay=0.05)
    loader = GridLoader(encoded, 384, shuffle=True, input_nodes='train_mask', materialize=False)
    val = next(iter(GridLoader(encoded, data.num_nodes, input_nodes='val_mask', materialize=False)))
    best = -torch.inf
    for _ in range(max(OWN_LOOP_STEPS // len(loader), OWN_LOOP_EPOCHS)):
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(model.train()(batch), batch.y, label_smoothing=0.05).backward()
            optimizer.step()
        with torch.no_grad():
            score = percent(metric, model.eval()(val).softmax(1), val.y)
        if score > best:
            best, weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    with torch.no_grad():
        return model.eval()(encoded).softmax(1)


def warm_up_graph(labels: int) -> Data:
    """Large enough for every compiled loop that the suite's graphs run."""
    data = simulated_graph(3000, num_train=labels, avg_degree=200)
    return data.update({'x': (data.x > 1.5).float()})


def warm_up(args: Namespace) -> None:
    """Imports and compiles, which is no part of any graph's time."""
    if not args.untimed:
        for labels in (30, 1000):
            train_ours(warm_up_graph(labels), 'default', 0, 'accuracy', args.device)


def measure(args: Namespace, data: Data, method: str, seed: int, metric: str) -> Row:
    """Returns the scores and the seconds of `method` on a graph that has its split."""
    start = time.perf_counter()
    if method in PEERS:
        outputs = train_peer(data, PEERS[method], seed, partial(percent, metric))
    elif method in PROPAGATION:
        outputs = search_peer(data, method, seed, partial(percent, metric))
    else:
        outputs = train_ours(data, method, seed, metric, args.device)
    seconds = None if args.untimed else round(time.perf_counter() - start, 2)
    return val_and_test(metric, outputs, data) | {'seconds': seconds}


def run(args: Namespace, name: str, method: str, split: int) -> Row:
    data = cached_graph(args.folder, name, split).to(args.device)
    return measure(args, data, method, split, metric_of(name, data.y))


def report(rows: dict[tuple[str, str], list[Row]], args: Namespace, methods: list[str]) -> None:
    """Prints the table. A method that was left out on a graph has no mean, and is not drawn."""

    def average(name: str, method: str, key: str = 'test') -> float:
        return mean(row[key] for row in rows[name, method]) if (name, method) in rows else math.nan

    def best_peer(name: str) -> float:
        served = [peer for peer in peers if (name, peer) in rows]
        return average(name, max(served, key=partial(average, name, key='val'), default=''))

    def cell(score: float) -> str:
        return '' if math.isnan(score) else f'{score:.1f}'

    peers = [method for method in methods if method in ALL_PEERS]
    columns = {method: [average(name, method) for name in args.datasets] for method in methods}
    times = {
        m: [found[-1]['seconds'] for key, found in rows.items() if key[1] == m] for m in methods
    }
    if len(peers) > 1:
        times['best peer'] = [seconds for peer in peers for seconds in times[peer]]  # Tries all.
        columns['best peer'] = list(map(best_peer, args.datasets))
    table = [
        [name, *(cell(c[i]) for c in columns.values())] for i, name in enumerate(args.datasets)
    ]
    table.append(['mean', *(cell(mean(column)) for column in columns.values())])
    totals = ('' if None in t or not t else f'{sum(t):.0f}' for t in times.values())
    table.append(['seconds, last split', *totals])
    print_table([f'test, splits {args.splits}', *columns], table)

    if args.chart is not None:
        from chart import draw

        whole = [method for method in columns if not math.isnan(mean(columns[method]))]
        points = {method: (sum(times[method]), mean(columns[method])) for method in whole}
        draw(points, list(PRESETS), f'{len(args.datasets)} graphs, on the CPU', args.chart)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1, datasets=TWELVE)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--splits', type=int, nargs='+', default=[0, 1], help='also the seeds')
    parser.add_argument(
        '--methods',
        nargs='+',
        default=['default', 'best', 'peers'],
        choices=[*PRESETS, HIDDEN, OWN_LOOP, *ABLATION, *ALL_PEERS, *GROUPS],
    )
    parser.add_argument('--untimed', action='store_true')
    parser.add_argument('--chart', type=Path, help='an image of score against seconds, to write')
    return parser


def main(args: Namespace) -> None:
    methods = list({m: 0 for name in args.methods for m in GROUPS.get(name, [name])})
    results = Results(args, 'suite')
    rows: dict[tuple[str, str], list[Row]] = {}
    warm_up(args)
    for split in args.splits:
        for name in args.datasets:
            is_regression = cached_graph(args.folder, name, split).y.is_floating_point()
            for method in methods:
                if is_regression and method in PROPAGATION:
                    continue
                key = {'dataset': name, 'method': method, 'split': split}
                key['settings'] = settings_of(method)
                code = code_of(method, *['benchmarks/splits.py'] if name.startswith(ARXIV) else [])
                row = results.get(run, args, name, method, split, code=code, **key)
                rows.setdefault((name, method), []).append(row)
    report(rows, args, methods)
