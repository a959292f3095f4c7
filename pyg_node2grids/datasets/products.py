"""ogbn-products, the paper's Amazon2M, through ogb."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.utils import index_to_mask

from ..data.checks import check_choice

PAPER_NODES, PAPER_TRAIN, PAPER_VAL = 2_449_029, 1_709_997, 5_000
RAW = ('edge', 'node-feat', 'node-label', 'num-node-list', 'num-edge-list')
FILES = (
    'RELEASE_v1.txt',
    *(f'raw/{name}.csv.gz' for name in RAW),
    *(f'split/sales_ranking/{name}.csv.gz' for name in ('train', 'valid', 'test')),
)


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
