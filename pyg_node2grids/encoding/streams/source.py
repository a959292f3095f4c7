"""`Streams`, the source that learns which columns of a graph with times are worth making."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ...checks import naming
from ...features import Columns, Schema
from ...features.scaling import digest
from ...graph import Graph
from ...graph.splitting import gap_of
from ...tasks import Classes, Regression
from ..blocks import LEVEL, STREAMS, Block
from ..grids import Grids
from ..needs import Needs, sample_links
from ..relations.columns import fit_columns
from ..relations.scales import LEAST_RELEVANCE, explained, unit_targets
from ..source import Request, Source, with_center
from . import checks
from .candidates import Candidates
from .columns import Column, Field, parts_of
from .database import Database, Rules
from .history import Rows
from .layout import find_layout
from .level import Level, errors_widen
from .ranks import Ranks
from .screening import Screening

SAMPLE = 2**15  # The training examples that screening reads.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27
MIN_WIDE = 32  # An `x` without names that is wider also gives its components.
CALENDAR = 0.95  # A feature that is so correlated with the time tells mostly the date.


@dataclass(frozen=True)
class Streams(Source):
    """One block of named columns. It learns from nothing later than the last training example."""

    rules: Rules
    kept: tuple[Column, ...]
    ranks: Ranks
    level: Level | None
    extent: checks.Extent

    @classmethod
    def fit(cls, request: Request) -> Source:
        graph, settings = request.graph, request.settings
        assert graph.times is not None
        graph.times.check()
        training = graph.in_whole(request.nodes[: request.num_training]).numpy()
        until = graph.times.asked.at[training].max()
        db = _fitted_database(request, training, until)
        checks.check_columns(db)
        checks.check_delay(db)

        horizon = graph.times.length('gap', gap_of(graph) or 0) or graph.times.length(
            'label_delay', db.delay or 0
        )
        candidates = Candidates(db, until, horizon / db.per_unit, settings)
        if settings.include_cutoff is None and graph.unit is not None:
            checks.check_cutoff(db, candidates.streams()[0])
        sample = np.random.default_rng(0).permutation(len(training))[:SAMPLE]
        sample = sample[np.lexsort((sample, db.asked[training[sample]]))]
        asking = Rows(db, db.target, training[sample], db.asked[training[sample]], asks=True)
        screening = Screening(candidates, asking, _targets(request, sample))
        with request.bar('Screening', None, 'stream') as bar:
            kept = screening.choose(bar)
        checks.check_some_history(db, screening.read, screening.empty)

        made = dict(asking.make(kept))
        values = [made[column] for column in kept]
        level = None
        if type(request.task) is Regression and request.y is not None:
            level = Level.fit(values, request.y[sample].double().numpy())
        rules = replace(db.rules, schemas=_used_schemas(db, kept))
        graph.memo['database', id(rules)] = db, rules  # What it has read serves the next call too.
        center = _fit_center(request, db, until)
        return cls(
            center,
            {},
            rules,
            tuple(kept),
            Ranks.fit(values),
            level,
            checks.Extent.of(db, kept, until),
        )

    def names(self) -> list[str]:
        """Of the kept columns."""
        return [column.name('', self.extent.are_dates) for column in self.kept]

    def asking(self, request: Request) -> Rows:
        graph = request.graph
        db = graph.once(
            ('database', id(self.rules)), lambda: (_database(request, self.rules), self.rules)
        )[0]
        nodes = graph.in_whole(request.nodes).numpy()
        self.extent.check(db, nodes)
        return Rows(db, db.target, nodes, db.asked[nodes], asks=True)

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

    def by_column(self, request: Request, of_ranks: Tensor, on_level: Tensor | None) -> Tensor:
        """`[n, kept]`: the effect of each column, with those of its flag and through the level.

        Args:
            of_ranks: `[n, width]`, the effect of each value of the block of ranks.
            on_level: `[n, outputs]`, the gradient at the level.
        """
        count = len(self.kept)
        effects = of_ranks[:, :count].clone()
        effects[:, list(self.ranks.flagged)] += of_ranks[:, count:]
        if self.level is not None and on_level is not None:
            columns = [self.kept[i] for i in self.level.places]
            values = dict(self.asking(request).make(columns))
            terms = self.level.terms([values[column] for column in columns])
            terms -= self.level.terms([np.full(1, np.nan)] * len(columns))
            effects[:, list(self.level.places)] += (terms * on_level[:, None]).sum(2).float()
        return effects

    def needs(self, graph: Graph) -> Needs:
        db = Database(graph, self.rules, None, None, 'auto')
        attributes, known_links = {}, {}
        for table, field in _fields(self.kept, db.target):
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
        return Needs(attributes, (), known_links, graph.forecast)

    def measured(self, request: Request, training: Grids) -> Source:
        channels = {'center': self.bare_center(training)}
        for name, kind in ((STREAMS, 'ranks'), (LEVEL, 'level')):
            if (block := training.blocks.get(name)) is not None:
                typical = block.columns[:: len(training) // SAMPLE + 1].float().mean(0)
                if name == LEVEL and self.level is not None:
                    typical = self.level([np.full(1, np.nan)] * len(self.level.places))
                channels[name] = replace(block.channels(typical), kind=kind)
        if self.kept and request.task is not None and request.y is not None:
            stride = len(training) // SAMPLE + 1
            scores = training.blocks[STREAMS].columns[::stride, 0].float()
            share = explained(scores, unit_targets(request.task, request.y[::stride]))
            relevance = (share / share.max().clamp(min=1e-9)).sqrt().clamp(min=LEAST_RELEVANCE)
            relevance = relevance / relevance.square().mean().sqrt()
            channels[STREAMS] = replace(channels[STREAMS], relevance=tuple(relevance.tolist()))
        if self.level is not None and request.y is not None:
            widens = errors_widen(training.blocks[LEVEL].columns[:, 0].cpu(), request.y.cpu())
            channels[LEVEL] = replace(channels[LEVEL], widens=widens)
        return replace(self, channels=channels)

    def exact_inputs(self, request: Request, grids: Grids, later: list[Any]) -> list[Any]:
        center = digest(self.columns.features(request.graph.table, may_convert=False))
        return [center, grids.blocks[STREAMS].columns if self.kept else None, *later]


def _database(request: Request, rules: Rules) -> Database:
    settings = request.settings
    return Database(request.graph, rules, request.task, settings.label_delay, settings.missing)


def _fitted_database(request: Request, training: ndarray, until: float) -> Database:
    """Decides the `Rules`."""
    graph, settings = request.graph, request.settings
    include_cutoff = (
        graph.unit is None if settings.include_cutoff is None else settings.include_cutoff
    )
    db = _database(request, Rules(*find_layout(graph, settings, until), include_cutoff))
    daily = []
    for table in db.links if db.times.per_second is not None else ():
        for column in ('', *db.date_columns(table)):
            stamps = db.own_stamps(table) if column == '' else db.date_stamps(table, column)
            early = np.flatnonzero(stamps.at <= until) if stamps is not None else np.arange(0)
            if stamps is not None and len(early) > 0 and db.is_daily(stamps, early):
                daily.append((table, column))
    asks_by_day = db.is_daily(db.times.asked, training)
    db = _database(request, replace(db.rules, daily=tuple(daily), asks_by_day=asks_by_day))

    for table in db.links:
        features, early = db.features(table), db.rows_until(table, until)
        rows = torch.from_numpy(
            db.edge_rows(table)[early] if table in db.rules.edge_tables else early
        )
        schema = Schema(0)
        if features is not None and len(rows) > 0:
            with naming(table):
                schema = Schema.fit(features.take(rows), has_times=True)
            if schema.names is None and schema.width > MIN_WIDE:
                db.rules.components[table] = fit_columns(
                    features, schema, rows, settings.scaling, settings.missing
                )[0]
        db.rules.schemas[table] = schema
    return db


def _targets(request: Request, sample: ndarray) -> ndarray:
    """`[n, c]`. Quantities count by their rank, and one of two classes is enough."""
    task, y = request.task, request.y
    if task is None or y is None:
        return np.zeros((len(sample), 1))
    targets = task.targets(y[sample]).double().numpy()
    if isinstance(task, Regression):
        from scipy.stats import rankdata

        return rankdata(targets, axis=0, nan_policy='omit')
    return targets[:, 1:] if isinstance(task, Classes) and task.out_channels == 2 else targets


def _used_schemas(db: Database, kept: list[Column]) -> dict[str, Schema]:
    """A later graph needs only the columns that are read."""
    used = {(db.end(table, field.path), field.column) for table, field in _fields(kept, db.target)}
    found = {}
    for table, schema in db.rules.schemas.items():
        if schema.names is not None:
            names = {
                name: column for name, column in schema.values().items() if (table, column) in used
            }
            vocabularies = tuple(
                each for each in schema.vocabularies if (table, each.column) in used
            )
            schema = Schema(
                len(names), names, vocabularies, tuple(n for n in schema.exact if n in names)
            )
        found[table] = schema
    return found


def _fit_center(request: Request, db: Database, until: float) -> Columns:
    """The example's own features at full width. Those that tell the date are left to screening."""
    schema, settings = db.rules.schemas[db.target], request.settings
    rows = np.flatnonzero(db.asked <= until)
    rows = rows if db.graph.origin is None else np.intersect1d(rows, db.graph.origin)
    if not schema.has_features:
        return Columns(schema)
    rows = rows[:: len(rows) // min(FIT_ROWS, max(FIT_ELEMENTS // max(schema.width, 1), 1024)) + 1]
    sample = db.graph.target.table.take(torch.from_numpy(rows))
    with naming(sample.name):
        columns = Columns.fit(sample, schema, settings.scaling, settings.missing)
    times = torch.from_numpy(db.asked[rows]).double()
    if columns.scaler.norm > 0 or len(times.unique()) < 3:
        return columns
    x, stride = columns.narrow(sample), len(rows) * max(schema.width, 1) // 2**22 + 1
    values = x.take(torch.arange(0, len(rows), stride)).dense().detach().cpu().double()
    likeness = torch.cosine_similarity(
        values - values.mean(0), (times - times.mean())[::stride, None], 0
    )
    scale = columns.scaler.scale
    scale = torch.ones(len(columns.names())).double() if scale is None else scale.clone()
    scale[: x.width] *= likeness.abs() <= CALENDAR
    return replace(columns, scaler=replace(columns.scaler, scale=scale))


def _fields(columns: Sequence[Column], table: str) -> list[tuple[str, Field]]:
    parts = (pair for column in columns for pair in parts_of(column, table))
    return [(start, part) for start, part in parts if isinstance(part, Field)]
