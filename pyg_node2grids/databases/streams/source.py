"""Defines `Streams`, the source that learns which columns to make of a graph with times."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray
from torch import Tensor
from torch_geometric.data import HeteroData

from ...encoding.blocks import LOGITS, Block
from ...encoding.effects import Gradients, Named
from ...encoding.grids import Grids
from ...encoding.needs import Needs, sample_links
from ...encoding.request import EncoderSettings, Request
from ...encoding.source import NO_FORECAST, SLOT_SETTINGS, Source, bare_center, with_center
from ...features.comparison import Table
from ...features.statistics import digest
from ...files import stored_as
from ...graph import Graph, Split
from ...graph.splitting import check_order
from ...tasks import Classes, Regression, Task
from ...typing import Metric
from . import checks, fitting
from .baselines import baseline_logits, past_labels
from .database import Database, DatabaseInUnits, Rules
from .expressions import Column, fields_of
from .feeds import Feeds, changed_feeds, fit_feeds
from .history import RowsAsOf
from .layers import PiecewiseLinear, add_level
from .level import Level, errors_widen
from .names import Namer
from .questions import check_question, question_of
from .ranks import Ranks

STREAMS, LEVEL, BASELINES = 'streams', 'level', 'baselines'  # These name the source's blocks.
MAX_BASELINE_OUTPUTS = 16  # A rule's sums take 16 bytes for each label and output.


@stored_as('streams')
@dataclass(frozen=True)
class Streams(Source):
    """This source makes one block of named columns, and for a regression perhaps a level.

    It learns from nothing later than the last training example.

    Attributes:
        rules: How it reads a graph as a database.
        kept: The columns that screening has chosen.
        ranks: The map from their values to the normal scores that the net reads.
        level: The linear model from which the net predicts the distance, if one fits well.
        extent: The times of training, against which a later graph is checked.
        feeds: How the rows of each table arrived then.
        question: The question of the `Forecast` that made the examples, if one did.
        has_baselines: Whether the rules of `report` are a block too, for a blend to weigh.
        declarations: What `from_tables` was told, as the text of `Declarations`, if it had one.
    """

    rules: Rules
    kept: tuple[Column, ...]
    ranks: Ranks
    level: Level | None
    extent: checks.Extent
    feeds: Feeds
    question: str | None
    has_baselines: bool = False
    declarations: str | None = None

    presets = json.loads(resources.files(__package__).joinpath('presets.json').read_text())
    ignores = (*SLOT_SETTINGS, 'k', 'theta', 'heads', 'attention_decay', 'card_channels')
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
        """Returns the settings under which an example of a `Forecast` cannot read its label."""
        if question_of(graph) is None:
            return {}
        if settings.include_cutoff or graph.time_attr is None:
            raise ValueError(
                "A 'Forecast' counts the rows from an example's own time on, so with "
                "'include_cutoff=True' or 'time_attr=None' an example would read its label"
            )
        return {'label_delay': settings.label_delay or graph.label_delay, 'include_cutoff': False}

    @classmethod
    def check_split(cls, split: Split, settings: EncoderSettings) -> None:
        """Refuses held-out nodes that come too early, and a quantity as classes."""
        graph = split.train.graph
        if graph.times is not None:
            graph.times.check()
        train, delay = split.train.nodes, settings.label_delay
        if split.val.graph is graph:
            check_order(graph, train, split.val.nodes, "'val_mask'", delay)
        if graph.target.has('test_mask'):
            test = graph.target.under('test_mask', settings.split)
            check_order(graph, train, test, "'test_mask'", delay)
        is_quantity = question_of(graph) and graph.target.stores[0]['y'].is_floating_point()
        if is_quantity and isinstance(split.task, Classes):
            raise ValueError("This 'Forecast' asks for a quantity: use 'Node2GridsRegressor'")

    @classmethod
    def fit(cls, request: Request) -> Source:
        """Decides the rules of the database, screens columns, and fits their ranks and level."""
        graph = request.graph
        assert graph.times is not None
        graph.times.check()
        if unmatched := graph.target.stores[0].get('unmatched'):
            raise ValueError(unmatched)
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
        # `_examples` reuses all that `db` has read. Holding `rules` keeps its id from being reused.
        graph.memo['database', id(rules)] = db, rules
        center = fitting.fit_center(request, db, until)
        ranks = Ranks.fit(values)
        extent = checks.Extent.of(db, kept, until)
        feeds, question = fit_feeds(db, kept, until), question_of(graph)
        source = cls(center, {}, rules, tuple(kept), ranks, level, extent, feeds, question)
        source = replace(source, declarations=graph.about.get('declarations'))
        # Where no kept column reads labels, a later graph need not have any.
        reads_labels = any(field.kind == 'label' for _, field in fields_of(kept, db.target))
        may_read = reads_labels and graph.origin is None
        if may_read and rules.links[db.target] and request.task is not None:
            return replace(source, has_baselines=request.task.out_channels <= MAX_BASELINE_OUTPUTS)
        return source

    def measured(self, request: Request, training: Grids) -> Source:
        channels = {'center': bare_center(self, training)}
        if self.kept:
            channels[STREAMS] = fitting.rank_channels(request, training.blocks[STREAMS])
        if self.level is not None and request.y is not None:
            block = training.blocks[LEVEL]
            typical = self.level(self.level.baseline())
            widens = errors_widen(block.columns[:, 0].cpu(), request.y.cpu())
            channels[LEVEL] = replace(block.channels(typical), kind='level', widens=widens)
        if self.has_baselines:
            block = training.blocks[BASELINES]
            channels[BASELINES] = replace(block.channels(block.columns.mean(0)), kind=LOGITS)
        return replace(self, channels=channels)

    def names(self, target: str) -> list[str]:
        """Returns the names of the kept columns, for examples of the table `target`."""
        return Namer(self.rules.links, target, self.extent.are_dates).names(self.kept)

    def _examples(self, request: Request) -> RowsAsOf:
        """Returns the requested examples, in a database that has passed the checks."""
        graph, rules = request.graph, self.rules
        check_question(graph, self.question)
        db, _ = graph.once(('database', id(rules)), lambda: (Database(request, rules), rules))
        nodes = graph.in_whole(request.nodes).numpy()
        self.extent.check(db, nodes)
        return RowsAsOf.examples(db, nodes)

    def tables(self, request: Request) -> list[Table]:
        asking = self._examples(request)
        db, latest = asking.db, asking.now.max()
        dates: dict[str, dict[str, None]] = {table: {} for table in self.rules.schemas}
        for table, field in fields_of(self.kept, db.target):
            if field.kind == 'age' and field.column:
                dates[db.end(table, field.path)][field.column] = None
        tables = []
        for name, schema in [(db.target, self.columns.schema), *self.rules.schemas.items()]:
            is_read = schema.names or schema.vocabularies or dates[name]
            history = db.history(name, latest) if is_read else None
            tables.append(
                Table(db.raw(name) if is_read else None, schema, history, (*dates[name],))
            )
        return tables

    def changes(self, request: Request) -> Iterator[str]:
        asking = self._examples(request)
        return changed_feeds(asking.db, self.feeds, asking.rows)

    def latest_examples(self, source: Any, at: Any, entities: Any, check: bool) -> HeteroData:
        from ..serving import latest_examples  # That module needs the loops of this package.

        if self.question is None or self.declarations is None:
            raise ValueError(NO_FORECAST)
        return latest_examples(self, source, at, entities, check)

    def blocks(self, request: Request, grids: Grids) -> Grids:
        asking = self._examples(request)
        places = {column: i for i, column in enumerate(self.kept)}
        held = {}  # Only the level's columns stay in memory, once they are ranked.

        def made() -> Iterator[tuple[int, ndarray]]:
            with request.bar('Encoding', len(places), 'column') as bar:
                for column, values in asking.make(self.kept):
                    if self.level is not None and places[column] in self.level.places:
                        held[places[column]] = values
                    yield places[column], values
                    bar.update()

        blocks: dict[str, Any] = {}
        if self.kept:
            blocks[STREAMS] = Block(self.ranks(made(), len(grids))[:, None])
        if self.level is not None:
            blocks[LEVEL] = Block(self.level([held[i] for i in self.level.places])[:, None])
        if self.has_baselines:
            blocks[BASELINES] = Block(baseline_logits(asking.db, asking.rows))
        return with_center(grids, blocks)

    def block_effects(self, request: Request, gradients: Gradients) -> list[tuple[str, float]]:
        """Returns the effect of each kept column on one prediction, in place of each block's."""
        effects = self._column_effects(request, gradients)[0].tolist() if self.kept else []
        names = self.names(request.graph.target_type)
        if self.has_baselines:
            names += self.baselines(request)
            effects += gradients.effects(BASELINES)[0].sum(1).tolist()
        return list(zip(names, effects, strict=True))

    def named_effects(
        self, request: Request, gradients: Gradients, left: dict[str, Tensor]
    ) -> Iterator[Named]:
        yield from super().named_effects(request, gradients, left)
        if not self.kept:
            return
        del left[STREAMS]
        left.pop(LEVEL, None)
        values = self._in_units(request)
        yield Named(
            list(values), np.stack([*values.values()], 1), self._column_effects(request, gradients)
        )
        if self.has_baselines:
            values = self._rules_in_units(request)
            yield Named(
                list(values), np.stack([*values.values()], 1), left.pop(BASELINES).flatten(1)
            )

    def named_values(self, request: Request) -> dict[str, Any]:
        schema = self.columns.schema
        own = request.graph.raw.read(schema)[0].take(request.nodes).dense().detach().cpu().numpy()
        values = dict(zip(schema.values(), own.T, strict=False)) | self._in_units(request)
        return values | (self._rules_in_units(request) if self.has_baselines else {})

    def _in_units(self, request: Request) -> dict[str, ndarray]:
        """Returns the `[n]` values of each kept column by its name, in the user's units."""
        asking = self._examples(request)
        db = request.graph.once(('in units', id(self.rules)), lambda: DatabaseInUnits(asking.db))
        made = dict(RowsAsOf.examples(db, asking.rows).make(self.kept))
        return {
            name: made[column]
            for name, column in zip(self.names(db.target), self.kept, strict=True)
        }

    def _rules_in_units(self, request: Request) -> dict[str, ndarray]:
        """Returns the `[n]` values of each output of each rule of `baselines`, by their names."""
        task = request.task
        assert task is not None
        outputs = task.names or range(task.out_channels)
        values: dict[str, ndarray] = {}
        for rule, means in self.baselines(request).items():
            names = [f'{rule}={each}' for each in outputs] if len(outputs) > 1 else [rule]
            values |= dict(zip(names, task.decode(means).numpy().T, strict=True))
        return values

    def baselines(self, request: Request) -> dict[str, Tensor]:
        asking = self._examples(request)
        return past_labels(asking.db, asking.rows, request.settings.label_delay)

    def _column_effects(self, request: Request, gradients: Gradients) -> Tensor:
        """Returns the `[n, kept]` effect of each column: by its rank, its flag and the level."""
        rank_effects = gradients.effects(STREAMS)[:, 0]
        count = len(self.kept)
        effects = rank_effects[:, :count].clone()
        effects[:, list(self.ranks.flagged)] += rank_effects[:, count:]
        if self.level is not None:
            on_level = gradients.on_blocks[LEVEL].values[:, 0]
            columns = [self.kept[i] for i in self.level.places]
            values = dict(self._examples(request).make(columns))
            terms = self.level.terms([values[column] for column in columns])
            terms -= self.level.terms(self.level.baseline())
            effects[:, list(self.level.places)] += (terms * on_level[:, None]).sum(2).float()
        return effects

    def needs(self, graph: Graph) -> Needs:
        attributes, known_links = {}, {}
        for table, field in fields_of(self.kept, graph.target_type):
            for name in field.path:
                link = self.rules.links[table][name]
                if all(graph.stores(link.store)):
                    edges = self.rules.edge_tables.get(table)
                    attributes[link.store] = () if edges is None else edges.attributes
                table = link.parent
            # Rows without ids are known by their numbers, so their links must stay as they were.
            if field.kind == 'ids' and link.store and not graph.of_type(table).has_ids:
                known_links[link.store] = sample_links(graph, link.store)
        return Needs(attributes, (), known_links)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        center = digest(self.columns.features(request.graph.raw, may_convert=False))
        return [center, grids.blocks[STREAMS].columns if self.kept else None, *later]
