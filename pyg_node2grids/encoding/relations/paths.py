"""Chooses the metapaths along which a node reads the graph.

A metapath is a sequence of relations (Sun et al., "PathSim: Meta Path-Based Top-K Similarity Search
in Heterogeneous Information Networks", 2011). Here it starts at the type to predict, and lists the
positions of its relations, nearest first. Its depth is the number of those that are no joins, where
a join is a relation along which a node has at most one link.
"""

from collections.abc import Sequence

from ...graph import Relation

Metapath = tuple[int, ...]

FURTHER_PATHS = 16  # The most paths that are chosen beside those to a node's own neighbours.
FEW_PATHS = 12  # A third hop is taken if all paths are no more than this.
MAX_LENGTH = 5
MAX_CANDIDATES = 256  # The most paths of one length that are considered.


def choose_paths(relations: Sequence[Relation], target: str) -> tuple[Metapath, ...]:
    """Returns the metapaths from the type `target`, each after the paths that it continues."""

    def depth(path: Metapath) -> int:
        return sum(not relations[i].is_join for i in path)

    def end(path: Metapath) -> str:
        return relations[path[-1]].source if path else target

    def leads_on(path: Metapath, i: int) -> bool:
        """Whether the relation `i` may continue `path`."""
        relation = relations[i]
        if relation.target != end(path) or relation.most_links == 0:
            return False
        if not path:
            return True
        if relation.is_join and relation.mirror == path[-1]:  # Such a join would only lead back.
            return False
        return depth((*path, i)) <= 3

    def rank(path: Metapath) -> tuple[int, bool, int]:
        return depth(path), end(path) != target, len(path)  # Labels lie where a path returns.

    candidates: list[Metapath] = []
    last: list[Metapath] = [()]
    for _ in range(MAX_LENGTH):
        longer = [(*p, i) for p in last for i in range(len(relations)) if leads_on(p, i)]
        last = sorted(longer, key=rank)[:MAX_CANDIDATES]
        candidates += last
    if len(candidates) > FEW_PATHS:
        candidates = [path for path in candidates if depth(path) <= 2]

    further = sorted((path for path in candidates if len(path) > 1), key=rank)[:FURTHER_PATHS]
    chosen = [*(path for path in candidates if len(path) == 1), *further]
    return tuple(sorted({path[:n] for path in chosen for n in range(1, len(path) + 1)}))
