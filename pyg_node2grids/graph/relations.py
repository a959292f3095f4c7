"""The relations of a graph: which there are, and where a graph keeps the links of each."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import EdgeType

from ..checks import as_tensor, warn
from ..features import as_features
from .edges import connectivity, read_connectivity
from .stores import NODE, edge_store, typed_edges

MAX_EDGE_TYPES = 16  # Of a `Data`. The rarest ones share the last relation.
PAIR_KEYS = ('edge_attr', 'edge_weight')


class Relation(NamedTuple):
    """Links along which the nodes of the type `target` read those of the type `source`."""

    name: str
    source: str
    target: str
    store: EdgeType | None = None  # `None` on a `Data`.
    is_flipped: bool = False  # Whether the stored edges lead from `target` to `source`.
    edge_types: tuple[int, ...] = ()  # On a `Data`, the values of `edge_type` that it takes.
    mirror: int = -1  # The place of the relation that leads back, if one does.
    # These are learned from the links:
    most_links: int = 0  # Of any node. With one, the relation is a join.
    spans: tuple[float, ...] = ()  # If the links have times, the lengths of the windows.

    @property
    def is_join(self) -> bool:
        return self.most_links == 1


class Links(NamedTuple):
    """The links of one relation. Each tensor is `[E]`, on the CPU."""

    source: Tensor
    target: Tensor
    edge: Tensor | None = None  # The row of each among the features of the edges.
    time: Tensor | None = None  # The latest of the edge's own and its ends'.
    weight: Tensor | None = None

    def take(self, at: Tensor) -> 'Links':
        """The links at some positions, or under a mask."""
        rest = (None if part is None else part[at] for part in self[2:])
        return Links(self.source[at], self.target[at], *rest)

    def until(self, time: Tensor | None) -> 'Links':
        """The links that are there at `time`, if there are times."""
        if self.time is None or time is None:
            return self
        return self.take(self.time <= time)


def plain_relations(graphs: list[Data], flow: str, use_edge_type: bool) -> list[Relation]:
    """One for each direction that `flow` reads, and for each value of `edge_type`."""
    groups: dict[str, tuple[int, ...]] = {'': ()}
    if use_edge_type:
        types = torch.cat([as_tensor('edge_type', data.edge_type).cpu() for data in graphs])
        values, counts = types.long().unique(return_counts=True)
        ranked = values[counts.argsort(descending=True, stable=True)].tolist()
        rest = ranked[MAX_EDGE_TYPES - 1 :] if len(ranked) > MAX_EDGE_TYPES else []
        groups = {f' of type {v}': (v,) for v in ranked[: len(ranked) - len(rest)]}
        if rest:
            groups[' of other types'] = tuple(rest)

    found: list[Relation] = []
    for suffix, edge_types in groups.items():
        incoming = Relation(f'incoming{suffix}', NODE, NODE, edge_types=edge_types)
        outgoing = incoming._replace(name=f'outgoing{suffix}', is_flipped=True)
        if flow == 'both':
            at = len(found)
            found += [incoming._replace(mirror=at + 1), outgoing._replace(mirror=at)]
        else:
            found.append(incoming if flow == 'source_to_target' else outgoing)
    return found


def typed_relations(graphs: list[HeteroData], time_keys: tuple[str, ...]) -> list[Relation]:
    """Both directions of each type of edge. One that is given both ways is not doubled."""
    remaining = list(dict.fromkeys(key for data in graphs for key in data.edge_types))
    found: list[Relation] = []

    def richness(key: EdgeType) -> tuple[bool, bool]:
        store = edge_store(graphs[0], key)
        return any(k in store for k in time_keys), any(k in store for k in PAIR_KEYS)

    while remaining:
        key = remaining.pop(0)
        at = len(found)
        if _are_mirrors(graphs, key, key):
            found.append(Relation(key[1], key[0], key[2], key, mirror=at))
            continue
        back = next((other for other in remaining if _are_mirrors(graphs, key, other)), None)
        forward = Relation(key[1], key[0], key[2], key, mirror=at + 1)
        backward = Relation(f'reverse of {key[1]}', key[2], key[0], key, True, mirror=at)
        if back is not None:
            remaining.remove(back)
            backward = backward._replace(name=back[1])
            # A direction that lacks the times or the features is read from the one that has them.
            if richness(back) >= richness(key) and any(richness(back)):
                backward = backward._replace(store=back, is_flipped=False)
            if richness(back) > richness(key):
                forward = forward._replace(store=back, is_flipped=True)
        found += [forward, backward]

    ends = [(relation.source, relation.target) for relation in found]
    return [
        relation._replace(name=f'{source} ({relation.name})' if ends.count(pair) > 1 else source)
        for relation, pair in zip(found, ends, strict=True)
        for source in pair[:1]
    ]


def _are_mirrors(graphs: list[HeteroData], key: EdgeType, other: EdgeType) -> bool:
    """Whether the edges of `other` are those of `key`, turned around."""
    if (key[0], key[2]) != (other[2], other[0]):
        return False
    for data in graphs:
        one, two = typed_edges(data, key), typed_edges(data, other)
        pairs = one.source.long() << 32 | one.target.long()
        turned = two.target.long() << 32 | two.source.long()
        if not (torch.equal(pairs, turned) or torch.equal(pairs.unique(), turned.unique())):
            return False
    return True


def readable(graphs: list[Data], key: str) -> bool:
    """Whether a `Data` has an `edge_attr`, `edge_type` or `node_type` that tells anything.

    One that cannot be read is left aside with a warning, as a graph is of use without it.
    """
    if not all(key in data for data in graphs):
        return False
    if (flaw := flaw_of(graphs, key)) is not None:
        warn(f"'{key}' is ignored. {flaw}. Mend it, or delete it")
        return False
    tables = [checked(data, key) for data in graphs]
    tables = [table.nan_to_num(0) for table in tables if len(table) > 0]
    if len({table.shape[1:] for table in tables}) > 1:
        warn(f"'{key}' is ignored, as the graphs differ in its width")
        return False
    return any(bool((table != tables[0][0]).any()) for table in tables)


def flaw_of(graphs: list[Data], key: str) -> str | None:
    """Why the attribute cannot be read, if the graphs have it."""
    try:
        for data in graphs:
            if key in data:
                checked(data, key)
    except (TypeError, ValueError) as error:
        return str(error).replace("'x'", f"'{key}'")
    return None


def checked(data: Data, key: str) -> Tensor:
    """`edge_attr` as `[E, e]`, `edge_type` as `[E]` or `node_type` as `[N]`."""
    if key == 'edge_attr':
        values = as_features(data[key]).dense().detach().cpu()
        if values.is_floating_point() and values.isinf().any():
            raise ValueError(f"'{key}' has an infinite value")
    else:
        values = as_tensor(key, data[key]).cpu().reshape(-1)
        if values.is_floating_point() and values.frac().any():
            raise ValueError(f"'{key}' must hold integers")
    count = data.num_nodes if key == 'node_type' else len(read_connectivity(connectivity(data))[0])
    if len(values) != count:
        raise ValueError(f"'{key}' has {len(values)} rows, but needs {count}")
    return values
