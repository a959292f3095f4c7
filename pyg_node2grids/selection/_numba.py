"""Selection on the CPU, with the compiled loops of `_kernels`."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..compiled import in_threads, over_rows
from ..graph import Edges
from . import _kernels as kernels
from .adjacency import Csr, Slots

ROWS_PER_TASK = 2**14


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    start, degree, sources = _adjacency(edges)
    priority = degree if rank is None else (len(rank) - rank).int().numpy()
    centers = nodes.numpy()

    # First-hop rows are made for the centres and, if those are short, their neighbours.
    needed = np.zeros(edges.num_nodes, np.bool_)
    needed[centers] = True
    if second_hop and not needed.all():
        kernels.mark_neighbors(centers[degree[centers] < k], start, degree, sources, needed)
    ids = np.flatnonzero(needed)
    row_of = np.cumsum(needed, dtype=np.int32) - 1
    first = np.empty((len(ids), k), np.int32)
    over_rows(
        len(ids),
        ROWS_PER_TASK,
        lambda s: kernels.first_hop(ids[s], start, degree, sources, priority, first[s]),
    )

    table = np.empty((len(centers), k), np.int32)
    over_rows(
        len(centers),
        ROWS_PER_TASK,
        lambda s: kernels.fill_rows(centers[s], first, row_of, priority, second_hop, table[s]),
    )
    return Slots(torch.from_numpy(table), torch.from_numpy(degree[centers]).clamp_(max=k))


def walk(rows: Csr, degree: Tensor, centers: Tensor, width: int, steps: int) -> Tensor:
    arrays = [None if t is None else t.numpy() for t in (*rows, degree)]
    keys, nodes = np.zeros((len(centers), width), np.int64), centers.contiguous().numpy()
    size = min(ROWS_PER_TASK, max(-(-len(nodes) // torch.get_num_threads()), 1))
    over_rows(len(nodes), size, lambda s: kernels.walk(nodes[s], *arrays, steps, keys[s]))
    return torch.from_numpy(keys)


def _adjacency(edges: Edges) -> tuple[ndarray, ndarray, ndarray]:
    """Node `v` has the neighbours `sources[start[v]:][:degree[v]]`, in any order.

    A counting sort by target would miss the cache on every edge. So edges first go
    to a few hundred buckets of targets, and each bucket is then sorted in the cache.
    """
    source, target, num_nodes = edges.source.numpy(), edges.target.numpy(), edges.num_nodes
    threads = torch.get_num_threads()
    shift = min(max(num_nodes.bit_length() - 9, 0), 16)
    num_buckets = (num_nodes >> shift) + 1

    source_parts, target_parts = np.array_split(source, threads), np.array_split(target, threads)
    counts = np.zeros((threads, num_buckets), np.int64)
    in_threads(lambda t: kernels.count_buckets(target_parts[t], shift, counts[t]), range(threads))
    ptr = np.concatenate([[0], counts.sum(0).cumsum()])
    cursor = ptr[:-1] + counts.cumsum(0) - counts

    sources, local = np.empty(len(source), np.uint32), np.empty(len(source), np.uint16)
    in_threads(
        lambda t: kernels.fill_buckets(
            source_parts[t], target_parts[t], shift, cursor[t], sources, local
        ),
        range(threads),
    )

    start, degree = np.empty(num_nodes, np.int64), np.empty(num_nodes, np.int32)
    cuts = np.searchsorted(ptr, np.arange(threads + 1) * len(source) // threads)
    cuts[-1] = num_buckets
    in_threads(
        lambda t: kernels.sort_buckets(
            cuts[t], cuts[t + 1], ptr, shift, sources, local, start, degree
        ),
        range(threads),
    )
    return start, degree, sources
