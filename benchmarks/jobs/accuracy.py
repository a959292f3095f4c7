"""Tables II and III: test accuracy, and time from the raw graph to the trained model.

For times, run nothing else beside it. `--datasets amazon2m --methods paper` measures Table V.
"""

import statistics
import time
from argparse import ArgumentParser, Namespace
from typing import Any

import torch
import torch.nn.functional as F
from common import (
    NETS,
    PLANETOID,
    Results,
    Row,
    load,
    make_parser,
    mean_std,
    print_table,
    recipes_of,
    run_classifier,
)
from peers.pyg import BASELINES, run_baseline
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from pyg_node2grids import GridDataset, GridLoader, Node2GridsNet, Node2GridsTransform

OWN_LOOP, OWN_LOOP_EPOCHS = 'own loop', 40
METHODS = (OWN_LOOP, 'paper', 'tuned', *NETS, *BASELINES)
VARIANTS = {f'{name}, bfloat16': options | {'autocast': True} for name, options in NETS.items()}


def options_of(name: str, method: str) -> dict[str, Any]:
    if method in ('paper', 'tuned'):
        return {'preset': f'{method}/{name}'}
    return (NETS | VARIANTS)[method]


def own_loop(data: Data, device: str, seed: int) -> Row:
    """That of docs/paper.md: default arguments, PyG's usual Adam, and the best validation epoch."""
    start = time.perf_counter()
    torch.manual_seed(seed)
    table = Node2GridsTransform(materialize=False)(data)
    loader = DataLoader(GridDataset(table, 'train_mask'), batch_size=32, shuffle=True)
    masks = {'val': data.val_mask, 'test': data.test_mask}
    table = table.clone().update({'x': data.x.to_sparse_csr()})  # The same logits, sooner.
    held = {
        part: next(iter(GridLoader(table, len(mask), input_nodes=mask, materialize=False)))
        for part, mask in masks.items()
    }
    model = Node2GridsNet(data.num_features, 64, int(data.y.max()) + 1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

    @torch.no_grad()
    def score(batch: Data) -> float:
        is_right = model.eval()(batch.to(device)).argmax(1) == batch.y
        return round(100 * float(is_right.double().mean()), 2)

    history = []
    for _ in range(OWN_LOOP_EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            F.cross_entropy(model.train()(batch.grid.to(device)), batch.y.to(device)).backward()
            optimizer.step()
        history.append({part: score(batch) for part, batch in held.items()})
    best = max(history, key=lambda scores: scores['val'])
    return best | {'seconds': round(time.perf_counter() - start, 3)}


def run(args: Namespace, name: str, method: str, seed: int) -> Row:
    task = load(name, args.root)
    if method == OWN_LOOP:
        return own_loop(task.data, args.device, seed)
    if method in BASELINES:  # PyG's examples normalise the rows of the Planetoid sets only.
        patience = 50 if method == 'GAT' else None  # Its epochs are the slowest by far.
        return run_baseline(task.data, args.device, seed, method, name in PLANETOID, patience)
    return run_classifier(task, args.device, seed, options_of(name, method))


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=10, datasets=PLANETOID)
    parser.add_argument('--methods', nargs='+', default=METHODS, choices=[*METHODS, *VARIANTS])
    parser.add_argument('--name', default='accuracy', help='of the result file')
    return parser


def main(args: Namespace) -> None:
    results = Results(args, args.name)

    def cell(name: str, method: str) -> str:
        key: dict[str, Any] = {'dataset': name, 'method': method}
        if method not in (OWN_LOOP, *BASELINES):
            key['settings'] = recipes_of(**options_of(name, method))
        rows = results.repeat(run, args, name, method, runs=args.runs, **key)
        seconds = statistics.median(row['seconds'] for row in rows)
        return f'{mean_std(row["test"] for row in rows)} ({seconds:.1f} s)'

    rows = [[method, *(cell(name, method) for name in args.datasets)] for method in args.methods]
    print_table([f'{args.runs} seeds', *args.datasets], rows)
