"""Classifies nodes one by one as they join a graph, with no retraining."""

import argparse
import statistics
import time

import torch
from torch_geometric.data import Data

from pyg_node2grids import NeighborTable, Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--nodes', type=int, default=100_000)
parser.add_argument('--arrivals', type=int, default=1000)
args = parser.parse_args()

future = simulated_graph(args.nodes + args.arrivals, num_features=100)
data = future.subgraph(torch.arange(args.nodes))
classifier = Node2GridsClassifier(seed=0).fit(data)
table = NeighborTable(data.edge_index, classifier.settings['k'], data.num_nodes)

joins_with = future.edge_index.amax(0)  # An edge appears with the later of its two nodes.
is_known = future.train_mask & (torch.arange(future.num_nodes) < args.nodes)
hits, seconds = [], []
for node in range(args.nodes, future.num_nodes):
    edges, end = future.edge_index[:, joins_with == node], node + 1
    graph = Data(x=future.x[:end], y=future.y[:end], train_mask=is_known[:end])

    start = time.perf_counter()
    table.add_edges(edges, num_nodes=node + 1)
    predicted = classifier.predict(graph, [node], table=table)
    seconds.append(time.perf_counter() - start)
    hits.append(int(predicted) == int(future.y[node]))

test_score = statistics.mean(hits)
cuts = statistics.quantiles(seconds, n=100)
print(f'Accuracy on {len(hits)} arriving nodes: {test_score:.4f}')
print(f'Update and prediction: median {cuts[49] * 1e3:.2f} ms, 99% under {cuts[98] * 1e3:.2f} ms')
