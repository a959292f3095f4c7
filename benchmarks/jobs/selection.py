"""How fast is selection, how does it scale, and what does an update cost?"""

import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict

import numpy as np
import torch
import torch_geometric.typing
from common import Results, Row, make_parser
from stand_in import stand_in, stand_in_edges
from timing import print_times, side_by_side, spread
from torch_geometric.data import Data
from torch_geometric.transforms import SIGN
from torch_geometric.utils import coalesce, remove_self_loops

from pyg_node2grids import NeighborTable, select_neighbors

K = 16


def python_loop(data: Data, stride: int = 50) -> float:
    """The plain way: sets of neighbours, then a sort for each node.

    Returns the seconds for all nodes, with the sorts scaled up from every `stride`th node.
    """
    start = time.perf_counter()
    around = defaultdict(set)
    for u, v in zip(*data.edge_index.tolist(), strict=True):
        if u != v:
            around[v].add(u)
    key = [(-len(around[v]), v) for v in range(data.num_nodes)].__getitem__
    built = time.perf_counter()
    for v in range(0, data.num_nodes, stride):
        row = sorted(around[v], key=key)
        if len(row) < K:
            row += sorted(set().union(*(around[u] for u in row)) - around[v] - {v}, key=key)
    return built - start + stride * (time.perf_counter() - built)


def against_peers(data: Data, args: Namespace, loop: bool = False) -> Row:
    on_cpu, data = args.device == 'cpu', data.to(args.device)
    backends = ['numba' if on_cpu else 'triton', 'torch']
    backends += ['torch_sparse'] * torch_geometric.typing.WITH_TORCH_SPARSE
    works = {
        name: lambda name=name: select_neighbors(data.edge_index, K, data.num_nodes, backend=name)
        for name in backends
    }
    row = side_by_side(works | {'SIGN(3)': lambda: SIGN(3)(data)}, args.runs, args.device)
    if on_cpu and loop:
        row['Python loop, scaled'] = spread([python_loop(data)])
    return row


def scaling(args: Namespace) -> Row:
    (small, n), (large, m) = stand_in_edges(args.scale), stand_in_edges(10 * args.scale)
    works = {
        'small': lambda: select_neighbors(small, K, n),
        'ten times as large': lambda: select_neighbors(large, K, m),
    }
    return side_by_side(works, args.runs) | {'edge_index_mb': round(large.nbytes / 1e6)}


def update(args: Namespace) -> Row:
    edge_index, n = stand_in_edges(args.scale)
    table, rng = NeighborTable(edge_index, K, n), torch.Generator().manual_seed(0)

    def like_the_graph() -> None:  # Ends in proportion to degree, so hubs take part.
        at = torch.randint(edge_index.size(1), (2, 100), generator=rng)
        table.add_edges(edge_index.gather(1, at))

    edges = remove_self_loops(coalesce(edge_index))[0]
    doomed = iter(torch.randperm(edges.size(1), generator=rng)[:100_000].split(100))
    works = {
        'remove 100 edges': lambda: table.remove_edges(edges[:, next(doomed)]),
        'add 100 edges, ends by degree': like_the_graph,
        'add 100 edges, uniform ends': lambda: table.add_edges(torch.randint(n, (2, 100))),
        'select again': lambda: select_neighbors(edge_index, K, n),
    }
    return side_by_side(works, 5 * args.runs)


def first_call() -> Row:
    script = (
        'import time, torch, pyg_node2grids as p; start = time.perf_counter();'
        "p.select_neighbors(torch.tensor([[0, 1], [1, 2]]), 2, backend='numba');"
        'print(time.perf_counter() - start)'
    )
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {'NUMBA_CACHE_DIR': cache}
        return {
            name: spread([float(subprocess.check_output([sys.executable, '-c', script], env=env))])
            for name in ('import and compile', 'import and load the cache')
        }


def web_graph(args: Namespace) -> Row:
    edge_index = torch.from_numpy(np.load(args.web_graph)['edge_index']).long()
    data = Data(x=torch.randn(int(edge_index.max()) + 1, 100), edge_index=edge_index)
    return against_peers(data, args)


def arguments() -> ArgumentParser:
    parser = make_parser(__doc__, runs=5)
    parser.add_argument('--scale', type=float, default=0.1, help="of Amazon2M's size")
    parser.add_argument('--web-graph', help="an .npz file with an 'edge_index', such as cnr-2000")
    return parser


def main(args: Namespace) -> None:
    results = Results(args, 'selection')
    jobs = {'peers': lambda args: against_peers(stand_in(args.scale), args, loop=True)}
    if args.device == 'cpu':
        jobs |= {'scaling': scaling, 'update': update, 'first call': lambda args: first_call()}
    for name, job in jobs.items():
        print_times(results.get(job, args, work=name, scale=args.scale))
    if args.web_graph:
        print_times(results.get(web_graph, args, work=os.path.basename(args.web_graph)))
