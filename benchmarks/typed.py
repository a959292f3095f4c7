"""Typed graphs: test micro-F1 and seconds, beside PyG's `to_hetero` GraphSAGE and `HGTConv`.

Validation chooses each model's epoch. Seconds include all preparation; pass `--untimed` if anything
else runs on the machine. typed_graphs.py describes the files.
"""

import math
import time
from argparse import Namespace
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from common import Results, Row, make_classifier, make_parser, mean_std, print_table, recipes_of
from sklearn.metrics import f1_score
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleDict, ModuleList
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, HGTConv, to_hetero
from torch_geometric.transforms import ToUndirected
from typed_graphs import load_typed, meta_of

DATASETS = ['hgb_imdb', 'hgb_dblp', 'hgb_acm', 'heco_aminer']
PRESETS, PEERS = ['default', 'best'], ['GraphSAGE', 'HGT']
HIDDEN, LR, EPOCHS, PATIENCE = 64, 0.005, 200, 30


class Peer(Module):
    """Two full-batch layers on a linear map of each type's features, or on a vector a node."""

    def __init__(self, kind: str, data: HeteroData, target: str, out_channels: int) -> None:
        super().__init__()
        self.target = target
        self.inputs = ModuleDict()
        for name, store in data.node_items():
            if 'x' in store:
                self.inputs[name] = Linear(store.x.size(1), HIDDEN)
            else:
                self.inputs[name] = Embedding(store.num_nodes, HIDDEN)
                torch.nn.init.normal_(self.inputs[name].weight, std=0.001)
        if kind == 'HGT':
            layers = [HGTConv(HIDDEN, HIDDEN, data.metadata(), heads=4) for _ in range(2)]
        else:
            layers = [to_hetero(GraphSAGE(HIDDEN, HIDDEN, 1), data.metadata()) for _ in range(2)]
        self.layers = ModuleList(layers)
        self.lin = Linear(HIDDEN, out_channels)

    def forward(self, data: HeteroData) -> Tensor:
        h = {
            name: layer(data[name].x) if 'x' in data[name] else layer.weight
            for name, layer in self.inputs.items()
        }
        for layer in self.layers:
            h = {name: F.dropout(rows, 0.5, self.training) for name, rows in h.items()}
            h = {name: F.elu(rows) for name, rows in layer(h, data.edge_index_dict).items()}
        return self.lin(F.dropout(h[self.target], 0.5, self.training))


def micro_f1(predicted: Tensor, y: Tensor) -> float:
    return round(100 * f1_score(y.cpu(), predicted.cpu(), average='micro'), 2)


def train_peer(kind: str, data: HeteroData, target: str, seed: int) -> Tensor:
    """Every node's prediction, at the best epoch."""
    torch.manual_seed(seed)
    data = ToUndirected()(data)
    store = data[target]
    is_multi_label = store.y.dim() == 2
    out_channels = store.y.size(1) if is_multi_label else int(store.y.max()) + 1
    model = Peer(kind, data, target, out_channels).to(store.y.device)
    loss_of = F.binary_cross_entropy_with_logits if is_multi_label else F.cross_entropy
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.01)
    best, least, last_gain = -1.0, math.inf, 0
    for epoch in range(EPOCHS):
        optimizer.zero_grad()
        loss_of(model.train()(data)[store.train_mask], store.y[store.train_mask]).backward()
        optimizer.step()
        with torch.no_grad():
            logits = model.eval()(data)
        predicted = (logits > 0).float() if is_multi_label else logits.argmax(1)
        score = micro_f1(predicted[store.val_mask], store.y[store.val_mask])
        loss = float(loss_of(logits[store.val_mask], store.y[store.val_mask]))
        if score > best:
            best, last_gain, result = score, epoch, predicted
        if loss < least:
            least, last_gain = loss, epoch
        if epoch - last_gain >= PATIENCE:
            break
    return result


def run(args: Namespace, name: str, method: str, seed: int) -> Row:
    data = load_typed(args.folder / name).to(args.device)
    target = meta_of(args.folder / name)['target']
    start = time.perf_counter()
    if method in PEERS:
        predicted = train_peer(method, data, target, seed)
    else:
        classifier = make_classifier(args.device, seed, preset=method)
        predicted = classifier.fit(data).predict(data)
    seconds = None if args.untimed else round(time.perf_counter() - start, 2)
    store = data[target]
    masks = {'val': store.val_mask, 'test': store.test_mask}
    scores = {key: micro_f1(predicted[mask], store.y[mask]) for key, mask in masks.items()}
    return scores | {'seconds': seconds}


def main() -> None:
    parser = make_parser(__doc__, runs=5, datasets=DATASETS)
    parser.add_argument('folder', type=Path)
    parser.add_argument('--methods', nargs='+', default=PRESETS + PEERS, choices=PRESETS + PEERS)
    parser.add_argument('--peer-runs', type=int, default=1)
    parser.add_argument('--untimed', action='store_true')
    args = parser.parse_args()
    results, table = Results(args, 'typed'), []
    for method in args.methods:
        settings = None if method in PEERS else recipes_of(method)
        cells = []
        for name in args.datasets:
            key = {'dataset': name, 'method': method, 'settings': settings}
            runs = args.peer_runs if method in PEERS else args.runs
            rows = results.repeat(run, args, name, method, runs=runs, **key)
            seconds = [row['seconds'] for row in rows if row['seconds'] is not None]
            took = f', {mean(seconds):.1f} s' if seconds else ''
            cells.append(mean_std(row['test'] for row in rows) + took)
        table.append([method, *cells])
    print_table(['test micro-F1', *args.datasets], table)


if __name__ == '__main__':
    main()
