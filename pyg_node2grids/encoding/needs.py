"""What a model needs of a later graph. The columns of a type are checked where they are read."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch_geometric.typing import EdgeType

from ..checks import naming
from ..files import checksum, stored_as
from ..graph import LOW, Graph
from ..graph.edges import connectivity_key
from ..graph.relations import attribute

SAMPLE_LINKS = 256
UNTIE = "To train a model for other graphs, give each type an 'x', if only of ones"
LinkSample = tuple[Tensor, str | None]  # Packed links, and a hash of the features at their ends.


@stored_as('needs')
@dataclass(frozen=True)
class Needs:
    """What the sources have read of the training graph, and so expect of a later one.

    Attributes:
        attributes: The attributes that are read with each type of edge. The one type of a `Data` is
            `None`.
        edge_types: The values of `edge_type` on a `Data`.
        known_links: A sample of each type of edge that leads to nodes which are known by their row.
    """

    attributes: dict[EdgeType | None, tuple[str, ...]] = field(default_factory=dict)
    edge_types: tuple[int, ...] = ()
    known_links: dict[EdgeType, LinkSample] = field(default_factory=dict)

    def __or__(self, other: 'Needs') -> 'Needs':
        """Joins the needs of a source of slots, which are only attributes, with the next one's."""
        theirs = other.attributes
        joined = {key: (*names, *theirs.get(key, ())) for key, names in self.attributes.items()}
        return replace(other, attributes=theirs | joined)

    def check(self, graph: Graph, has_table: bool) -> None:
        """Raises a `ValueError` if `graph` lacks something. With a table, it needs no edges."""
        if not has_table:
            for edge_type, keys in self.attributes.items():
                with naming(edge_type):
                    _check_attributes(graph, edge_type, keys)
        if self.edge_types and len(graph.stored_edges(None).source) > 0:
            types = attribute(graph, 'edge_type')
            if new := types[~torch.isin(types, torch.tensor(self.edge_types))].unique().tolist():
                raise ValueError(
                    f"Training had no 'edge_type' {new[:10]}. Drop those edges, or train anew"
                )
        for edge_type, (sample, features) in self.known_links.items():
            _check_same_nodes(graph, edge_type, sample, features)


def _check_attributes(graph: Graph, edge_type: EdgeType | None, keys: tuple[str, ...]) -> None:
    """Checks that each graph has the edges of `edge_type`, and with them the attributes `keys`."""
    for store, edges in zip(graph.stores(edge_type), graph.edges_in_each(edge_type), strict=True):
        if connectivity_key(store) is None:
            raise ValueError(
                'The model was trained with these edges, but this graph lacks them. If there are '
                "none, give them an empty 'edge_index'"
            )
        given = {*store, 'edge_weight'} if edges.weight is not None else store
        lacking = [key for key in keys if key not in given]
        if lacking and (len(edges.source) > 0 or 'node_type' in lacking):
            raise ValueError(f'The model was trained with {lacking}, but this graph lacks them')


def sample_links(graph: Graph, edge_type: EdgeType) -> LinkSample:
    """Returns some links, by which a later graph shows that its nodes have kept their rows."""
    links = _packed_links(graph, edge_type)
    sample = links[:: max(len(links) // SAMPLE_LINKS, 1)].clone()
    return sample, _features_at(graph, edge_type, sample)


def _packed_links(graph: Graph, edge_type: EdgeType) -> Tensor:
    """Returns each edge of one type as the integer `source << 32 | target`."""
    edges = graph.stored_edges(edge_type)
    return (edges.source.long() << 32 | edges.target.long()).cpu()


def _features_at(graph: Graph, edge_type: EdgeType, sample: Tensor) -> str | None:
    """Returns a hash of the features at the first end of the `sample` that has any, or `None`."""
    for name, rows in zip(edge_type[::2], (sample >> 32, sample & LOW), strict=True):
        x = graph.of_type(name).raw.parts[0].x
        if x is not None:
            return checksum(x.take(rows[rows < x.num_rows]).dense().float())
    return None


def _check_same_nodes(
    graph: Graph, edge_type: EdgeType, sample: Tensor, features: str | None
) -> None:
    """Refuses a graph that has lost most of the `sample`, as its nodes seem to be renumbered.

    A graph with other `features` at those rows passes, since other nodes may well have other links.
    """
    links = _packed_links(graph, edge_type)
    if len(links) == 0 or features not in (None, _features_at(graph, edge_type, sample)):
        return
    is_alone = graph.num_graphs == 1 or features is not None
    if not is_alone or torch.isin(sample, links).float().mean() < 0.5:
        raise ValueError(
            'The model knows nodes without features by their rows in the training graph. This '
            f'graph lacks most of its edges {edge_type}, so it seems to number them anew. {UNTIE}'
        )
