"""Data sets by name with their splits, for the command line and the benchmarks."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.datasets import PPI, Amazon, Planetoid
from torch_geometric.transforms import RandomNodeSplit

from ..data.checks import check_choice
from .products import load_products
from .simulated import simulated_graph

PLANETOID = {'cora': 'Cora', 'citeseer': 'CiteSeer', 'pubmed': 'PubMed'}
AMAZON = {'photo': 'Photo', 'computers': 'Computers'}
NAMES = ('simulated', *PLANETOID, 'ppi', *AMAZON, 'products', 'amazon2m')


class Task(NamedTuple):
    data: Any
    val_data: Any = None
    test_data: Any = None  # Without it, the test nodes are `data.test_mask`.

    def test_score(self, classifier: Any) -> float:
        if self.test_data is None:
            mask = self.data.test_mask
            return score(classifier.predict(self.data, mask), self.data.y[mask])
        y = torch.cat([graph.y for graph in self.test_data])
        return score(classifier.predict(self.test_data), y)

    def baseline(self) -> tuple[str, float]:
        """A model that knows no edge, and its test score."""
        if self.test_data is not None:
            y = torch.cat([graph.y for graph in self.test_data])
            return 'saying yes to every label', score(torch.ones_like(y), y)
        from sklearn.ensemble import RandomForestClassifier

        x, y, train, test = (self.data[key] for key in ('x', 'y', 'train_mask', 'test_mask'))
        forest = RandomForestClassifier(max_samples=min(int(train.sum()), 20_000), random_state=0)
        predicted = torch.from_numpy(forest.fit(x[train], y[train]).predict(x[test]))
        return "a random forest on each node's own features", score(predicted, y[test])


def score(predicted: Tensor, y: Tensor) -> float:
    """The accuracy, or for multi-label the micro-F1."""
    from sklearn.metrics import accuracy_score, f1_score

    pair = y.cpu().long().numpy(), predicted.cpu().long().numpy()
    return float(accuracy_score(*pair) if y.dim() == 1 else f1_score(*pair, average='micro'))


def load_task(name: str, root: str | Path) -> Task:
    check_choice('dataset', name, NAMES)
    root = Path(root).expanduser()
    if name == 'simulated':
        return Task(simulated_graph())
    if name in PLANETOID:
        return Task(Planetoid(str(root), PLANETOID[name])[0])
    if name in AMAZON:
        with torch.random.fork_rng([]):  # No public split: a fixed one of 10%, 10% and 80%.
            torch.default_generator.manual_seed(0)
            split = RandomNodeSplit(num_val=0.1, num_test=0.8)
            return Task(split(Amazon(str(root), AMAZON[name])[0]))
    if name == 'ppi':
        return Task(*(PPI(str(Path(root, 'PPI')), split) for split in ('train', 'val', 'test')))
    return Task(load_products(root, 'paper' if name == 'amazon2m' else 'official', download=True))
