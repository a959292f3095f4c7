"""Hands the effects of a grid's values on to columns that a user can read, in the user's units.

A *place* is where a node reads others: itself, its neighbours, or the end of a path of relations.
It is a sparse `[n, N]` matrix, whose rows hold the weights of a mean.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..encoding.blocks import LEVEL, STREAMS
from ..encoding.dense import Layout
from ..encoding.neighborhood import Neighborhood
from ..encoding.relations.paths import Path
from ..encoding.relations.source import Relations
from ..encoding.source import Request, SlotSource, Source
from ..encoding.streams.database import Database, remembered
from ..encoding.streams.history import Rows
from ..encoding.streams.source import Streams
from ..features import Columns, Features, ScaledFeatures, Table, subset
from ..graph import Edges
from ..graph.relations import edge_table, links_of
from ..tasks import Classes, MultiLabel, Regression, Task
from .gradients import Gradients, stream_effects

CHUNK_ELEMENTS = 2**22
HOPS = ('among neighbours', 'two hops away')
Place = Any


class Named(NamedTuple):
    """Some columns of `n` nodes. The effects of equal names add up."""

    names: list[str]
    values: Any  # [n, columns], with NaN for none.
    effects: Any  # [n, columns]


def named_columns(sources: list[Source], request: Request, found: Gradients) -> Iterator[Named]:
    """Every effect of `found`. A block that no source hands on stands under its own name."""
    graph, first = request.graph, sources[0]
    own = _place(
        torch.arange(len(request.nodes)), request.nodes, (len(request.nodes), graph.num_nodes)
    )
    left = {name: found.effects(name) for name in found.blocks}
    if isinstance(first, SlotSource):
        yield from _of_hops(first, request, found, own, left)
    else:
        left.pop('center')
        yield _of_features('{}', first.columns, graph.table, own, found.of_rows[:, 0])
    for source in sources:
        if type(source) is Relations:
            yield from Paths(source, request, found, left).named(own)
        elif isinstance(source, Streams) and source.kept:
            yield _of_streams(source, request, found)
            left = {name: left[name] for name in left.keys() - {STREAMS, LEVEL}}
    for name, effects in left.items():
        yield _without_value(name, effects.flatten(1))


def _without_value(name: str, effects: Tensor) -> Named:
    return Named([name], np.full((len(effects), 1), np.nan), effects.sum(1, keepdim=True))


def _place(
    rows: Tensor, ends: Tensor, shape: tuple[int, int], weight: Tensor | None = None
) -> Place:
    from scipy import sparse
    from sklearn.preprocessing import normalize

    values = np.ones(len(rows)) if weight is None else weight.cpu().double().numpy()
    matrix = sparse.csr_matrix((values, (rows.cpu().numpy(), ends.cpu().numpy())), shape)
    if weight is None:
        matrix.data[:] = 1  # An edge that stands twice counts once.
    return normalize(matrix, 'l1') if min(shape) > 0 else matrix


def _step(edges: Edges, num_targets: int, num_sources: int) -> Place:
    """From each node to its neighbours."""
    return _place(edges.target, edges.source, (num_targets, num_sources), edges.weight)


def _mean(place: Place, x: Features, first_token: int | None = None) -> ndarray:
    """`[n, f]`, over the values that are known. From `first_token` on, any but 0 counts as 1."""
    total, known = np.zeros((2, place.shape[0], x.width))
    ids = np.unique(place.indices)
    place = place[:, ids].tocsc()
    for part, rows in subset(x, torch.from_numpy(ids).long()).split(
        max(CHUNK_ELEMENTS // x.width, 1)
    ):
        values = rows.dense().detach().cpu().double().numpy().copy()
        if first_token is not None:
            values[:, first_token:] = values[:, first_token:] > 0
        total += place[:, part] @ np.nan_to_num(values)
        known += place[:, part] @ ~np.isnan(values)
    return total / np.where(known > 0, known, np.nan)


def _of_counts(name: str, place: Place, step: Place, effects: Tensor) -> Named:
    """The mean number of links that the nodes of `place` have in `step`."""
    return Named([name], place @ np.diff(step.indptr)[:, None].astype(float), effects[:, None])


def _of_features(name: str, columns: Columns, table: Table, place: Place, effects: Tensor) -> Named:
    """From the `[n, f]` effects of the scaled features. `name` has a gap for each one's."""
    plain = Columns(columns.schema)
    if not columns.schema.has_features:
        return Named([], np.zeros((len(effects), 0)), effects[:, :0])
    values = _mean(place, plain.features(table, may_convert=False), plain.narrow(table).width)
    joined = effects.new_zeros(values.shape).index_add_(1, columns.origins(), effects)
    for at in _categories(columns):  # The category that a node has gets the effect of all.
        has = torch.from_numpy(values[:, at] == 1)
        merged = has * joined[:, at].sum(1, keepdim=True)
        joined[:, at] = merged.where(has.sum(1, keepdim=True) == 1, joined[:, at])
    before, _, after = name.partition('{}')
    return Named([before + each + after for each in plain.names()], values, joined)


