"""The narrow columns by which a node or an edge stands in means and on cards.

They come from its features. A type without any may get identities, which tie a model to the nodes
of its training graph.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...checks import naming
from ...devices import CPU
from ...features import Columns, Scaler, Schema, Table, subset
from ...features.columns import leading_components, shuffled_rows
from ...features.scaling import column_statistics
from ...graph import Graph, Nodes, Relation
from ...graph.relations import links_of
from ..needs import UNTIE
from .hops import allocate, take

WIDTH, BAG_WIDTH = 64, 128  # The most columns, of a table and of a bag of words.
MIN_COMPONENTS = 16  # If there are more features, so many columns are left for what is no number.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27
LIMIT = 16  # In spreads of a column.
RARE_SHARE = 0.05
RARE_SPREAD = 0.25  # A rare category or token is not blown up to the spread of a number.
MAX_CATEGORIES = 64  # The nodes of a type that has no more are categories.
SVD_STEPS = 12


def narrow_columns(columns: Columns, table: Table | None, rows: Tensor) -> Tensor:
    """float16 `[n, components]`, or zeros. No bit of a row depends on which others are read."""
    assert columns.basis is not None and columns.offset is not None
    out = allocate((len(rows), len(columns.basis)), torch.half)
    if table is None:
        return out
    x = subset(columns.features(table, may_convert=False), rows)
    basis = columns.basis.double()
    for part, features in x.chunks(CPU):
        values = columns.scaler(features).project(basis) - columns.offset
        if not (is_finite := values.sum(1).isfinite()).all():
            table.refuse_row(int(rows[part][~is_finite][0]))
        out[part] = values.clamp_(-LIMIT, LIMIT)
    return out


def fit_columns(
    table: Table, schema: Schema, rows: Tensor, scaling: str, missing: str
) -> tuple[Columns, Columns]:
    """Learns from `rows` alone how to read the features: as few columns, and at full width.

    Numbers stay columns of their own while there is room. The rest become components.
    """
    given = table.read(schema)[0]
    most = FIT_ROWS if given.is_sparse else min(FIT_ROWS, FIT_ELEMENTS // given.width)
    rows = rows[:: max(math.ceil(len(rows) / most), 1)]
    sample = table.take(rows)
    with naming(table.name):
        whole = Columns.fit(sample, schema, scaling, missing)
    x = whole.features(sample).apply(Tensor.cpu)

    def with_basis(scaler: Scaler, basis: Tensor, rescales: bool) -> tuple[Columns, Columns]:
        """Centres the columns. If it `rescales`, their mean square becomes 1 as well."""
        values = scaler(shuffled_rows(x, torch.Generator().manual_seed(0))).project(basis.double())
        offset = values.mean(0)
        size = 1.0
        if rescales and len(basis) > 0:
            size = max(float((values - offset).square().mean().sqrt()), 1e-6)
        return replace(whole, scaler=scaler, basis=basis / size, offset=offset / size), whole

    if whole.scaler.norm > 0:
        return with_basis(whole.scaler, leading_components(x, whole.scaler, BAG_WIDTH, 0), True)

    statistics = column_statistics(x)
    is_live = statistics.low < statistics.high
    is_flag = (statistics.low == 0) & (statistics.high == 1)
    is_flag &= (statistics.mean * statistics.num_rows).isclose(statistics.num_nonzero)
    is_flag |= torch.arange(x.width) >= whole.narrow(sample).width  # The tokens.
    is_rare = is_live & ~is_flag & (statistics.num_nonzero < RARE_SHARE * statistics.num_rows)
    if is_rare.sum() > WIDTH - MIN_COMPONENTS:  # So many are counts of words, and no measurements.
        is_flag |= is_rare
    spread = torch.where(is_flag, statistics.spread.clamp(min=RARE_SPREAD), statistics.spread)
    scaler = Scaler(None if x.is_sparse else statistics.mean, torch.where(is_live, 1 / spread, 0))

    numbers = (is_live & ~is_flag).nonzero().view(-1)
    if is_live.sum() > WIDTH and len(numbers) > WIDTH - MIN_COMPONENTS:
        return with_basis(scaler, leading_components(x, scaler, WIDTH, 0), True)
    assert scaler.scale is not None
    others = replace(scaler, scale=scaler.scale * is_flag)
    rank = WIDTH - len(numbers)
    components = leading_components(x, others, rank, rank if is_live.sum() <= WIDTH else 0)
    basis = torch.cat([(numbers[:, None] == torch.arange(x.width)).float(), components])
    return with_basis(scaler, basis, False)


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
