"""The compiled loops behind the numba back end and `NeighborTable`.

A node's key is `priority << 32 | LOW - id`. The larger key ranks first, and 0 is an empty slot. An
adjacency is three arrays, `start`, `degree` and `sources`: node `v` has the `degree[v]` neighbours
from `sources[start[v]]` on, in any order.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from ..compiled.jit import jit
from ..graph import LOW
from .adjacency import ONE
from .walk import RESTART

Arrays = tuple[ndarray, ...]


@jit
def count_buckets(target: ndarray, shift: int, counts: ndarray) -> None:
    """Counts the edges of each bucket into `counts`. An edge's bucket is `target >> shift`."""
    for v in target:
        counts[np.uint64(v >> shift)] += 1


@jit
def fill_buckets(
    source: ndarray, target: ndarray, shift: int, cursor: ndarray, sources: ndarray, local: ndarray
) -> None:
    """Writes each edge at the `cursor` of its bucket, and advances that.

    The source goes to `sources`, and the target's number within the bucket goes to `local`.
    """
    mask = (1 << shift) - 1
    for e in range(len(target)):
        bucket = np.uint64(target[e] >> shift)
        at = np.uint64(cursor[bucket])
        cursor[bucket] += 1
        sources[at] = source[e]
        local[at] = target[e] & mask


@jit
def sort_buckets(
    begin: int, end: int, ptr: ndarray, shift: int, local: ndarray, adjacency: Arrays
) -> None:
    """Turns the buckets from `begin` to `end` into their part of `adjacency`, in place.

    A counting sort groups each bucket by target. Self-loops and duplicates are then dropped.
    """
    start, degree, sources = adjacency
    seen = np.zeros(len(degree), np.uint8)
    grouped = np.empty(np.diff(ptr).max(), np.uint32)
    cursor = np.empty((1 << shift) + 1, np.int64)
    for bucket in range(begin, end):
        entries = sources[ptr[bucket] : ptr[bucket + 1]]
        targets = local[ptr[bucket] : ptr[bucket + 1]]
        cursor[:] = 0
        for i in targets:
            cursor[i + 1] += 1
        for i in range(1 << shift):
            cursor[i + 1] += cursor[i]
        for e in range(len(entries)):
            grouped[np.uint64(cursor[targets[e]])] = entries[e]
            cursor[targets[e]] += 1

        read = write = 0
        for i in range(min(1 << shift, len(degree) - (bucket << shift))):
            v = (bucket << shift) + i
            row_start = write
            seen[v] = 1  # A self-loop then counts as a duplicate.
            for u in grouped[read : cursor[i]]:
                entries[np.uint64(write)] = u
                write += 1 - seen[u]
                seen[u] = 1
            seen[v] = 0
            for u in entries[row_start:write]:
                seen[u] = 0
            start[v] = ptr[bucket] + row_start
            degree[v] = write - row_start
            read = cursor[i]


@jit
def mark_neighbors(nodes: ndarray, adjacency: Arrays, marks: ndarray) -> None:
    """Sets `marks` for all neighbours of `nodes`."""
    start, degree, sources = adjacency
    for v in nodes:
        for u in sources[start[v] : start[v] + degree[v]]:
            marks[u] = True


@jit
def _key(priority: ndarray, node: int) -> Any:
    """Returns the key by which `node` is ranked."""
    return np.int64(priority[np.uint32(node)]) << 32 | LOW - np.int64(node)


@jit
def _node(key: int) -> int:
    """Returns the node of `key`, or -1 for an empty slot."""
    return LOW - (key & LOW) if key else -1


@jit
def _insert(best: ndarray, begin: int, key: int) -> None:
    """Inserts `key` into the falling keys `best[begin:]`, and drops the last of them.

    The loop has no branch, so none is mispredicted.
    """
    for j in range(np.uint64(begin), np.uint64(len(best))):
        held = best[j]
        best[j] = max(held, key)
        key = min(held, key)


@jit
def _holds(best: ndarray, key: int) -> bool:
    is_held = False
    for j in range(len(best)):
        is_held |= best[j] == key
    return is_held


@jit
def first_hop(nodes: ndarray, adjacency: Arrays, priority: ndarray, out: ndarray) -> None:
    """Writes each node's best neighbours to its row of `out`."""
    start, degree, sources = adjacency
    k = out.shape[1]
    best = np.empty(k, np.int64)
    keys = np.empty(256, np.int64)
    for i, v in enumerate(nodes):
        best[:] = 0
        end = start[v] + degree[v]
        for begin in range(start[v], end, len(keys)):
            # In a loop of their own, with no branch to wait for, the cache misses overlap.
            count = min(len(keys), end - begin)
            for e in range(count):
                keys[e] = _key(priority, sources[np.uint64(begin + e)])
            for e in range(count):
                if keys[e] > best[k - 1]:
                    _insert(best, 0, keys[e])
        for j in range(k):
            out[i, j] = _node(best[j])