def _categories(columns: Columns) -> list[list[int]]:
    """For each column of categories, the places of its features among those of the schema."""
    found = defaultdict(list)
    for i, (name, column) in enumerate(columns.schema.values().items()):
        if name != column:
            found[column].append(i)
    start = max(len(columns.schema.values()), 1)
    for each in columns.schema.vocabularies:
        if each.kind.endswith('category'):
            found[each.column] = list(range(start, start + len(each.tokens)))
        start += len(each.tokens)
    return list(found.values())


def _through_basis(columns: Columns, table: Table, place: Place, gradients: Tensor) -> Tensor:
    """`[n, f]`: the effects of the features in the mean components, which are linear in them."""
    assert columns.basis is not None
    scaled = ScaledFeatures(columns.features(table, may_convert=False), columns.scaler)
    return (
        gradients
        @ columns.basis.float()
        * torch.from_numpy(_mean(place, scaled)).nan_to_num().float()
    )


def _of_labels(where: str, task: Task, block: Tensor, effects: Tensor) -> Named:
    """`block` has the mean known label less the typical one, and the log count, `[n, c + 1]`."""
    count = block[:, -1:].expm1()
    means = (block[:, :-1] + task.typical_input()).where(count > 0, torch.nan)
    means = (means + 1) / 2 if isinstance(task, MultiLabel) else task.decode(means)
    outputs = task.names or range(task.out_channels)
    names = [f'share of label={output} {where}' for output in outputs]
    if isinstance(task, Regression):
        names = [f'mean {output if task.names else "label"} {where}' for output in outputs]
    if isinstance(task, Classes) and task.out_channels == 2:  # One tells the other.
        names, means = [names[1]] * 2, means[:, [1, 1]]
    return Named(
        [*names, f'number of known labels {where}'], torch.cat([means, count], dim=1), effects
    )


