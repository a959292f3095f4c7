"""The graphs that the command line, the examples and the benchmarks use."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.datasets import PPI, Amazon, Planetoid
from torch_geometric.transforms import RandomNodeSplit
from torch_geometric.utils import index_to_mask, remove_self_loops, to_undirected

from .checks import MAX_NODES, check_choice, check_float, check_int
from .devices import check_memory

__all__ = ['load_products', 'simulated_graph']

INFORMATIVE, REDUNDANT = 5, 15  # Madelon's numbers; its other features are noise.
CLUSTERS_PER_CLASS = 2
PAPER_NODES, PAPER_TRAIN, PAPER_VAL = 2_449_029, 1_709_997, 5_000
RAW = ('edge', 'node-feat', 'node-label', 'num-node-list', 'num-edge-list')
RAW_FILES = [f'raw/{name}.csv.gz' for name in RAW]
SPLIT_FILES = [f'split/sales_ranking/{name}.csv.gz' for name in ('train', 'valid', 'test')]
FILES = ('RELEASE_v1.txt', *RAW_FILES, *SPLIT_FILES)  # All that ogb unpacks of ogbn-products.
PLANETOID = {'cora': 'Cora', 'citeseer': 'CiteSeer', 'pubmed': 'PubMed'}
AMAZON = {'photo': 'Photo', 'computers': 'Computers'}
NAMES = ('simulated', *PLANETOID, 'ppi', *AMAZON, 'products', 'amazon2m')


def simulated_graph(
    num_nodes: int = 100_000,
    *,
    num_features: int = 500,
    num_classes: int = 3,
    avg_degree: float = 6.0,
    homophily: float = 0.8,
    num_train: int | None = None,
    seed: int = 0,
) -> Data:
    r"""Draws a planted-partition graph with Madelon-style features, in linear time.

    Each class is two Gaussian clusters at corners of a five-dimensional cube.
    Five features are those coordinates, fifteen are mixtures of them, and the
    rest are noise (Guyon, "Design of experiments for the NIPS 2003 variable
    selection benchmark", 2003).

    Args:
        num_nodes: The number of nodes.
        num_features: The number of features, at least 5.
        num_classes: The number of equally large classes, from 2 to 16.
        avg_degree: The mean number of neighbours, before duplicates are dropped.
        homophily: The share of edges within a class.
        num_train: The size of :obj:`train_mask`. :obj:`val_mask` has 500 nodes
            or a quarter of the rest if that is less, and :obj:`test_mask` all
            others. (default: 500 or 0.5% of the nodes, at most half)
        seed: The same seed gives the same graph.
    """
    classes = check_int('num_classes', num_classes, 2, 2**INFORMATIVE // CLUSTERS_PER_CLASS)
    n = check_int('num_nodes', num_nodes, classes, MAX_NODES)
    check_int('num_features', num_features, INFORMATIVE)
    check_float('homophily', homophily, 1)
    num_pairs = round(n * check_float('avg_degree', avg_degree) / 2)
    if num_train is None:
        num_train = min(max(n // 200, 500), n // 2)
    check_int('num_train', num_train, 1, n)
    size = 4 * n * num_features + 160 * num_pairs
    check_memory('The simulated graph', size, torch.device('cpu'), "Lower 'num_nodes'.")
    rng = torch.Generator().manual_seed(seed)

    # Before the shuffle, class c is the nodes c, c + classes, c + 2 * classes, ...
    source = torch.randint(n, (num_pairs,), generator=rng)
    crosses = torch.rand(num_pairs, generator=rng) >= homophily
    group = (source + crosses * torch.randint(1, classes, (num_pairs,), generator=rng)) % classes
    members = (n - group + classes - 1) // classes
    target = group + classes * (torch.randint(2**62, (num_pairs,), generator=rng) % members)
    shuffle = torch.randperm(n, generator=rng)
    edge_index = remove_self_loops(shuffle[torch.stack([source, target])])[0]
    y = shuffle.argsort() % classes

    corners = torch.randperm(2**INFORMATIVE, generator=rng)
    corner = corners[y + classes * torch.randint(CLUSTERS_PER_CLASS, (n,), generator=rng)]
    x = torch.randn(n, num_features, generator=rng)
    x[:, :INFORMATIVE] += 2 * (corner[:, None] >> torch.arange(INFORMATIVE) & 1) - 1
    mixed = x[:, INFORMATIVE : INFORMATIVE + REDUNDANT]
    mixing = torch.rand(INFORMATIVE, mixed.size(1), generator=rng) * 2 - 1
    mixed.copy_(x[:, :INFORMATIVE] @ mixing)

    num_val = min((n - num_train) // 4, 500)
    parts = torch.randperm(n, generator=rng).tensor_split([num_train, num_train + num_val])
    train, val, test = (index_to_mask(part, n) for part in parts)
    edge_index = to_undirected(edge_index, num_nodes=n)
    return Data(x=x, edge_index=edge_index, y=y, train_mask=train, val_mask=val, test_mask=test)


def load_products(
    root: str | os.PathLike[str], split: str = 'official', *, download: bool = False
) -> Data:
    r"""Loads ogbn-products with :obj:`train_mask`, :obj:`val_mask` and :obj:`test_mask`.

    Args:
        root: The folder that holds :obj:`ogbn_products/`.
        split: :obj:`'official'` for OGB's split by sales rank, or :obj:`'paper'`
            for a fixed random one of the paper's sizes: 1,709,997 training
            nodes, 5,000 for validation, and the rest for the test.
        download: Whether ogb may fetch the graph if the folder does not exist.
            It asks on the terminal first.
    """
    check_choice('split', split, ('official', 'paper'))
    root = Path(root).expanduser()
    folder = Path(root, 'ogbn_products_pyg')  # ogb prefers this older name.
    folder = folder if folder.exists() else Path(root, 'ogbn_products')
    # Given an incomplete folder, ogb would ask on stdin and might delete it.
    missing = [name for name in FILES if not (folder / name).exists()]
    if missing and folder.exists():
        raise FileNotFoundError(f"'{folder}' lacks {missing}. Restore them, or remove the folder")
    if missing and not download:
        raise FileNotFoundError(f"'{folder}' does not exist. Pass 'download=True' to fetch it")

    # PyG registers these itself, and leaving the block would unregister them.
    known = torch.serialization.get_safe_globals()
    needed: list[Any] = [c for c in (DataEdgeAttr, DataTensorAttr, GlobalStorage) if c not in known]
    with torch.serialization.safe_globals(needed):
        dataset = _import_ogb().PygNodePropPredDataset('ogbn-products', str(root))
    data = dataset[0]
    data.y = data.y.view(-1)

    n = data.num_nodes
    if split == 'official':
        official = dataset.get_idx_split()
        parts = [official[name] for name in ('train', 'valid', 'test')]
    else:
        train, val = (max(size * n // PAPER_NODES, 1) for size in (PAPER_TRAIN, PAPER_VAL))
        order = torch.randperm(n, generator=torch.Generator().manual_seed(0))
        parts = list(order.tensor_split([train, train + val]))
    data.train_mask, data.val_mask, data.test_mask = (index_to_mask(part, n) for part in parts)
    return data


def _import_ogb() -> Any:
    """Returns the module `ogb.nodeproppred`, without letting ogb reach the network."""
    # If `outdated` imports, ogb starts a thread that asks the network for its latest version.
    hide = 'outdated' not in sys.modules
    if hide:
        sys.modules['outdated'] = None  # type: ignore[assignment]
    try:
        import ogb.nodeproppred
    except ImportError as error:
        raise ImportError("ogbn-products needs the 'ogb' extra: 'pip install ogb'") from error
    finally:
        if hide:
            del sys.modules['outdated']
    return ogb.nodeproppred


class NamedGraph(NamedTuple):
    """A data set with its split, which is in the masks of `data` or else in separate graphs."""

    data: Any
    val_data: Any = None
    test_data: Any = None  # Without it, the test nodes are `data.test_mask`.

    def test_score(self, classifier: Any) -> float:
        """Returns the `score` of a fitted classifier on the test nodes."""
        if self.test_data is None:
            mask = self.data.test_mask
            return score(classifier.predict(self.data, mask), self.data.y[mask])
        y = torch.cat([graph.y for graph in self.test_data])
        return score(classifier.predict(self.test_data), y)

    def baseline(self) -> tuple[str, float]:
        """Returns the description and the test score of a model that reads no edge."""
        if self.test_data is not None:
            y = torch.cat([graph.y for graph in self.test_data])
            return 'saying yes to every label', score(torch.ones_like(y), y)
        from sklearn.ensemble import RandomForestClassifier

        x, y, train, test = (self.data[key] for key in ('x', 'y', 'train_mask', 'test_mask'))
        forest = RandomForestClassifier(max_samples=min(int(train.sum()), 20_000), random_state=0)
        predicted = torch.from_numpy(forest.fit(x[train], y[train]).predict(x[test]))
        return "a random forest on each node's own features", score(predicted, y[test])


def score(predicted: Tensor, y: Tensor) -> float:
    """Returns the accuracy, or for multi-label targets the micro-averaged F1."""
    from sklearn.metrics import accuracy_score, f1_score

    pair = y.cpu().long().numpy(), predicted.cpu().long().numpy()
    return float(accuracy_score(*pair) if y.dim() == 1 else f1_score(*pair, average='micro'))


def load_named(name: str, root: str | Path) -> NamedGraph:
    """Returns the data set `name`, one of `NAMES`. It is downloaded to `root` if it is missing."""
    check_choice('dataset', name, NAMES)
    root = Path(root).expanduser()
    if name == 'simulated':
        return NamedGraph(simulated_graph())
    if name in PLANETOID:
        return NamedGraph(Planetoid(str(root), PLANETOID[name])[0])
    if name in AMAZON:
        # These graphs have no public split, so they get a fixed one of 10%, 10% and 80%.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            split = RandomNodeSplit(num_val=0.1, num_test=0.8)
            return NamedGraph(split(Amazon(str(root), AMAZON[name])[0]))
    if name == 'ppi':
        return NamedGraph(*(PPI(str(root / 'PPI'), part) for part in ('train', 'val', 'test')))
    split_name = 'paper' if name == 'amazon2m' else 'official'
    return NamedGraph(load_products(root, split_name, download=True))
