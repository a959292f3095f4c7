"""`Streams`, the source that learns which columns of a graph with times are worth making."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray
from torch import Tensor

from ...encoding.blocks import Block
from ...encoding.effects import Gradients, Named
from ...encoding.grids import Grids
from ...encoding.needs import Needs, sample_links
from ...encoding.request import EncoderSettings, Request
from ...encoding.source import Source, bare_center, with_center
from ...features.scaling import digest
from ...files import stored_as
from ...graph import Graph, Split
from ...tasks import Classes, Regression, Task
from ...typing import Metric
from . import checks, fitting
from .baselines import past_labels
from .database import Database, DatabaseInUnits, Rules
from .expressions import Column, fields_of
from .history import RowsAsOf
from .layers import PiecewiseLinear, add_level
from .level import Level, errors_widen
from .questions import check_question, check_split, forecast_settings, question_of
from .ranks import Ranks

STREAMS, LEVEL = 'streams', 'level'  # The names of its blocks.


@stored_as('streams')
@dataclass(frozen=True)
class Streams(Source):
    """One block of named columns. It learns from nothing later than the last training example."""

    rules: Rules
    kept: tuple[Column, ...]
    ranks: Ranks
    level: Level | None
    extent: checks.Extent
    question: str | None  # That of the `Forecast` which made the examples, if one did.

    presets = json.loads(resources.files(__package__).joinpath('presets.json').read_text())
    layers: ClassVar = {'ranks': PiecewiseLinear}
    output_layers: ClassVar = {'level': add_level}

    @classmethod
    def reads(cls, graph: Graph, settings: EncoderSettings) -> bool:
        return graph.time_attr is not None or question_of(graph) is not None

    @classmethod
    def recipe(cls, task: Task) -> str:
        return 'streams'

    @classmethod
    def metric(cls, graph: Graph, task: Task) -> Metric:
        return 'roc_auc' if question_of(graph) and isinstance(task, Classes) else 'auto'

    @classmethod
    def decide(cls, graph: Graph, settings: EncoderSettings) -> dict[str, Any]:
        return forecast_settings(graph, settings)

    @classmethod
    def check_split(cls, split: Split, settings: EncoderSettings) -> None:
        check_split(split, settings.split)

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph = request.graph
        assert graph.times is not None
        graph.times.check()
        training = graph.in_whole(request.nodes[: request.num_training]).numpy()
        until = graph.times.asked.at[training].max()
        db = fitting.fit_database(request, training, until)
        checks.check_columns(db)
        checks.check_delay(db)

        sample, asking = fitting.sample_examples(db, training)
        kept = fitting.screen(request, sample, asking, until)
        made = dict(asking.make(kept))
        values = [made[column] for column in kept]
        level = None
        if type(request.task) is Regression and request.y is not None:
            level = Level.fit(values, request.y[sample].double().numpy())

        rules = replace(db.rules, schemas=fitting.used_schemas(db, kept))
        graph.memo['database', id(rules)] = db, rules  # What it has read serves the next call too.
        center = fitting.fit_center(request, db, until)
        ranks, extent = Ranks.fit(values), checks.Extent.of(db, kept, until)
        return cls(center, {}, rules, tuple(kept), ranks, level, extent, question_of(graph))

    def measured(self, request: Request, training: Grids) -> Source:
        channels = {'center': bare_center(self, training)}
        if self.kept:
            channels[STREAMS] = fitting.rank_channels(request, training.blocks[STREAMS])
        if self.level is not None and request.y is not None:
            block = training.blocks[LEVEL]
            typical = self.level([np.full(1, np.nan)] * len(self.level.places))
            widens = errors_widen(block.columns[:, 0].cpu(), request.y.cpu())
            channels[LEVEL] = replace(block.channels(typical), kind='level', widens=widens)
        return replace(self, channels=channels)

    def names(self) -> list[str]:
        """Of the kept columns."""
        return [column.name('', self.extent.are_dates) for column in self.kept]

    def asking(self, request: Request) -> RowsAsOf:
        """Returns the requested examples, in a database that has passed the checks."""
        graph, rules = request.graph, self.rules
        check_question(graph, self.question)
        db, _ = graph.once(('database', id(rules)), lambda: (Database.of(request, rules), rules))
        nodes = graph.in_whole(request.nodes).numpy()
        self.extent.check(db, nodes)
        return RowsAsOf.examples(db, nodes)

    def blocks(self, request: Request, grids: Grids) -> Grids:
        asking = self.asking(request)
        if not request.is_training:
            checks.check_columns(asking.db)
        places = {column: i for i, column in enumerate(self.kept)}
        of_level = dict.fromkeys(() if self.level is None else self.level.places, asking.now)

        def made() -> Iterator[tuple[int, ndarray]]:
            with request.bar('Encoding', len(places), 'column') as bar:
                for column, values in asking.make(self.kept):
                    if places[column] in of_level:
                        of_level[places[column]] = values
                    yield places[column], values
                    bar.update()

        blocks: dict[str, Any] = (
            {STREAMS: Block(self.ranks(made(), len(grids))[:, None])} if places else {}
        )
        if self.level is not None:
            blocks[LEVEL] = Block(self.level(list(of_level.values()))[:, None])
        return with_center(grids, blocks)

    def block_effects(self, request: Request, found: Gradients) -> list[tuple[str, float]]:
        """Each kept column has an effect of its own."""
        effects = self._by_column(request, found)[0].tolist() if self.kept else []
        return list(zip(self.names(), effects, strict=True))

    def named_effects(
        self, request: Request, found: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        yield from super().named_effects(request, found, left)
        if not self.kept:
            return
        del left[STREAMS]
        left.pop(LEVEL, None)
        key = 'in units', id(self.rules)
        db = request.graph.once(key, lambda: DatabaseInUnits.of(request, self.rules))
        made = dict(RowsAsOf.examples(db, request.nodes.numpy()).make(self.kept))
        values = np.stack([made[column] for column in self.kept], axis=1)
        yield Named(self.names(), values, self._by_column(request, found))

    def baselines(self, request: Request) -> dict[str, Tensor]:
        return past_labels(request, request.settings.label_delay)

    def _by_column(self, request: Request, found: Gradients) -> Tensor:
        """Returns `[n, kept]`, the effect of each column with its flag's and through the level."""
        of_ranks = found.effects(STREAMS)[:, 0]
        count = len(self.kept)
        effects = of_ranks[:, :count].clone()
        effects[:, list(self.ranks.flagged)] += of_ranks[:, count:]
        if self.level is not None:
            on_level = found.on_blocks[LEVEL].values[:, 0]
            columns = [self.kept[i] for i in self.level.places]
            values = dict(self.asking(request).make(columns))
            terms = self.level.terms([values[column] for column in columns])
            terms -= self.level.terms([np.full(1, np.nan)] * len(columns))
            effects[:, list(self.level.places)] += (terms * on_level[:, None]).sum(2).float()
        return effects

    def needs(self, graph: Graph) -> Needs:
        db = Database(graph, self.rules, None, None, 'auto')
        attributes, known_links = {}, {}
        for table, field in fields_of(self.kept, db.target):
            for name in field.path:
                link, edges = db.links[table][name], self.rules.edge_tables.get(table)
                keys = (
                    () if edges is None else (*edges.keys, *['edge_type'] * bool(edges.edge_types))
                )
                if all(graph.stores(link.store)):
                    attributes[link.store] = keys
                table = link.parent
            if field.kind == 'ids' and link.store and not graph.of_type(table).has_ids:
                known_links[link.store] = sample_links(graph, link.store)
        return Needs(attributes, (), known_links)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        center = digest(self.columns.features(request.graph.raw, may_convert=False))
        return [center, grids.blocks[STREAMS].columns if self.kept else None, *later]
