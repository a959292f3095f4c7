"""Training in several processes: torchrun --standalone --nproc-per-node 2 examples/distributed.py

Every process loads the same graph and takes its share of each batch. Only gradients travel.
"""

import argparse
import os

from pyg_node2grids import Node2GridsClassifier
from pyg_node2grids.datasets import simulated_graph

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument('--nodes', type=int, default=50_000)
parser.add_argument('--epochs', type=int, default=5)
parser.add_argument('--out', default='data/model.pt')
parser.add_argument('--checkpoint', help='a file from which a stopped run resumes')
args = parser.parse_args()

data = simulated_graph(args.nodes, num_features=100, num_train=args.nodes // 2)

# `batch_size` counts the nodes of all processes together.
classifier = Node2GridsClassifier(seed=0, batch_size=1024, epochs=args.epochs)
classifier.fit(data, checkpoint=args.checkpoint)
classifier.save(args.out)  # Rank 0 writes.

if os.environ.get('RANK', '0') == '0':
    hits = classifier.predict(data, data.test_mask) == data.y[data.test_mask]
    print(f'Test accuracy: {hits.float().mean():.4f}')
