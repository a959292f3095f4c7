"""Plain reference implementations and small graphs."""

import gzip
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.typing
from torch_geometric.data import Data

from pyg_node2grids import Node2GridsClassifier, Node2GridsRegressor
from pyg_node2grids.datasets import simulated_graph

REPO = Path(__file__).parents[1]
DEVICES = ['cpu', 'cuda'] if torch.cuda.is_available() else ['cpu']
HAS_SPARSE = torch_geometric.typing.WITH_TORCH_SPARSE and torch_geometric.typing.WITH_TORCH_SCATTER
HAS_TRITON = importlib.util.find_spec('triton') is not None
# Without a GPU, kernels run in Triton's interpreter, whose functions torch 2.8 refuses to wrap.
RUNS_KERNELS = HAS_TRITON and (torch.cuda.is_available() or torch.__version__ >= '2.9')
QUIET = {'dropout': 0.0} | {
    f'{name}_dropout': 0.0 for name in ('conv', 'node', 'feature', 'neighbor', 'label')
}
# A preset and overrides for each kind of model.
MODELS = {
    'context': {'net': 'context'},
    'mean': {'net': 'mean', 'consistency_nodes': 32},
    'paper': {'net': 'paper'},
    'blend': {'preset': 'best', 'consistency_nodes': 32},
}


def oracle(edge_index, k, num_nodes, second_hop=True, score=None):
    """Selection by its definition, with sets and the whole second hop."""
    around = [set() for _ in range(num_nodes)]
    for u, v in edge_index.t().tolist():
        if u != v:
            around[v].add(u)
    score = [len(s) for s in around] if score is None else score.tolist()
    rows = []
    for v, first in enumerate(around):
        second = set().union(*(around[u] for u in first)) - first - {v} if second_hop else ()
        ranked = [u for hop in (first, second) for u in sorted(hop, key=lambda u: (-score[u], u))]
        rows.append((ranked + [-1] * k)[:k])
    return torch.tensor(rows, dtype=torch.long).view(num_nodes, k)


def plain_grid(x, neighbors, theta, fill='fuse'):
    center = x[:, None]
    empty = {'fuse': theta * center, 'zero': 0 * center, 'center': center}[fill]
    return torch.where(neighbors[..., None] < 0, empty, theta * center + (1 - theta) * x[neighbors])


def plain_net(model, grid):
    """Eq. 2 with `Conv1d`, without dropout."""
    h = F.conv1d(grid.transpose(1, 2), model.conv.weight, model.conv.bias).transpose(1, 2)
    h = model.act(h)
    if model.heads:
        h = h + model.attention.mean(0)[:, None] * h
    h = h / h.size(1)
    return model.lin2(model.lin1(h.sum(1) if model.share_slots else h.flatten(1)).relu())


def random_graph(num_nodes=30, num_edges=50, num_features=5):
    return Data(
        x=torch.randn(num_nodes, num_features),
        edge_index=torch.randint(num_nodes, (2, num_edges)),
        y=torch.randint(3, (num_nodes,)),
    )


def small_task(seed=0, **kwargs):
    return simulated_graph(300, **{'num_features': 10, 'num_train': 101, 'seed': seed} | kwargs)


def classifier(preset='default', kind=Node2GridsClassifier, **kwargs):
    defaults = {'seed': 0, 'device': 'cpu', 'progress': False, 'epochs': 4, 'k': 6}
    defaults |= {'epoch_steps': 1, 'try_without_edges': False}
    defaults['autocast'] = False  # A GPU would round more than the tests allow.
    return kind(preset, **defaults | kwargs)


def regressor(preset='default', **kwargs):
    return classifier(preset, Node2GridsRegressor, **kwargs)


def todays_call(call):
    """The arguments of an earlier release, after the changelog's upgrade steps."""
    call = {key: value for key, value in call.items() if key not in ('materialize', 'cached')}
    if call.get('consistency') is True:
        call['consistency'] = 1.0
    preset = call.get('preset', 'default')
    if preset == 'default/v1' or ('fill' in call and 'net' not in call):
        call['net'] = 'paper'
    if preset.endswith('/v2'):
        call |= {'card_channels': 0, 'use_edge_attr': False, 'use_edge_type': False}
    return call | {'preset': preset.removesuffix('/v1').removesuffix('/v2')}


def assert_same_weights(a, b, tolerance=0.0):
    torch.testing.assert_close(
        a.model.state_dict(), b.model.state_dict(), atol=tolerance, rtol=tolerance
    )


def run_script(path, *args):
    """Runs a script of the repository in this process, and returns its globals."""
    with mock.patch.object(sys, 'argv', [path, *map(str, args)]):
        return runpy.run_path(str(REPO / path), run_name='__main__')


def python(*args, **kwargs):
    """Starts Python with the package and these helpers on its path."""
    env = os.environ | {'PYTHONPATH': os.pathsep.join([str(REPO), str(REPO / 'tests')])}
    env |= kwargs.pop('env', {})
    pipes = {'stdout': subprocess.PIPE, 'stderr': subprocess.STDOUT, 'text': True}
    return subprocess.Popen([sys.executable, *map(str, args)], env=env, **pipes, **kwargs)


def finish(process, expected=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == expected, output
    return output


def write_products(root):
    """A small graph in the layout of ogbn-products."""
    data, folder = small_task(), Path(root, 'ogbn_products')
    edges = data.edge_index[:, data.edge_index[0] < data.edge_index[1]]
    tables = {
        'raw/edge': edges.t(),
        'raw/node-feat': data.x,
        'raw/node-label': data.y,
        'raw/num-node-list': torch.tensor([data.num_nodes]),
        'raw/num-edge-list': torch.tensor([edges.size(1)]),
        'split/sales_ranking/train': data.train_mask.nonzero(),
        'split/sales_ranking/valid': data.val_mask.nonzero(),
        'split/sales_ranking/test': data.test_mask.nonzero(),
    }
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(folder / f'{name}.csv.gz', 'wt') as file:
            np.savetxt(file, table.numpy(), '%.8f' if table.is_floating_point() else '%d', ',')
    (folder / 'RELEASE_v1.txt').touch()
    return data
