"""Hands the effects of the blocks of relations on to named columns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...features import Columns, RawFeatures
from ...graph.relations import edge_features, links_of
from ..effects import (
    Gradients,
    Named,
    Place,
    of_counts,
    of_features,
    of_labels,
    own_place,
    step_of,
    through_basis,
    without_value,
)
from ..request import Request
from .paths import Metapath

if TYPE_CHECKING:
    from .source import Relations


class PathEffects:
    """The paths of `Relations`. It takes their blocks from `left`.

    Each path has a row of values: the number of links, the columns of its last edges, and those of
    the nodes at its end. Blocks of means and cards hold the first of those.
    """

    def __init__(
        self, source: 'Relations', request: Request, found: Gradients, left: dict[str, Tensor]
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

    def _end(self, path: Metapath) -> str:
        return self.source.relations[path[-1]].source if path else self.graph.target_type

    def _columns(self, path: Metapath) -> tuple[Columns | None, Columns | None]:
        """Those of its last edges, and of the nodes at its end."""
        edges = self.source.edges.get(self.source.relations[path[-1]].store) if path else None
        return edges, self.source.nodes.get(self._end(path))

    def _widths(self, path: Metapath) -> ndarray:
        """Of the count, the edges' columns, `node_type`, and the nodes' columns and identities."""
        edges, nodes = (
            0 if c is None or c.basis is None else len(c.basis) for c in self._columns(path)
        )
        known = self.source.identities.get(self._end(path))
        return np.array(
            [1, edges, len(self.source.node_types), nodes, known.vectors.size(1) if known else 0]
        )

    def _add(
        self, block: str, parts: list[tuple[Metapath, int, int | None]], skip: int = 0
    ) -> None:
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

    def _add_slots(self, path: Metapath, lead: int) -> None:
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

    def named(self) -> Iterator[Named]:
        source, graph = self.source, self.graph
        places: dict[Metapath, Place] = {(): own_place(self.request.nodes, graph.num_nodes)}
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
                step = step_of(links, before.shape[1], len(end))
                places[path] = before @ step
                yield of_counts(
                    f'{"mean " * (len(path) > 1)}number of {name}', before, step, count[0, :, 0]
                )
                if edges is not None and (
                    table := edge_features(graph, relation.store, source.edge_keys[relation.store])
                ):
                    assert links.row is not None
                    place = before @ step_of(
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
                yield _of_narrow(template, nodes, end.raw, places[path], of_nodes)
            for what, effects in (('node_type', of_types[0]), ('identity', of_ids[0])):
                if effects.size(1) > 0:
                    yield without_value(f'{what} of {name}' if path else what, effects)
            if (
                block := self.found.blocks.get(f'{name}: labels')
            ) is not None and self.request.task:
                yield of_labels(
                    f'among {name}', self.request.task, block.values[:, 0], self.labels[path]
                )


def _of_narrow(
    name: str, columns: Columns, table: RawFeatures, place: Place, found: Tensor
) -> Named:
    """From `[2, n, d]` effects and gradients. A column is one feature, or a component of many."""
    assert columns.basis is not None
    is_used = columns.basis != 0
    is_one = is_used.sum(1) == 1
    effects = (found[0] * is_one) @ is_used.float()
    if not is_one.all():
        effects += through_basis(columns, table, place, found[1] * ~is_one)
    return of_features(name, columns, table, place, effects)
