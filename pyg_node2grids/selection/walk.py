"""Slots ranked by a short lazy random walk with restarts: a truncated personalised PageRank.

From `p = e_v`, each step is `p <- e_v / 5 + 4 / 5 * p @ R`. Under `R`, a node with `d` neighbours
keeps `1 / (d + 1)` of its mass and sends them the rest, by weight. Only the `2k` heaviest entries
of `p` and of each row of `R` count, so a step costs at most `4k²` a node.

See Jeh and Widom, "Scaling Personalized Web Search", 2003.
"""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.index import ptr2index

from .. import compiled
from ..devices import CPU, blaming
from ..graph import LOW
from .adjacency import CAP, CHUNK_SIZE, ONE, Csr, Neighbors, Slots

STEPS = 4
RESTART = 5  # One part in this many returns to the centre at each step.
MIN_WIDTH = 8  # With this many entries, the centre's is never cut.
MIN_NUMBA_ROWS = 512  # With fewer rows, plain torch is done before numba is imported.


def walk_slots(
    neighbors: Neighbors, nodes: Tensor, k: int, second_hop: bool = True, backend: str = 'auto'
) -> Slots:
    """Returns the `k` nodes with the most mass under a walk from each of `nodes`.

    Without `second_hop`, the walk takes one step.
    """
    width = max(2 * k, MIN_WIDTH)
    steps = STEPS if second_hop else 1
    whole = neighbors.whole
    nodes = nodes.to(neighbors.degree.device)
    is_worth_it = backend == 'auto' and len(nodes) >= MIN_NUMBA_ROWS and nodes.is_cpu
    if whole is not None and (backend == 'numba' or (is_worth_it and compiled.is_usable())):
        walk = import_numba_backend().walk
        with blaming(compiled.NUMBA, CPU):
            keys = walk(whole, neighbors.degree, nodes, width, steps)
    else:
        parts = nodes.split(max(CHUNK_SIZE // width**2, 1))
        keys = torch.cat([_walk(neighbors, part, width, steps) for part in parts])
    size = max(CHUNK_SIZE // (k * width), 1)
    pieces = zip(nodes.split(size), keys.split(size), strict=True)
    slots = [_slots(neighbors, *piece, k) for piece in pieces]
    ids, weight, near = (torch.cat(column) for column in zip(*slots, strict=True))
    return Slots(ids, None, weight, near)


def _walk(neighbors: Neighbors, centers: Tensor, width: int, steps: int) -> Tensor:
    """Returns the heaviest nodes of each centre's walk, as falling keys `mass << 32 | LOW - id`.

    The result has shape `[n, width]`, and is padded with 0.
    """
    walks = torch.arange(len(centers), device=centers.device)
    # The distributions are one sparse matrix in coordinate form, with a row for each walk.
    row, node, mass = walks, centers, torch.full_like(centers, ONE)
    restart = mass // RESTART
    for _ in range(steps):
        ptr, col, share = neighbors.rows(node, min(width, CAP))
        sender = ptr2index(ptr)
        moving = mass * (RESTART - 1) // RESTART
        stay = moving // (neighbors.degree[node] + 1)
        sent = stay[sender] if share is None else (moving - stay)[sender] * share // ONE
        pairs = torch.cat([walks << 32 | centers, row << 32 | node, row[sender] << 32 | col])
        pairs, at = pairs.unique(return_inverse=True)
        mass = torch.zeros_like(pairs).index_add_(0, at, torch.cat([restart, stay, sent]))

        # Each row keeps its `width` heaviest entries.
        keys, order = (pairs & ~LOW | LOW - mass).sort(stable=True)
        row = keys >> 32
        place = torch.arange(len(row), device=row.device) - torch.searchsorted(row, walks)[row]
        keep = (place < width) & (mass[order] > 0)
        row, place, node, mass = row[keep], place[keep], pairs[order[keep]] & LOW, mass[order[keep]]
    return centers.new_zeros(len(centers), width).index_put_((row, place), mass << 32 | LOW - node)


def _slots(neighbors: Neighbors, centers: Tensor, keys: Tensor, k: int) -> tuple[Tensor, ...]:
    """Returns the `ids`, `weight` and `near` of `Slots`, each `[n, k]`, from the keys of a walk.

    The slots share all the mass that is not the centre's own.
    """
    is_center = LOW - (keys & LOW) == centers[:, None]
    center_mass = (keys >> 32).masked_fill_(~is_center, 0).sum(1, keepdim=True) / ONE
    slots = torch.where(is_center.cumsum(1)[:, :k] > 0, keys[:, 1 : k + 1], keys[:, :k])
    ids = (LOW - (slots & LOW)).masked_fill_(slots == 0, -1).int()
    mass = slots >> 32
    weight = mass / mass.sum(1, keepdim=True).clamp(min=1) * (1 - center_mass)
    first = _padded(neighbors.rows(centers, min(keys.size(1), CAP)), keys.size(1))
    return ids, weight.float(), (ids[:, :, None] == first[:, None, :]).any(2)


def _padded(rows: Csr, width: int) -> Tensor:
    """Returns `rows` as `[n, width]`, padded with -2, which equals no id and no empty slot."""
    at = rows.ptr[:-1, None] + torch.arange(width, device=rows.ptr.device)
    return F.pad(rows.col, (0, 1), value=-2)[at.masked_fill_(at >= rows.ptr[1:, None], -1)]


def import_numba_backend() -> Any:
    """Returns the module `_numba`, or raises an `ImportError` that names the cure."""
    compiled.require_numba()
    return importlib.import_module('._numba', __package__)
