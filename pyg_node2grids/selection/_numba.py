"""Selection on the CPU, with the compiled loops of `_kernels`."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..compiled import in_threads, over_rows
from ..graph import Edges
from ..workspace import Workspace
from . import _kernels as kernels
from .adjacency import Csr, Slots

ROWS_PER_TASK = 2**14


def select(edges: Edges, k: int, nodes: Tensor, second_hop: bool, rank: Tensor | None) -> Slots:
    """Returns the slots of `nodes`. The arguments are those of `select.Select`."""
    return select_in(_adjacency(edges), k, nodes, second_hop, rank, Workspace())


def select_in(
    adjacency: kernels.Arrays,
    k: int,
    nodes: Tensor,
    second_hop: bool,
    rank: Tensor | None,
    workspace: Workspace,
) -> Slots:
    """Does the work of `select` on the `adjacency` that `_kernels` describes."""
    _, degree, _ = adjacency
    priority = degree if rank is None else (len(rank) - rank).int().numpy()
    centers = nodes.numpy()

    def rows(kernel: Callable[..., None], ids: np.ndarray, *inputs: object) -> np.ndarray:
        """Returns the `[len(ids), k]` slots that `kernel(ids, *inputs, out)` writes, in threads."""
        out = workspace.empty((len(ids), k), torch.int32).numpy()
        over_rows(len(ids), ROWS_PER_TASK, lambda part: kernel(ids[part], *inputs, out[part]))
        return out

    if second_hop:
        # First-hop rows are made for the centres and, if those are short, their neighbours.
        needed = np.zeros(len(degree), np.bool_)
        needed[centers] = True
        if not needed.all():
            kernels.mark_neighbors(centers[degree[centers] < k], adjacency, needed)
        first = rows(kernels.first_hop, np.flatnonzero(needed), adjacency, priority)
        row_of = np.cumsum(needed, dtype=np.int32) - 1
        table = rows(kernels.fill_rows, centers, first, row_of, priority)
    else:
        table = rows(kernels.first_hop, centers, adjacency, priority)
    return Slots(torch.from_numpy(table), torch.from_numpy(degree[centers]).clamp_(max=k))


def walk(rows: Csr, degree: Tensor, centers: Tensor, width: int, steps: int) -> Tensor:
    """Returns the same keys as `walk._walk`, from the `rows` of a whole graph."""
    graph = rows.ptr.numpy(), rows.col.numpy(), degree.numpy()
    share = None if rows.share is None else rows.share.numpy()
    nodes = centers.contiguous().numpy()
    keys = np.zeros((len(nodes), width), np.int64)
    size = min(ROWS_PER_TASK, max(math.ceil(len(nodes) / torch.get_num_threads()), 1))
    over_rows(len(nodes), size, lambda at: kernels.walk(nodes[at], graph, share, steps, keys[at]))
    return torch.from_numpy(keys)


def _adjacency(edges: Edges) -> kernels.Arrays:
    """Returns each node's distinct neighbours, as the adjacency that `_kernels` describes.

    A counting sort by target would miss the cache on every edge. So edges first go to a few hundred
    buckets of targets, and each bucket is then sorted in the cache.
    """
    threads = torch.get_num_threads()
    shift = min(max(edges.num_nodes.bit_length() - 9, 0), 16)
    num_buckets = (edges.num_nodes >> shift) + 1

    source_parts = np.array_split(edges.source.numpy(), threads)
    target_parts = np.array_split(edges.target.numpy(), threads)
    counts = np.zeros((threads, num_buckets), np.int64)
    in_threads(lambda t: kernels.count_buckets(target_parts[t], shift, counts[t]), range(threads))
    ptr = np.concatenate([[0], counts.sum(0).cumsum()])
    cursor = ptr[:-1] + counts.cumsum(0) - counts

    sources = np.empty(len(edges.source), np.uint32)
    local = np.empty(len(edges.source), np.uint16)

    def fill(t: int) -> None:
        kernels.fill_buckets(source_parts[t], target_parts[t], shift, cursor[t], sources, local)

    in_threads(fill, range(threads))

    # Each thread sorts a range of buckets with about the same number of edges.
    cuts = np.searchsorted(ptr, np.arange(threads + 1) * len(sources) // threads)
    cuts[-1] = num_buckets
    ranges = list(pairwise(cuts))
    adjacency = np.empty(edges.num_nodes, np.int64), np.empty(edges.num_nodes, np.int32), sources
    in_threads(lambda ends: kernels.sort_buckets(*ends, ptr, shift, local, adjacency), ranges)
    return adjacency
