"""Lists the relations of a graph, and reads the links and the edge features of each."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.typing import EdgeType
from torch_geometric.utils import index_to_mask

from ..checks import as_tensor, naming
from ..devices import CPU
from ..features import RawFeatures, as_features
from ..features.schema import Part
from ..files import stored_as
from ..typing import Store
from .edges import LOW, Edges
from .graph import NODE, Graph
from .time_attributes import TIME_KEYS

MAX_EDGE_TYPES = 16  # If a `Data` has more values of `edge_type`, the rarest share a relation.
PAIR_KEYS = ('edge_attr', 'edge_weight')  # These attributes hold the features of edges.


@stored_as('relation')
@dataclass(frozen=True)
class Relation:
    """The links along which the nodes of the type `target` read the nodes of the type `source`.

    Attributes:
        store: The type of edge that holds the links, or `None` in a `Data`.
        is_flipped: Whether the stored edges lead from `target` to `source`.
        edge_types: In a `Data`, the values of `edge_type` that the relation takes. Without any, it
            takes all edges.
        mirror: The position of the reverse relation in the list of relations, or -1.
        most_links: The largest number of links that any node had in training.
    """

    name: str
    source: str
    target: str
    store: EdgeType | None = None
    is_flipped: bool = False
    edge_types: tuple[int, ...] = ()
    mirror: int = -1
    most_links: int = 0

    @property
    def is_join(self) -> bool:
        """Whether each node has at most one link, as with a foreign key."""
        return self.most_links == 1


def relations_of(graph: Graph, flow: str, use_edge_type: bool) -> list[Relation]:
    """Returns the relations of a graph. `flow` and `use_edge_type` apply to a `Data` only.

    A `Data` has one for each direction that `flow` reads, and for each value of `edge_type`.
    """
    if None not in graph.links:
        return _typed_relations(graph)
    groups: dict[str, tuple[int, ...]] = {'': ()}
    if use_edge_type:
        values, counts = attribute(graph, 'edge_type').unique(return_counts=True)
        ranked = values[counts.argsort(descending=True, stable=True)].tolist()
        common = ranked if len(ranked) <= MAX_EDGE_TYPES else ranked[: MAX_EDGE_TYPES - 1]
        groups = {f' of type {value}': (value,) for value in common}
        if rare := ranked[len(common) :]:
            groups[' of other types'] = tuple(rare)

    relations: list[Relation] = []
    for suffix, edge_types in groups.items():
        incoming = Relation(f'incoming{suffix}', NODE, NODE, edge_types=edge_types)
        outgoing = replace(incoming, name=f'outgoing{suffix}', is_flipped=True)
        if flow == 'both':
            at = len(relations)
            relations += [replace(incoming, mirror=at + 1), replace(outgoing, mirror=at)]
        else:
            relations.append(incoming if flow == 'source_to_target' else outgoing)
    return relations


def _typed_relations(graph: Graph) -> list[Relation]:
    """Returns a relation for each direction of each type of edge of a `HeteroData`.

    Edges that the graph stores in both directions are not doubled.
    """
    remaining = [key for key in graph.links if key is not None]
    time_keys = *TIME_KEYS, graph.time_attr
    relations: list[Relation] = []

    def richness(key: EdgeType) -> tuple[bool, bool]:
        """Returns whether a type of edge has times, and whether it has features."""
        store = graph.stores(key)[0]
        return any(k in store for k in time_keys), any(k in store for k in PAIR_KEYS)

    while remaining:
        key = remaining.pop(0)
        at = len(relations)
        if share_mirrored(graph, key, key) == 1:
            relations.append(Relation(key[1], key[0], key[2], key, mirror=at))
            continue
        back = next((other for other in remaining if share_mirrored(graph, key, other) == 1), None)
        forward = Relation(key[1], key[0], key[2], key, mirror=at + 1)
        backward = Relation(f'reverse of {key[1]}', key[2], key[0], key, True, mirror=at)
        if back is not None:
            remaining.remove(back)
            backward = replace(backward, name=back[1])
            # A direction that lacks the times or the features is read from the one that has them.
            if richness(back) >= richness(key) and any(richness(back)):
                backward = replace(backward, store=back, is_flipped=False)
            if richness(back) > richness(key):
                forward = replace(forward, store=back, is_flipped=True)
        relations += [forward, backward]

    # A relation is named for its sources' type, and for its edges too if that is ambiguous.
    ends = [(relation.source, relation.target) for relation in relations]
    for i, relation in enumerate(relations):
        suffix = f' ({relation.name})' if ends.count(ends[i]) > 1 else ''
        relations[i] = replace(relation, name=relation.source + suffix)
    return relations


def share_mirrored(graph: Graph, key: EdgeType, other: EdgeType) -> float:
    """Returns the edges that both types have, one in reverse, as a share of the larger type."""
    if (key[0], key[2]) != (other[2], other[0]):
        return 0.0
    one, two = graph.stored_edges(key), graph.stored_edges(other)
    pairs = (one.source.long() << 32 | one.target.long()).cpu()
    turned = (two.target.long() << 32 | two.source.long()).cpu()
    if torch.equal(pairs, turned):
        return 1.0
    pairs, turned = pairs.unique(), turned.unique()
    return int(torch.isin(pairs, turned).sum()) / max(len(pairs), len(turned))


def links_of(graph: Graph, relation: Relation, has_features: bool = False) -> Edges:
    """Returns the links of `relation` on the CPU, without self-loops.

    Parallel links are merged, unless they have weights or, by `has_features`, features.
    """
    with naming(relation.store):
        graph.stored_edges(relation.store).check_weights()
    links = edges_along(graph, relation)
    is_weighted = graph.stored_edges(relation.store).has_weights()
    weight = links.weight.float() if is_weighted and links.weight is not None else None
    if weight is None and not has_features:
        return distinct_links(links, relation.is_flipped)
    return links._replace(weight=weight, row=links.row if has_features else None)


def edges_along(graph: Graph, relation: Relation) -> Edges:
    """Returns the stored edges that `relation` takes, in its direction, each with its `row`.

    Self-loops are dropped, and so are edges to nodes that a subgraph lacks.
    """
    links = graph.stored_edges(relation.store).to(CPU)
    source, target = links.source.long(), links.target.long()
    source_type, target_type = graph.ends(relation.store)
    keep = source != target if source_type == target_type else torch.ones_like(source).bool()
    if relation.edge_types:
        keep &= torch.isin(attribute(graph, 'edge_type'), torch.tensor(relation.edge_types))
    for name, ids in ((source_type, source), (target_type, target)):
        if graph.origin is not None and name == graph.target_type:
            keep &= index_to_mask(graph.origin, len(graph.target))[ids]
    links = Edges(source, target, links.num_nodes, links.weight, torch.arange(len(source)))
    links = links if keep.all() else links.take(keep)
    return links.flipped() if relation.is_flipped else links


def distinct_links(links: Edges, is_flipped: bool) -> Edges:
    """Returns each pair of nodes once, sorted by the source of the stored edge."""
    links = links.flipped() if is_flipped else links
    pairs = (links.source << 32 | links.target).unique()
    links = Edges(pairs >> 32, pairs & LOW, links.num_nodes)
    return links.flipped() if is_flipped else links


def edge_features(
    graph: Graph, edge_type: EdgeType | None, keys: tuple[str, ...]
) -> RawFeatures | None:
    """Returns the attributes `keys` of one type of edge as features, side by side.

    The result is `None` if there are no edges, or if a graph that has edges lacks one of `keys`.
    """
    parts = []
    for store, edges in zip(graph.stores(edge_type), graph.edges_in_each(edge_type), strict=True):
        if (size := len(edges.source)) == 0:
            continue
        if not all(key in store for key in keys):
            return None
        columns = [_read_attribute(store, key, size) for key in keys]
        x = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
        names = [*store.get('link_columns', ()), *keys[1:]] if keys[0] == 'edge_attr' else []
        origins = [*store.get('link_origins', store.get('link_columns', ())), *keys[1:]]
        is_named = 'link_columns' in store and len(names) == x.size(1)
        pairs = list(zip(names, origins, strict=True)) if is_named else None
        parts.append(Part(size, as_features(x), pairs))
    return RawFeatures(parts, edge_type or keys[0]) if parts else None


def attribute(graph: Graph, key: str) -> Tensor:
    """Returns an attribute of a `Data`, joined over all graphs.

    It is `edge_attr` with shape `[E, e]`, `edge_type` with `[E]`, or `node_type` with `[N]`.
    """

    def read() -> Tensor:
        sizes = [len(edges.source) for edges in graph.edges_in_each(None)]
        sizes = graph.target.sizes if key == 'node_type' else sizes
        pairs = zip(graph.stores(None), sizes, strict=True)
        parts = [_read_attribute(store, key, size) for store, size in pairs]
        if len({part.shape[1:] for part in parts if len(part) > 0}) > 1:
            raise ValueError(f"The graphs differ in the width of '{key}'")
        return torch.cat([part for part in parts if len(part) > 0] or parts[:1])

    return graph.once(key, read)


def _read_attribute(store: Store, key: str, size: int) -> Tensor:
    """Reads and checks one attribute of one graph: features `[size, e]`, or types `[size]`."""
    if key in PAIR_KEYS:
        try:
            values = as_features(store[key]).dense().detach().cpu()
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("'x'", f"'{key}'")) from None
        if values.is_floating_point() and values.isinf().any():
            raise ValueError(f"'{key}' has an infinite value")
    else:
        values = as_tensor(key, store[key]).cpu().reshape(-1)
        if values.is_floating_point() and values.frac().any():
            raise ValueError(f"'{key}' must hold integers")
        values = values.long()
    if len(values) != size:
        raise ValueError(f"'{key}' has {len(values)} rows, but needs {size}. Mend or delete it")
    return values


def varies(graph: Graph, key: str) -> bool:
    """Returns whether the `edge_attr`, `edge_type` or `node_type` of a `Data` is not constant."""
    values = attribute(graph, key).nan_to_num(0)
    return bool((values != values[:1]).any())
