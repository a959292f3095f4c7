"""Hands the effects of a grid's values on to named columns, source by source."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...encoding.blocks import LEVEL, STREAMS
from ...encoding.dense import Layout
from ...encoding.neighborhood import Neighborhood
from ...encoding.relations.source import Relations
from ...encoding.source import Request, SlotSource, Source
from ...encoding.streams.database import Database, remembered
from ...encoding.streams.history import Rows
from ...encoding.streams.source import Streams
from .gradients import Gradients, stream_effects
from .paths import Paths
from .places import (
    Named,
    Place,
    of_counts,
    of_features,
    of_labels,
    place_of,
    step_of,
    through_basis,
    without_value,
)

HOPS = ('among neighbours', 'two hops away')


def named_columns(sources: list[Source], request: Request, found: Gradients) -> Iterator[Named]:
    """Every effect of `found`. A block that no source hands on stands under its own name."""
    graph, first = request.graph, sources[0]
    own = place_of(
        torch.arange(len(request.nodes)), request.nodes, (len(request.nodes), graph.num_nodes)
    )
    left = {name: found.effects(name) for name in found.blocks}
    if isinstance(first, SlotSource):
        yield from _of_hops(first, request, found, own, left)
    else:
        left.pop('center')
        yield of_features('{}', first.columns, graph.table, own, found.of_rows[:, 0])
    for source in sources:
        if type(source) is Relations:
            yield from Paths(source, request, found, left).named(own)
        elif isinstance(source, Streams) and source.kept:
            yield _of_streams(source, request, found)
            left = {name: left[name] for name in left.keys() - {STREAMS, LEVEL}}
    for name, effects in left.items():
        yield without_value(name, effects.flatten(1))


def _of_hops(
    source: SlotSource, request: Request, found: Gradients, own: Place, left: dict[str, Tensor]
) -> Iterator[Named]:
    """A plain graph's own features and two hops. It takes their blocks from `left`."""
    graph, columns, task = request.graph, source.columns, request.task
    edges = graph.edges(request.settings.flow)
    edges = edges if source.is_weighted else edges._replace(weight=None)
    step = step_of(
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
        of_known, of_cards = of_slots.tensor_split([layout.labels + layout.card_labels], dim=2)
        of_degrees = (pools @ of_cards[..., :1])[..., 0]
        of_degrees[:, 1] += of_cards[..., width : width + 1].sum((1, 2))
        yield of_counts('number of neighbours', own, step, left.pop('center')[:, 0, 0])
        if (basis := columns.basis) is not None:
            of_degrees += left.pop('summaries')[..., 0]
            on_cards = basis[: max(width - counts, 0)]
            of_own += found.on_blocks['center'].values[:, 0, counts:] @ on_cards * found.rows[:, 0]
            of_hops += pools @ (on_slots[..., counts:width] @ on_cards * found.rows[:, 1:])
            on_means = found.on_blocks['summaries'].values[..., counts:].clone()
            on_means[:, 1, : len(on_cards)] += on_slots[..., width + counts :].sum(1)
            for hop, place in enumerate(places):
                of_hops[:, hop] += through_basis(columns, graph.table, place, on_means[:, hop])
        if layout.labels:
            by_hop = left.pop('labels') + pools @ of_known[..., : layout.labels]
            by_hop[:, 1, : layout.card_labels] += of_known[..., layout.labels :].sum(1)
        for hop, where in enumerate(HOPS):
            yield of_counts(f'mean degree {where}', places[hop], step, of_degrees[:, hop])
            if layout.labels:
                yield of_labels(where, task, found.blocks['labels'].values[:, hop], by_hop[:, hop])

    yield of_features('{}', columns, graph.table, own, of_own)
    for hop, where in enumerate(HOPS):
        yield of_features(
            f'mean of {{}} {where}', columns, graph.table, places[hop], of_hops[:, hop]
        )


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
