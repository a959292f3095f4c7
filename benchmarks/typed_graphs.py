"""Reads typed graphs and tables from a folder, which has a folder for each.

Each has a `meta.json`. That of a graph lists its `nodes` with their `count` and `features`, its
`relations`, its `target` type and its `splits`. `nodes_TYPE.npz` holds `x` or its CSR parts,
`edges_SRC__REL__DST.npz` an `edge_index` and its attributes, and `labels.npz` `y` and the masks.
That of a database lists its `tables` with their keys and times. They and its tasks are `.csv.gz`.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from graphs import MASKS
from torch_geometric.data import HeteroData


def meta_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / 'meta.json').read_text())


def load_typed(folder: Path) -> HeteroData:
    """With the first split, and with each relation in the one direction that is stored."""
    meta, data = meta_of(folder), HeteroData()
    for name, info in meta['nodes'].items():
        data[name].num_nodes = info['count']
        if not info['features']:
            continue
        file = np.load(folder / f'nodes_{name}.npz')
        if 'x' in file:
            data[name].x = torch.from_numpy(file['x']).float()
            continue
        ptr, col = (torch.from_numpy(file[key].astype(np.int64)) for key in ('indptr', 'indices'))
        values = torch.from_numpy(file['data'].astype(np.float32))
        shape = tuple(file['shape'])
        data[name].x = torch.sparse_csr_tensor(ptr, col, values, shape, check_invariants=False)
    for info in meta['relations']:
        key = info['src'], info['rel'], info['dst']
        file = np.load(folder / f'edges_{"__".join(key)}.npz')
        data[key].edge_index = torch.from_numpy(file['edge_index'].astype(np.int64))
        for name in info['attrs']:
            data[key][name] = torch.from_numpy(file[name])

    file, store = np.load(folder / 'labels.npz'), data[meta['target']]
    is_real = meta['task'] in ('multilabel', 'regression')
    store.y = torch.from_numpy(file['y'].astype(np.float32 if is_real else np.int64))
    suffix = f'_{meta["splits"][0]}' if 'splits' in meta else ''
    for mask in MASKS:
        store[mask] = torch.from_numpy(file[mask + suffix])
    return data


def read_table(folder: Path, name: str, dates: list[str]) -> pd.DataFrame:
    path = folder / f'{name}.csv.gz'
    return pd.read_csv(path, parse_dates=dates, date_format='ISO8601', low_memory=False)
