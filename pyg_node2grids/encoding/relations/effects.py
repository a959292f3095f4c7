"""Hands the effects of the blocks of relations on to named columns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...features import Columns, RawFeatures
from ...graph.relations import edge_features, links_of
from .. import effects
from ..effects import Gradients, Named, Place
from ..request import Request
from .paths import Metapath

if TYPE_CHECKING:
    from .source import Relations

# A run of a block's values: their metapath, where they start in its row, and how many they are at
# most. `None` is the rest of the row.
Segment = tuple[Metapath, int, int | None]


class PathEffects:
    """Collects the effects of the blocks of `Relations` by metapath, and takes them out of `left`.

    Each path has a row of values: the number of links, the columns of its last edges, and those of
    the nodes at its end. Blocks of means and of cards are made of segments of such rows.

    Attributes:
        rows: The effects and then the gradients of each path's row, of shape `[2, n, width]`.
        labels: The effects of the labels at each path's end, of shape `[n, c + 1]`.
        places: The place at the end of each path that `named` has reached.
    """

    def __init__(
        self, source: 'Relations', request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> None:
        self.source = source
        self.request = request
        self.gradients = gradients
        self.left = left
        n, paths = len(request.nodes), source.paths
        self.num_labels = 1 + (request.task.out_channels if request.task else 0)
        self.rows = {path: torch.zeros(2, n, sum(self._widths(path))) for path in ((), *paths)}
        self.labels = {path: torch.zeros(n, self.num_labels) for path in paths}
        self.places: dict[Metapath, Place] = {}
        self._add('own columns', [((), 1, None)])
        for path in paths:
            name = source.name(path)
            lead = sum(self._widths(path)[:2])  # The count and the edges' columns.
            self._add(f'{name}: means', [(path, 0, None), (path, lead, None)])  # Means, then sums.
            self._add(f'{name}: activity', [(path, 0, 1)])
            if f'{name}: labels' in left:
                self.labels[path] += left.pop(f'{name}: labels').sum(1)
            if f'{name}: slots' in left:
                self._add_slots(path, lead)

    def _end(self, path: Metapath) -> str:
        """Returns the type of the nodes at the end of `path`."""
        return self.source.relations[path[-1]].source if path else self.request.graph.target_type

    def _widths(self, path: Metapath) -> list[int]:
        """Returns the widths of the parts of a path's row.

        The parts are the count, the edges' columns, `node_type`, the nodes' columns and identities.
        """
        source, end = self.source, self._end(path)
        edges = source.edges.get(source.relations[path[-1]].store) if path else None
        num_ids = source.identities[end].vectors.size(1) if end in source.identities else 0
        return [1, _width(edges), len(source.node_types), _width(source.nodes.get(end)), num_ids]

    def _add(self, block: str, segments: list[Segment], skip: int = 0) -> None:
        """Adds a block, if it exists, to the rows. Its `segments` follow `skip` other values."""
        if block not in self.left:
            return
        both = torch.stack([self.left.pop(block), self.gradients.on_blocks[block].values])
        values = both.sum(2)[..., skip:]
        for path, start, count in segments:
            width = values.size(2) if count is None else min(count, values.size(2))
            row = self.rows[path][..., start : start + width]
            row += values[..., : row.size(2)]
            values = values[..., row.size(2) :]

    def _add_slots(self, path: Metapath, lead: int) -> None:
        """Adds a block of slots, which has labels, then cards, and then the edges' columns."""
        block = f'{self.source.name(path)}: slots'
        beyond = [other for other in self.source.paths if other[:1] == path]
        label_width = self.gradients.blocks[block].channels().labels
        if label_width > 0:
            labelled = [p for p in beyond if len(p) <= 2 and self._end(p) == self._end(())]
            of_labels = self.left[block].sum(1).split(self.num_labels, dim=1)
            for other, part in zip(labelled, of_labels, strict=False):
                self.labels[other] += part
        on_card = 1 + 2 * self.request.settings.card_channels
        cards = [(other, lead if other == path else 0, on_card) for other in beyond]
        self._add(block, [*cards, (path, 1, lead - 1)], label_width)

    def named(self) -> Iterator[Named]:
        """Yields the columns of each path: those of its links, of its nodes, and of its labels."""
        source, graph, task = self.source, self.request.graph, self.request.task
        self.places[()] = effects.own_place(self.request.nodes, graph.num_nodes)
        for path, row in self.rows.items():
            of_count, of_edges, of_types, of_nodes, of_ids = row.split(self._widths(path), dim=2)
            name, end = source.name(path), graph.of_type(self._end(path))
            template = '{}'
            if path:
                yield from self._follow(path, of_count, of_edges)
                is_join = all(source.relations[i].is_join for i in path)
                template = f'{name}.{{}}' if is_join else f'mean of {{}} among {name}'
            if (columns := source.nodes.get(self._end(path))) is not None and len(end) > 0:
                yield _of_narrow(template, columns, end.raw, self.places[path], of_nodes)
            for what, part in (('node_type', of_types[0]), ('identity', of_ids[0])):
                if part.size(1) > 0:
                    yield effects.without_value(f'{what} of {name}' if path else what, part)
            block = self.gradients.blocks.get(f'{name}: labels')
            if block is not None and task is not None:
                means = block.values[:, 0]
                yield effects.of_labels(f'among {name}', task, means, self.labels[path])

    def _follow(self, path: Metapath, of_count: Tensor, of_edges: Tensor) -> Iterator[Named]:
        """Finds the place at the end of `path`, and yields the columns of its last links."""
        source, graph, name = self.source, self.request.graph, self.source.name(path)
        relation, before = source.relations[path[-1]], self.places[path[:-1]]
        columns = source.edges.get(relation.store)
        links = links_of(graph, relation, columns is not None)
        step = effects.step_of(links, before.shape[1], len(graph.of_type(relation.source)))
        self.places[path] = before @ step
        count_name = f'mean number of {name}' if len(path) > 1 else f'number of {name}'
        yield effects.of_counts(count_name, before, step, of_count[0, :, 0])
        if columns is None:
            return
        if raw := edge_features(graph, relation.store, source.edge_keys[relation.store]):
            assert links.row is not None
            to_edges = links._replace(source=links.row)  # Each link leads to its row of features.
            place = before @ effects.step_of(to_edges, before.shape[1], raw.num_rows)
            yield _of_narrow(f'mean of {{}} on the links to {name}', columns, raw, place, of_edges)


def _width(columns: Columns | None) -> int:
    """Returns the number of narrow columns of a type, which is 0 if it has no features."""
    return 0 if columns is None or columns.basis is None else len(columns.basis)


def _of_narrow(name: str, columns: Columns, raw: RawFeatures, place: Place, row: Tensor) -> Named:
    """Returns the user's features, from the `[2, n, d]` effects and gradients of narrow columns.

    A column that is one feature passes its effect on. A component of many features passes its
    gradient on, through the basis.
    """
    assert columns.basis is not None
    is_used = columns.basis != 0
    is_one = is_used.sum(1) == 1
    by_feature = (row[0] * is_one) @ is_used.float()
    if not is_one.all():
        by_feature += effects.through_basis(columns, raw, place, row[1] * ~is_one)
    return effects.of_features(name, columns, raw, place, by_feature)