@jit
def fill_rows(
    nodes: ndarray, first: ndarray, row_of: ndarray, priority: ndarray, out: ndarray
) -> None:
    """Copies each node's first hop, `first[row_of[v]]`, and fills it up with the second."""
    k = out.shape[1]
    best = np.empty(k, np.int64)
    reached = np.empty((min(k, len(first)), k), np.int32)
    for i, v in enumerate(nodes):
        used = 0
        for j in range(k):
            out[i, j] = first[row_of[v], j]
            used += out[i, j] >= 0
        if used == k:
            continue
        for j in range(k):
            best[j] = _key(priority, out[i, j]) if j < used else 0
        for j in range(used):  # The rows are fetched first, so that the cache misses overlap.
            row = row_of[out[i, j]]
            for slot in range(k):
                reached[j, slot] = first[row, slot]
        for j in range(used):
            for slot in range(k):
                u = reached[j, slot]
                key = _key(priority, u) if u >= 0 else 0
                if key <= best[k - 1]:  # The rest of this row ranks lower still.
                    break
                if u != v and not _holds(best, key):
                    _insert(best, used, key)
        for j in range(used, k):
            out[i, j] = _node(best[j])


@jit
def rerank(rows: ndarray, priority: ndarray, ptr: ndarray, offers: ndarray) -> ndarray:
    """Ranks row `i` anew, in place, together with `offers[ptr[i]:ptr[i + 1]]`.

    Returns the key of the best offer that each row holds afterwards, or 0.
    """
    k = rows.shape[1]
    best = np.empty(k, np.int64)
    top = np.zeros(len(rows), np.int64)
    for i in range(len(rows)):
        in_order = True
        for j in range(k):
            best[j] = _key(priority, rows[i, j]) if rows[i, j] >= 0 else 0
            in_order &= j == 0 or best[j] <= best[j - 1]
        if not in_order:
            keys = best.copy()
            best[:] = 0
            for key in keys:
                _insert(best, 0, key)
        for e in range(ptr[i], ptr[i + 1]):
            key = _key(priority, offers[e])
            if key >= best[k - 1]:
                top[i] = max(top[i], key)
                if not _holds(best, key):
                    _insert(best, 0, key)
        for j in range(k):
            rows[i, j] = _node(best[j])
    return top


@jit
def holds(table: ndarray, rows: ndarray, nodes: ndarray) -> ndarray:
    """Returns whether each of `nodes` is in its row of `table`."""
    out = np.empty(len(rows), np.bool_)
    for i, v in enumerate(rows):
        out[i] = _holds(table[v], nodes[i])
    return out


@jit
def within_reach(table: ndarray, priority: ndarray, rows: ndarray, keys: ndarray) -> ndarray:
    """Returns whether each of `keys` ranks no lower than the last slot of its row of `table`."""
    out = np.empty(len(rows), np.bool_)
    for i, v in enumerate(rows):
        last = table[v, table.shape[1] - 1]
        out[i] = last < 0 or keys[i] >= _key(priority, last)
    return out


@jit
def walk(centers: ndarray, graph: Arrays, share: ndarray | None, steps: int, keys: ndarray) -> None:
    """Writes to `keys` what `walk._walk` returns. A node's priority is its mass.

    `graph` has the `ptr` and `col` of a `Csr`, and the degrees.
    """
    ptr, col, degree = graph
    width = keys.shape[1]
    mass = np.zeros(len(degree), np.int32)
    touched = np.empty(width * (width + 1) + 2, np.int64)  # These are the nodes with mass.
    for i, center in enumerate(centers):
        row = keys[i]
        row[0] = ONE << 32 | LOW - center
        size = 1
        for _ in range(steps):
            mass[center] = ONE // RESTART
            touched[0] = center
            count = 1
            for j in range(size):
                u = LOW - (row[j] & LOW)
                moving = (row[j] >> 32) * (RESTART - 1) // RESTART
                stay = moving // (degree[u] + 1)
                touched[count] = u
                count += (mass[u] == 0) & (stay > 0)
                mass[u] += stay
                for e in range(ptr[u], min(ptr[u + 1], ptr[u] + width)):
                    w = np.uint64(col[e])
                    sent = stay if share is None else (moving - stay) * share[e] // ONE
                    touched[count] = w
                    count += (mass[w] == 0) & (sent > 0)
                    mass[w] += sent
            size = 0
            for j in range(count):  # This insertion sort gets its keys nearly in order.
                u = touched[j]
                key = np.int64(mass[u]) << 32 | LOW - u
                mass[u] = 0
                if size < width or key > row[width - 1]:
                    size = min(size + 1, width)
                    at = size - 1
                    while at > 0 and row[at - 1] < key:
                        row[at] = row[at - 1]
                        at -= 1
                    row[at] = key
        row[size:] = 0
