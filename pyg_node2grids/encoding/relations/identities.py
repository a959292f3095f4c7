"""Vectors that stand for the nodes of a type without features.

They tie a model to the nodes of its training graph.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...features.narrow import WIDTH
from ...files import stored_as
from ...graph import Graph, Nodes, Relation
from ...graph.relations import links_of
from ..needs import UNTIE
from .hops import take

MAX_CATEGORIES = 64  # The nodes of a type that has no more are categories.
SVD_STEPS = 12


@stored_as('identities')
@dataclass(frozen=True)
class Identities:
    """A vector for each node that training had, which is found by its id or else by its row."""

    vectors: Tensor  # float16 [N, width]
    ids: tuple[str, ...] | None = None
    may_grow: bool = False  # Whether other checks show that further rows are new nodes.

    @classmethod
    def of(
        cls, nodes: Nodes, vectors: Tensor, rows: Tensor, may_grow: bool = False
    ) -> 'Identities':
        """`vectors` are those of `rows`."""
        if nodes.has_ids:
            return cls(vectors.half(), tuple(map(str, nodes.names(rows))), may_grow)
        table = vectors.new_zeros(len(nodes), vectors.size(1))
        return cls(table.index_copy_(0, rows, vectors).half(), None, may_grow)

    def __call__(self, nodes: Nodes, rows: Tensor) -> Tensor:
        """`[n, width]`, with zeros for a new node."""
        if self.ids is not None and len(nodes.sizes) == 1 and nodes.has_ids:
            # Whole numbers turn into floats when one is missing.
            place = {name.removesuffix('.0'): i for i, name in enumerate(self.ids)}
            place |= {name: i for i, name in enumerate(self.ids)}
            names = map(str, nodes.names(rows))
            found = [place.get(name, place.get(name.removesuffix('.0'), -1)) for name in names]
            if len(found) == len(nodes) > 1 and max(found) < 0:
                raise ValueError(
                    f'The model knows the nodes of {nodes.name!r} by ids such as '
                    f'{list(self.ids[:3])}, but this graph has none of those. {UNTIE}'
                )
            return take(self.vectors, torch.tensor(found, dtype=torch.long))
        count = len(self.vectors)
        for size in nodes.sizes:
            if size < count or (size > count and not self.may_grow):
                raise ValueError(
                    f'The model knows the {count:,} nodes of {nodes.name!r} by their rows, as they '
                    f'have no features, but this graph has {size:,}. {UNTIE}'
                )
        if len(nodes.sizes) > 1:
            rows = torch.cat([torch.arange(size) for size in nodes.sizes])[rows]
        return take(self.vectors, rows.masked_fill(rows >= count, -1))


def categories(graph: Graph, node_type: str, rows: Tensor) -> dict[str, Identities]:
    """For `node_type`, one column for each of `rows`, if they are few."""
    if node_type == graph.target_type or not 1 < len(rows) <= MAX_CATEGORIES:
        return {}
    return {node_type: Identities.of(graph.nodes[node_type], 2 * torch.eye(len(rows)), rows)}


def structural_vectors(graph: Graph, relations: list[Relation]) -> dict[str, Identities]:
    """For each type, its rows of the leading eigenvectors of the normalised adjacency matrix."""
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    types = list(dict.fromkeys(relation.target for relation in relations))
    sizes = [len(graph.of_type(name)) for name in types]
    start = {name: sum(sizes[:i]) for i, name in enumerate(types)}
    ends = []
    for relation in relations:
        links = links_of(graph, relation)
        ends.append([links.target + start[relation.target], links.source + start[relation.source]])
    row, col = (torch.cat(ids).numpy() for ids in zip(*ends, strict=True))
    degree = np.bincount(row, minlength=sum(sizes))
    scale = ((degree + degree.mean()) ** -0.5).astype(np.float32)  # Or small pieces would lead.
    matrix = sparse.csr_matrix((scale[row] * scale[col], (row, col)), shape=(sum(sizes),) * 2)
    rank = min(WIDTH, sum(sizes))
    vectors = randomized_svd(matrix, rank, n_iter=SVD_STEPS, random_state=0)[0]
    vectors = F.normalize(torch.from_numpy(vectors), dim=1) * rank**0.5

    return {
        name: Identities.of(graph.nodes[name], part, torch.arange(len(part)), may_grow=True)
        for name, part in zip(types, vectors.split(sizes), strict=True)
    }
