"""The presets, an ablation of the default and six ordinary peers, on a folder of graphs.

Every choice is made on validation, the best peer too. Seconds include all preparation; pass
`--untimed` if anything else runs on the machine. graphs.py describes the files.
"""

import copy
import time
from argparse import ArgumentParser, Namespace
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
from common import PAPER_NET, Results, Row, digest_of, make_parser, print_table, recipes_of
from graphs import TWELVE, fit_predict, load_graph, metric_of, percent, val_and_test
from peers.full_batch import PEERS, train_peer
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
GROUPS = {'peers': list(PEERS), 'ablation': ['default', *ABLATION]}
PEER_CODE = ('benchmarks/peers/full_batch.py', 'benchmarks/graphs.py')
HIDDEN = 'default, labels hidden'  # The default's model, on the graph without its labels.
OWN_LOOP = 'own loop'
OWN_LOOP_STEPS, OWN_LOOP_EPOCHS = 600, 30  # The least of each.

cached_graph = lru_cache(1)(load_graph)


def options_of(method: str) -> dict[str, Any]:
    return (PRESETS | ABLATION | {HIDDEN: {}, OWN_LOOP: {}})[method]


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


def run(args: Namespace, name: str, method: str, split: int) -> Row:
    data = cached_graph(args.folder, name, split).to(args.device)
    metric = metric_of(name, data.y)
    start = time.perf_counter()
    if method in PEERS:
        outputs = train_peer(data, PEERS[method], split, partial(percent, metric))
    else:
        outputs = train_ours(data, method, split, metric, args.device)
    seconds = None if args.untimed else round(time.perf_counter() - start, 2)
    return val_and_test(metric, outputs, data) | {'seconds': seconds}


def report(rows: dict[tuple[str, str], list[Row]], args: Namespace, methods: list[str]) -> None:
    def average(name: str, method: str, key: str = 'test') -> float:
        return mean(row[key] for row in rows[name, method])

    peers = [method for method in methods if method in PEERS]
    columns = {method: [average(name, method) for name in args.datasets] for method in methods}
    times = {m: [rows[name, m][-1]['seconds'] for name in args.datasets] for m in methods}
    if len(peers) > 1:
        times['best peer'] = [seconds for peer in peers for seconds in times[peer]]  # Tries all.
        columns['best peer'] = [
            average(name, max(peers, key=partial(average, name, key='val')))
            for name in args.datasets
        ]
    table = [
        [name, *(f'{c[i]:.1f}' for c in columns.values())] for i, name in enumerate(args.datasets)
    ]
    table.append(['mean', *(f'{mean(column):.1f}' for column in columns.values())])
    totals = ('' if None in t else f'{sum(t):.0f}' for t in times.values())
    table.append(['seconds, last split', *totals])
    print_table([f'test, splits {args.splits}', *columns], table)

    if args.chart is not None:
        from chart import draw

        points = {method: (sum(times[method]), mean(columns[method])) for method in columns}
        draw(points, list(PRESETS), f'{len(args.datasets)} graphs, on the CPU', args.chart)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=1, datasets=TWELVE)
    parser.add_argument('folder', type=Path, help='the graphs of the suite')
    parser.add_argument('--splits', type=int, nargs='+', default=[0, 1], help='also the seeds')
    parser.add_argument(
        '--methods',
        nargs='+',
        default=['default', 'best', 'peers'],
        choices=[*PRESETS, HIDDEN, OWN_LOOP, *ABLATION, *PEERS, *GROUPS],
    )
    parser.add_argument('--untimed', action='store_true')
    parser.add_argument('--chart', type=Path, help='an image of score against seconds, to write')
    return parser


def main(args: Namespace) -> None:
    methods = list({m: 0 for name in args.methods for m in GROUPS.get(name, [name])})
    results = Results(args, 'suite')
    rows: dict[tuple[str, str], list[Row]] = {}
    if not args.untimed:  # Imports and compilers are no part of any graph's time.
        for labels in (30, 1000):
            train_ours(warm_up_graph(labels), 'default', 0, 'accuracy', args.device)
    for split in args.splits:
        for name in args.datasets:
            for method in methods:
                settings = PEERS.get(method) or recipes_of(**options_of(method))
                key = {'dataset': name, 'method': method, 'split': split, 'settings': settings}
                code = digest_of(*PEER_CODE) if method in PEERS else None
                row = results.get(run, args, name, method, split, code=code, **key)
                rows.setdefault((name, method), []).append(row)
    report(rows, args, methods)
