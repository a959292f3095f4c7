"""Columns for types without features. They tie a model to the nodes of its training graph."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.ids import has_ids, node_names
from ...graph.relations import Relation
from ...graph.typed_graph import TypedGraph
from ...typing import Stored
from .columns import WIDTH
from .hops import take

MAX_CATEGORIES = 64  # The nodes of a type that has no more are categories.
POWER_STEPS = 12
SAMPLE_LINKS = 256
CURE = "To train a model for other graphs, give each type an 'x', if only of ones"


@dataclass(frozen=True)
class Identities:
    """A vector for each node that training had, which is found by its id or else by its row."""

    vectors: Tensor  # float16 [N, width]
    ids: tuple[str, ...] | None = None
    may_grow: bool = False  # Whether other checks show that further rows are new nodes.

    @classmethod
    def of(cls, graph: TypedGraph, node_type: str, vectors: Tensor, rows: Tensor) -> 'Identities':
        """`vectors` are those of `rows`."""
        view = graph.views(node_type)[0]
        if has_ids(view):
            return cls(vectors.half(), tuple(map(str, node_names(view, rows))))
        table = vectors.new_zeros(graph.num_nodes(node_type), vectors.size(1))
        return cls(table.index_copy_(0, rows, vectors).half())

    def __call__(self, graph: TypedGraph, node_type: str, nodes: Tensor) -> Tensor:
        """`[n, width]`, with zeros for a new node."""
        views = graph.views(node_type)
        if self.ids is not None and len(views) == 1 and has_ids(views[0]):
            place = {name: i for i, name in enumerate(self.ids)}
            found = [place.get(str(name), -1) for name in node_names(views[0], nodes)]
            return take(self.vectors, torch.tensor(found, dtype=torch.long))
        count = len(self.vectors)
        for size in graph.sizes(node_type):
            if size < count or (size > count and not self.may_grow):
                raise ValueError(
                    f'The model knows the {count:,} nodes of {node_type!r} by their rows, as they '
                    f'have no features, but this graph has {size:,}. {CURE}'
                )
        if len(views) > 1:
            nodes = torch.cat([torch.arange(size) for size in graph.sizes(node_type)])[nodes]
        return take(self.vectors, nodes.masked_fill(nodes >= count, -1))

    def to_dict(self) -> Stored:
        return {'vectors': self.vectors, 'ids': self.ids, 'may_grow': self.may_grow}


def categories(graph: TypedGraph, node_type: str, rows: Tensor) -> Identities | None:
    """One column for each of `rows`, if they are few."""
    if node_type == graph.target or not 1 < len(rows) <= MAX_CATEGORIES:
        return None
    return Identities.of(graph, node_type, 2 * torch.eye(len(rows)), rows)


def structural_vectors(graph: TypedGraph, relations: list[Relation]) -> dict[str, Identities]:
    """For each type, its rows of the leading eigenvectors of the normalised adjacency matrix."""
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    types = list(dict.fromkeys(relation.target for relation in relations))
    sizes = [graph.num_nodes(name) for name in types]
    start = {name: sum(sizes[:i]) for i, name in enumerate(types)}
    ends = []
    for relation in relations:
        links = graph.links(relation)
        ends.append([links.target + start[relation.target], links.source + start[relation.source]])
    row, col = (torch.cat(ids).numpy() for ids in zip(*ends, strict=True))
    degree = np.bincount(row, minlength=sum(sizes))
    scale = ((degree + degree.mean()) ** -0.5).astype(np.float32)  # Or small pieces would lead.
    matrix = sparse.csr_matrix((scale[row] * scale[col], (row, col)), shape=(sum(sizes),) * 2)
    rank = min(WIDTH, sum(sizes))
    vectors = randomized_svd(matrix, rank, n_iter=POWER_STEPS, random_state=0)[0]
    vectors = F.normalize(torch.from_numpy(vectors), dim=1) * rank**0.5

    found = {}
    for name, part in zip(types, vectors.split(sizes), strict=True):
        known = Identities.of(graph, name, part, torch.arange(len(part)))
        found[name] = Identities(known.vectors, known.ids, may_grow=True)
    return found


def sample_links(graph: TypedGraph, relation: Relation) -> Tensor:
    """Some links, each packed into one integer, by which `check_same_nodes` knows the graph."""
    links = graph.links(relation)
    stride = max(len(links.source) // SAMPLE_LINKS, 1)
    return links.source[::stride] << 32 | links.target[::stride]


def check_same_nodes(graph: TypedGraph, relation: Relation, sample: Tensor) -> None:
    """The graph may have changed, but its nodes must have kept their rows."""
    links = graph.links(relation)
    is_kept = torch.isin(sample, links.source << 32 | links.target)
    if len(graph.wholes) > 1 or is_kept.float().mean() < 0.5:
        raise ValueError(
            'No type had features in training, so the model knows nodes by their place in that '
            f'graph. This graph lacks most of its edges, so it seems to be another. {CURE}'
        )