def _of_hops(
    source: SlotSource, request: Request, found: Gradients, own: Place, left: dict[str, Tensor]
) -> Iterator[Named]:
    """A plain graph's own features and two hops. It takes their blocks from `left`."""
    graph, columns, task = request.graph, source.columns, request.task
    edges = graph.edges(request.settings.flow)
    edges = edges if source.is_weighted else edges._replace(weight=None)
    step = _step(
        edges.apply(lambda t: t[edges.source != edges.target]), graph.num_nodes, graph.num_nodes
    )
    places = [own @ step, own @ step @ step]
    weights = request.topology().slots(request.nodes, request.k).pool_weights().cpu()
    pools = (weights[:, 1:] > 0).float().transpose(1, 2)  # [n, 2, k]: the slots of each hop.
    of_rows = found.of_rows.clone()
    of_own, of_hops = of_rows[:, 0], pools @ of_rows[:, 1:]

    if isinstance(source, Neighborhood):
        layout = Layout.of(0, source.channels)
        width, counts = 1 + layout.card_components, source.num_counts
        on_slots = found.on_blocks['slots'].columns
        assert on_slots is not None and task is not None
        of_slots = left.pop('slots')
        of_labels, of_cards = of_slots.tensor_split([layout.labels + layout.card_labels], dim=2)
        of_degrees = (pools @ of_cards[..., :1])[..., 0]
        of_degrees[:, 1] += of_cards[..., width : width + 1].sum((1, 2))
        yield _of_counts('number of neighbours', own, step, left.pop('center')[:, 0, 0])
        if (basis := columns.basis) is not None:
            of_degrees += left.pop('summaries')[..., 0]
            on_cards = basis[: max(width - counts, 0)]
            of_own += found.on_blocks['center'].values[:, 0, counts:] @ on_cards * found.rows[:, 0]
            of_hops += pools @ (on_slots[..., counts:width] @ on_cards * found.rows[:, 1:])
            on_means = found.on_blocks['summaries'].values[..., counts:].clone()
            on_means[:, 1, : len(on_cards)] += on_slots[..., width + counts :].sum(1)
            for hop, place in enumerate(places):
                of_hops[:, hop] += _through_basis(columns, graph.table, place, on_means[:, hop])
        if layout.labels:
            by_hop = left.pop('labels') + pools @ of_labels[..., : layout.labels]
            by_hop[:, 1, : layout.card_labels] += of_labels[..., layout.labels :].sum(1)
        for hop, where in enumerate(HOPS):
            yield _of_counts(f'mean degree {where}', places[hop], step, of_degrees[:, hop])
            if layout.labels:
                yield _of_labels(where, task, found.blocks['labels'].values[:, hop], by_hop[:, hop])

    yield _of_features('{}', columns, graph.table, own, of_own)
    for hop, where in enumerate(HOPS):
        yield _of_features(
            f'mean of {{}} {where}', columns, graph.table, places[hop], of_hops[:, hop]
        )


class Paths:
    """The paths of `Relations`. It takes their blocks from `left`.

    Each path has a row of values: the number of links, the columns of its last edges, and those of
    the nodes at its end. Blocks of means and cards hold the first of those.
    """

    def __init__(
        self, source: Relations, request: Request, found: Gradients, left: dict[str, Tensor]
    ) -> None:
        self.source, self.request, self.found, self.left = source, request, found, left
        self.graph, n = request.graph, len(request.nodes)
        self.num_labels = 1 + (request.task.out_channels if request.task else 0)
        # The effects, and then the gradients.
        self.rows = {
            path: torch.zeros(2, n, self._widths(path).sum()) for path in ((), *source.paths)
        }
        self.labels = {path: torch.zeros(n, self.num_labels) for path in source.paths}
        self._add('own columns', [((), 1, None)])
        for path in source.paths:
            name, lead = source.name(path), int(self._widths(path)[:2].sum())
            self._add(f'{name}: means', [(path, 0, None), (path, lead, None)])  # Then the sums.
            self._add(f'{name}: activity', [(path, 0, 1)])
            if f'{name}: labels' in left:
                self.labels[path] += left.pop(f'{name}: labels').sum(1)
            if f'{name}: slots' in left:
                self._add_slots(path, lead)

    def _end(self, path: Path) -> str:
        return self.source.relations[path[-1]].source if path else self.graph.target_type

    def _columns(self, path: Path) -> tuple[Columns | None, Columns | None]:
        """Those of its last edges, and of the nodes at its end."""
        edges = self.source.edges.get(self.source.relations[path[-1]].store) if path else None
        return edges, self.source.nodes.get(self._end(path))

    def _widths(self, path: Path) -> ndarray:
        """Of the count, the edges' columns, `node_type`, the nodes' columns and their identities."""
        edges, nodes = (
            0 if c is None or c.basis is None else len(c.basis) for c in self._columns(path)
        )
        known = self.source.identities.get(self._end(path))
        return np.array(
            [1, edges, len(self.source.node_types), nodes, known.vectors.size(1) if known else 0]
        )

    def _add(self, block: str, parts: list[tuple[Path, int, int | None]], skip: int = 0) -> None:
        """After `skip` values come `parts`: a path, a place in its row, and a count."""
        if block not in self.left:
            return
        values = torch.stack([self.left.pop(block), self.found.on_blocks[block].values]).sum(2)[
            ..., skip:
        ]
        for path, start, count in parts:
            row = self.rows[path][..., start:][..., :count][..., : values.size(2)]
            row += values[..., : row.size(2)]
            values = values[..., row.size(2) :]

    def _add_slots(self, path: Path, lead: int) -> None:
        block, narrow = (
            f'{self.source.name(path)}: slots',
            1 + 2 * self.request.settings.card_channels,
        )
        beyond = [other for other in self.source.paths if other[:1] == path]
        num_labels = self.found.blocks[block].channels().labels
        labelled = [p for p in beyond if len(p) <= 2 and self._end(p) == self.graph.target_type]
        for i, other in enumerate(labelled if num_labels else ()):
            self.labels[other] += self.left[block].sum(1)[:, i * self.num_labels :][
                :, : self.num_labels
            ]
        cards = [(other, lead * (other == path), narrow) for other in beyond]
        self._add(block, [*cards, (path, 1, lead - 1)], num_labels)

    def named(self, own: Place) -> Iterator[Named]:
        source, graph = self.source, self.graph
        places: dict[Path, Place] = {(): own}
        for path, row in self.rows.items():
            count, of_edges, of_types, of_nodes, of_ids = row.split(
                self._widths(path).tolist(), dim=2
            )
            (edges, nodes), name, end = (
                self._columns(path),
                source.name(path),
                graph.of_type(self._end(path)),
            )
            if path:
                relation, before = source.relations[path[-1]], places[path[:-1]]
                links = links_of(graph, relation, edges is not None)
                step = _step(links, before.shape[1], len(end))
                places[path] = before @ step
                yield _of_counts(
                    f'{"mean " * (len(path) > 1)}number of {name}', before, step, count[0, :, 0]
                )
                if edges is not None and (
                    table := edge_table(graph, relation.store, source.edge_keys[relation.store])
                ):
                    assert links.row is not None
                    place = before @ _step(
                        links._replace(source=links.row), before.shape[1], table.num_rows
                    )
                    yield _of_narrow(
                        f'mean of {{}} on the links to {name}', edges, table, place, of_edges
                    )
            is_one = all(source.relations[i].is_join for i in path)
            template = (
                '{}' if not path else f'{name}.{{}}' if is_one else f'mean of {{}} among {name}'
            )
            if nodes is not None and len(end) > 0:
                yield _of_narrow(template, nodes, end.table, places[path], of_nodes)
            for what, effects in (('node_type', of_types[0]), ('identity', of_ids[0])):
                if effects.size(1) > 0:
                    yield _without_value(f'{what} of {name}' if path else what, effects)
            if (
                block := self.found.blocks.get(f'{name}: labels')
            ) is not None and self.request.task:
                yield _of_labels(
                    f'among {name}', self.request.task, block.values[:, 0], self.labels[path]
                )


