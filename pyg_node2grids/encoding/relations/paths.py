"""Chooses the paths of relations along which a node reads the graph.

A path starts at the type to predict, and lists the places of its relations, nearest first. Its
depth is the number of those that are no joins.
"""

from collections.abc import Sequence

from ...graph import Relation

Metapath = tuple[int, ...]

FURTHER_PATHS = 16  # Beside those to a node's own neighbours.
FEW_PATHS = 12  # A third hop is taken if all paths are no more than this.
MAX_LENGTH = 5
MAX_CANDIDATES = 256  # Of one length.


def choose_paths(relations: Sequence[Relation], target: str) -> tuple[Metapath, ...]:
    """Each path comes after those that it continues."""

    def depth(path: Metapath) -> int:
        return sum(not relations[i].is_join for i in path)

    def end(path: Metapath) -> str:
        return relations[path[-1]].source if path else target

    def leads_on(path: Metapath, i: int) -> bool:
        relation = relations[i]
        if relation.target != end(path) or relation.most_links == 0:
            return False
        if not path:
            return True
        if relation.is_join and relation.mirror == path[-1]:  # It would only lead back.
            return False
        return depth((*path, i)) <= 3

    def rank(path: Metapath) -> tuple[int, bool, int]:
        return depth(path), end(path) != target, len(path)  # Labels lie where a path returns.

    found: list[Metapath] = []
    last: list[Metapath] = [()]
    for _ in range(MAX_LENGTH):
        longer = [(*p, i) for p in last for i in range(len(relations)) if leads_on(p, i)]
        last = sorted(longer, key=rank)[:MAX_CANDIDATES]
        found += last
    if len(found) > FEW_PATHS:
        found = [path for path in found if depth(path) <= 2]

    further = sorted((path for path in found if len(path) > 1), key=rank)[:FURTHER_PATHS]
    chosen = [*(path for path in found if len(path) == 1), *further]
    return tuple(sorted({path[:n] for path in chosen for n in range(1, len(path) + 1)}))
