"""Trains on a graph that lies in `.npy` files, and writes the classes of its test nodes.

FOLDER holds `x.npy` [N, f], `edge_index.npy` [2, E], `y.npy` [N], and the ids of the nodes in
`train.npy`, `val.npy` and `test.npy`. Without `x.npy`, a simulated graph is written there first.
Under `torchrun`, the ranks divide the preparation and the batches.
"""

import argparse
import os
from pathlib import Path

import numpy as np
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph

PARTS = ('train', 'val', 'test')

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('folder', type=Path)
parser.add_argument('--nodes', type=int, default=200_000, help='of the simulated graph')
args = parser.parse_args()

if not (args.folder / 'x.npy').exists():
    graph = simulated_graph(args.nodes, num_features=64, num_train=args.nodes // 20)
    arrays = {part: graph[f'{part}_mask'].nonzero().view(-1) for part in PARTS}
    arrays |= {'y': graph.y, 'edge_index': graph.edge_index.int(), 'x': graph.x.half()}
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, values in arrays.items():
        np.save(args.folder / f'{name}.npy', values.numpy())

files = {path.stem: np.load(path, mmap_mode='r') for path in args.folder.glob('*.npy')}
data = Data(x=files['x'], edge_index=files['edge_index'], y=files['y'])
for part in PARTS:
    data[f'{part}_mask'] = files[part]  # Ids serve as well as a mask.

classifier = Node2GridsClassifier(seed=0, work_dir=args.folder / 'work').fit(data)
if os.environ.get('RANK', '0') == '0':
    predictions = classifier.predict(data, files['test']).cpu().numpy()
    np.save(args.folder / 'predictions.npy', predictions)
    test_score = (predictions == files['y'][files['test']]).mean()
    print(f'Test accuracy: {test_score:.3f}')
