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

SVD_STEPS = 12  # The power iterations of the randomised SVD.


@stored_as('identities')
@dataclass(frozen=True)
class Identities:
    """A vector for each node that training had, which is found by its id or else by its row."""

    vectors: Tensor  # float16 [N, width]
    ids: tuple[str, ...] | None = None
    may_grow: bool = False  # Whether other checks show that further rows are new nodes.

    @classmethod
    def of(cls, nodes: Nodes, vectors: Tensor, rows: Tensor, may_grow: bool) -> 'Identities':
        """Returns the identities that give `vectors` to the `rows` of `nodes`."""
        if nodes.has_ids:
            return cls(vectors.half(), tuple(map(str, nodes.names(rows))), may_grow)
        by_row = vectors.new_zeros(len(nodes), vectors.size(1))
        return cls(by_row.index_copy_(0, rows, vectors).half(), None, may_grow)

    def __call__(self, nodes: Nodes, rows: Tensor) -> Tensor:
        """Returns the vectors of some `rows` of `nodes`, as `[n, width]`. A new node gets zeros."""
        if self.ids is not None and len(nodes.sizes) == 1 and nodes.has_ids:
            # Whole numbers turn into floats when one is missing.
            place = {name.removesuffix('.0'): i for i, name in enumerate(self.ids)}
            place |= {name: i for i, name in enumerate(self.ids)}
            names = map(str, nodes.names(rows))
            known = [place.get(name, place.get(name.removesuffix('.0'), -1)) for name in names]
            if len(known) == len(nodes) > 1 and max(known) < 0:
                raise ValueError(
                    f'The model knows the nodes of {nodes.name!r} by ids such as '
                    f'{list(self.ids[:3])}, but this graph has none of those. {UNTIE}'
                )
            return take(self.vectors, torch.tensor(known, dtype=torch.long))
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


def spectral_embedding(graph: Graph, relations: tuple[Relation, ...]) -> dict[str, Identities]:
    """Returns each type's rows of the leading eigenvectors of the normalised adjacency matrix.

    The degrees are regularised, or small components would lead (Qin and Rohe, "Regularized Spectral
    Clustering under the Degree-Corrected Stochastic Blockmodel", 2013).
    """
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    relations = tuple(relation for relation in relations if relation.most_links > 0)
    types = list(dict.fromkeys(relation.target for relation in relations))
    sizes = [len(graph.of_type(name)) for name in types]
    start = {name: sum(sizes[:i]) for i, name in enumerate(types)}
    ends = []
    for relation in relations:
        links = links_of(graph, relation)
        ends.append([links.target + start[relation.target], links.source + start[relation.source]])
    row, col = (torch.cat(ids).numpy() for ids in zip(*ends, strict=True))
    degree = np.bincount(row, minlength=sum(sizes))
    scale = ((degree + degree.mean()) ** -0.5).astype(np.float32)
    matrix = sparse.csr_matrix((scale[row] * scale[col], (row, col)), shape=(sum(sizes),) * 2)
    rank = min(WIDTH, sum(sizes))
    vectors = randomized_svd(matrix, rank, n_iter=SVD_STEPS, random_state=0)[0]
    vectors = F.normalize(torch.from_numpy(vectors), dim=1) * rank**0.5

    return {
        name: Identities.of(graph.nodes[name], part, torch.arange(len(part)), may_grow=True)
        for name, part in zip(types, vectors.split(sizes), strict=True)
    }