def _of_narrow(name: str, columns: Columns, table: Table, place: Place, found: Tensor) -> Named:
    """From `[2, n, d]` effects and gradients. A column is one feature, or a component of many."""
    assert columns.basis is not None
    is_used = columns.basis != 0
    is_one = is_used.sum(1) == 1
    effects = (found[0] * is_one) @ is_used.float()
    if not is_one.all():
        effects += _through_basis(columns, table, place, found[1] * ~is_one)
    return _of_features(name, columns, table, place, effects)


class InUnits(Database):
    """Its labels are the user's own, and not scaled and clipped as a net reads them."""

    @remembered
    def labels(self) -> ndarray:
        target, task = self.graph.target, self.task
        if task is None or not target.has('y'):
            return super().labels()
        labels = task.decode(task.targets(task.encode(target.labels(torch.arange(len(target))))))
        return np.pad(labels.numpy(), ((0, 1), (0, 0)), constant_values=np.nan)

    def typical_labels(self) -> ndarray:
        assert self.task is not None
        return self.task.decode(torch.tensor(self.task.prior)).numpy()


def _of_streams(source: Streams, request: Request, found: Gradients) -> Named:
    graph, settings, nodes = request.graph, request.settings, request.nodes.numpy()
    db = graph.once(
        ('in units', id(source.rules)),
        lambda: InUnits(graph, source.rules, request.task, settings.label_delay, settings.missing),
    )
    made = dict(Rows(db, db.target, nodes, db.asked[nodes], asks=True).make(source.kept))
    values = np.stack([made[column] for column in source.kept], axis=1)
    return Named(source.names(), values, stream_effects(source, request, found))
