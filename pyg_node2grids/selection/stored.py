"""The adjacency of a graph in a file, made by an external sort in bounded pieces.

The edges are first sorted in *runs*. A *bucket* of nodes then takes its edges from each run, and
makes its rows as a graph in memory would. Last, the buckets are joined into one file. That file and
each bucket have three parts of int32: the degrees, the rows up to `CAP`, and then either the shares
of those entries or, without weights, the whole rows of the hubs.
"""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import cumsum

from ..checks import MAX_NODES
from ..features import ranges
from ..files import VERSION, checksum
from ..graph import Edges
from ..workspace import Workspace
from .adjacency import CAP, CHUNK_SIZE, MIX, Adjacency, Csr, edge_keys, rows_of, sort

PIECE_EDGES = 2**24  # A run or a bucket has about this many edges, or a quarter with weights.
MAX_PIECES = 256  # Each piece keeps a file open.
SAMPLES = 256  # This many keys of each run decide where the buckets end.
MAX_AROUND = 2**21  # With more entries, a subgraph is not copied into memory.


def checked_key(edges: Edges, is_both: bool, workspace: Workspace, bytes_per_node: int) -> str:
    """Returns a hash of all that the rows depend on, and refuses a disk that is too small for them.

    Args:
        is_both: Whether each edge counts in reverse too.
        bytes_per_node: The room that later steps will need on the disk.
    """
    inputs = [t.split(CHUNK_SIZE) if isinstance(t, Tensor) else t for t in edges]
    key = checksum([VERSION, CAP, MIX, _piece_size(edges, is_both), is_both, inputs])
    if not workspace.has(f'rows-{key}'):
        count = (1 + is_both) * len(edges.source)
        to_sort, to_keep = (20, 6) if edges.weight is None else (32, 8)  # These are bytes an edge.
        later = to_keep * count + bytes_per_node * edges.num_nodes
        workspace.check_space(max(to_sort * count, later), key)
    return key


def _piece_size(edges: Edges, is_both: bool) -> int:
    """Returns the number of edges in a run, which is about that in a bucket too."""
    usual = PIECE_EDGES if edges.weight is None else PIECE_EDGES // 4
    return max(usual, (1 + is_both) * len(edges.source) // MAX_PIECES)


class StoredAdjacency(Adjacency):
    """The neighbours of all nodes, as `Adjacency` has them, but in a file of a `workspace`.

    Args:
        is_both: Whether each edge counts in reverse too.
        key: The result of `checked_key`.
    """

    def __init__(self, edges: Edges, is_both: bool, workspace: Workspace, key: str) -> None:
        self.key, name = key, f'rows-{key}'
        ways = [edges, edges.flipped()] if is_both else [edges]
        buckets = cache(partial(_buckets, ways, _piece_size(edges, is_both), workspace, key))
        if not workspace.has(name):
            buckets()  # Here all processes can help, while only one joins the buckets.

        def join(_: int) -> Iterator[Tensor]:
            return (bucket[part] for part in range(3) for bucket in buckets())

        (self._file,) = workspace.pieces(name, 1, join, torch.int32)
        workspace.discard(f'runs-{self.key}')
        workspace.discard(f'buckets-{self.key}')
        self.degree, col, rest = _parts(self._file, edges.num_nodes)
        self.degree = self.degree.clone()
        ptr = cumsum(self.degree.clamp(max=CAP).long())
        self.whole = Csr(ptr, col, None if edges.weight is None else rest)

    @property
    def max_around(self) -> int:
        return min(len(self.degree), MAX_AROUND)

    def uncut_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns where each node's neighbours start, their number, and all sources.

        Unlike `whole`, these have all neighbours of a hub. The graph must have no weights.
        """
        start = self.whole.ptr[:-1].clone()
        hubs = (self.degree > CAP).nonzero().view(-1)
        start[hubs] = len(self.whole.col) + cumsum(self.degree[hubs].long())[:-1]
        return start, self.degree, self._file[len(self.degree) :]


def _buckets(
    ways: list[Edges], size: int, workspace: Workspace, key: str
) -> list[tuple[Tensor, ...]]:
    """Returns the `_parts` of each bucket of the edges `ways`, with about `size` edges in each."""
    num_nodes, is_weighted = ways[0].num_nodes, ways[0].weight is not None
    parts = [part for edges in ways for part in edges.split(size)]
    made = workspace.pieces(f'runs-{key}', len(parts), lambda i: _run(parts[i]), torch.long)
    runs = [
        run.view(1 + is_weighted, len(part.source)) for run, part in zip(made, parts, strict=True)
    ]

    sample = torch.cat([run[0, :: math.ceil(size / SAMPLES)] >> 32 for run in runs]).sort().values
    ends = sorted({0, *sample[SAMPLES::SAMPLES].clamp(min=0).tolist(), num_nodes})
    spans = list(pairwise(ends))
    make = partial(_bucket, runs, spans)
    made = workspace.pieces(f'buckets-{key}', len(spans), make, torch.int32)
    return [_parts(bucket, end - start) for bucket, (start, end) in zip(made, spans, strict=True)]


def _run(edges: Edges) -> list[Tensor]:
    """Returns the sorted `edge_keys`, and the bits of any float64 weights."""
    keys = edge_keys(edges)
    if edges.weight is None:
        return [sort(keys)]
    keys, order = keys.sort(stable=True)
    return [keys, edges.weight[order].double().view(torch.long)]


def _bucket(runs: list[Tensor], spans: list[tuple[int, int]], i: int) -> list[Tensor]:
    """Returns the three parts of the bucket `i`, whose nodes are those of `spans[i]`."""
    start, end = spans[i]
    bounds = torch.tensor([start, end]) << 32
    slices = [run[:, slice(*torch.searchsorted(run[0], bounds))].numpy() for run in runs]
    keys, *weights = torch.from_numpy(np.concatenate(slices, axis=1))
    keys -= bounds[0]  # A key scrambles only the difference of its ids, so both ids may be shifted.
    weight = weights[0].view(torch.double) if weights else None
    limit = MAX_NODES if weight is None else CAP
    degree, (ptr, col, share) = rows_of(keys, weight, end - start, limit)
    del keys, weights
    col += start
    if share is not None:
        return [degree, col, share]

    hubs = (degree > CAP).nonzero().view(-1)
    is_kept = torch.ones_like(col, dtype=torch.bool)
    is_kept[ranges(ptr[hubs] + CAP, degree[hubs] - CAP)[1]] = False
    of_hubs = col[ranges(ptr[hubs], degree[hubs])[1]]
    return [degree, torch.from_numpy(col.numpy()[is_kept.numpy()]), of_hubs]


def _parts(file: Tensor, num_nodes: int) -> tuple[Tensor, ...]:
    """Returns the three parts of a bucket or of the whole file, which has `num_nodes` rows."""
    num_entries = int(file[:num_nodes].clamp(max=CAP).sum())
    return file.tensor_split([num_nodes, num_nodes + num_entries])
