"""Chooses the paths of relations along which a node reads the graph.

A path starts at the type to predict, and lists the places of its relations, nearest first. Its
depth is the number of those that are no joins.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...graph import Graph, Relation
from ...graph.times import ALWAYS
from .hops import SortedLinks

Path = tuple[int, ...]

FURTHER_PATHS = 16  # Beside those to a node's own neighbours.
FEW_PATHS = 12  # A third hop is taken if all paths are no more than this.
MAX_LENGTH = 5
MAX_CANDIDATES = 256  # Of one length.
NUM_SPANS = 8
ROWS_OF_A_SNAPSHOT = 10


def measure(relation: Relation, index: SortedLinks, until: Tensor | None) -> Relation:
    """Fills in what is learned from the links that are no later than `until`."""
    links = index.links.until(until)
    if len(links.target) == 0:
        return relation
    relation = replace(relation, most_links=int(links.target.bincount().max()))
    if links.time is None or until is None:
        return relation

    # The windows grow geometrically from the usual gap between a node's links to their whole span.
    is_real = links.time > ALWAYS
    times, target = links.time[is_real], links.target[is_real]
    whole = float(until - times.min()) if len(times) > 0 else 0.0
    whole = whole or 1.0
    gaps = times.diff()[target.diff() == 0]
    gaps = gaps[gaps > 0]
    shortest = min(float(gaps.median()), whole / 16) if len(gaps) > 0 else whole / 256
    spans = (shortest * (whole / shortest) ** (i / NUM_SPANS) for i in range(NUM_SPANS + 1))
    return replace(relation, spans=tuple(spans))


def is_table_of_examples(
    graph: Graph, relations: Sequence[Relation], has_features: bool, rows: Tensor
) -> bool:
    """Whether the rows to predict only ask about an entity, and are no events of its history.

    Such a table has times and one link, and no table links to it. If it has features, the
    entity must have events of its own, and the examples must come in snapshots.
    """
    own = [relation for relation in relations if relation.target == graph.target_type]
    if graph.unit is None or graph.times is None or len(own) != 1:
        return False
    (link,) = own
    is_outgoing = link.store is not None and link.store[0] == graph.target_type
    if not is_outgoing or link.source == graph.target_type:
        return False
    if not has_features:
        return True
    has_events = any(
        other.target == link.source and other.source != graph.target_type and other.spans
        for other in relations
    )
    num_snapshots = len(graph.times.examples[rows].unique())
    return has_events and num_snapshots * ROWS_OF_A_SNAPSHOT <= len(rows)


def choose_paths(
    relations: Sequence[Relation], target: str, is_timed: bool, has_examples: bool
) -> tuple[Path, ...]:
    """Each path comes after those that it continues."""

    def depth(path: Path) -> int:
        return sum(not relations[i].is_join for i in path)

    def end(path: Path) -> str:
        return relations[path[-1]].source if path else target

    def leads_on(path: Path, i: int) -> bool:
        relation = relations[i]
        if relation.target != end(path) or relation.most_links == 0:
            return False
        if not path:
            return True
        if relation.is_join and relation.mirror == path[-1]:  # It would only lead back.
            return False
        if has_examples and end(path) == target:
            return False
        return depth(path) < 2 if is_timed else depth((*path, i)) <= 3

    def rank(path: Path) -> tuple[int, bool, int]:
        return depth(path), end(path) != target, len(path)  # Labels lie where a path returns.

    found: list[Path] = []
    last: list[Path] = [()]
    for _ in range(MAX_LENGTH):
        longer = [(*p, i) for p in last for i in range(len(relations)) if leads_on(p, i)]
        last = sorted(longer, key=rank)[:MAX_CANDIDATES]
        found += last
    if len(found) > FEW_PATHS:
        found = [path for path in found if depth(path) <= 2]

    def is_direct(path: Path) -> bool:
        return len(path) == 1 or (is_timed and len(path) == 2 and relations[path[0]].is_join)

    further = sorted((path for path in found if not is_direct(path)), key=rank)[:FURTHER_PATHS]
    chosen = [*filter(is_direct, found), *further]
    return tuple(sorted({path[:n] for path in chosen for n in range(1, len(path) + 1)}))


def has_times(relation: Relation) -> bool:
    return len(relation.spans) > 0


def log_age(ages: Tensor, relation: Relation) -> Tensor:
    """float16. What never was, or always, counts as far older than any link of training."""
    shortest, whole = relation.spans[0], relation.spans[-1]
    return torch.log1p(ages.clamp(max=4 * whole) / shortest).half()
