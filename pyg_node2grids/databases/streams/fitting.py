"""What `Streams` learns: the rules of a database, the columns to keep, and their relevance."""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from ...checks import naming
from ...encoding.blocks import Block, Channels
from ...encoding.relevance import LEAST_RELEVANCE, explained, unit_targets
from ...encoding.request import Request
from ...features import Columns, Schema
from ...features.narrow import fit_columns
from ...graph.splitting import gap_of
from ...tasks import Classes, Regression
from . import checks
from .candidates import Candidates
from .database import Database, Rules
from .expressions import Column, fields_of
from .history import RowsAsOf
from .layout import find_layout
from .screening import Screening

SAMPLE = 2**15  # The training examples that screening reads.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27
MIN_WIDE = 32  # An `x` without names that is wider also gives its components.
CALENDAR = 0.95  # A feature that is so correlated with the time tells mostly the date.


def sample_examples(db: Database, training: ndarray) -> tuple[ndarray, RowsAsOf]:
    """Returns the places among `training` of a random sample, in order of time, and its rows."""
    sample = np.random.default_rng(0).permutation(len(training))[:SAMPLE]
    sample = sample[np.lexsort((sample, db.asked[training[sample]]))]
    return sample, RowsAsOf.examples(db, training[sample])


def screen(request: Request, sample: ndarray, asking: RowsAsOf, until: float) -> list[Column]:
    """Returns the columns that say most about the labels of the `sample`."""
    db, settings = asking.db, request.settings
    horizon = db.times.length('gap', gap_of(db.graph) or 0)
    horizon = horizon or db.times.length('label_delay', db.delay or 0)
    candidates = Candidates(db, until, horizon / db.per_unit, settings)
    if settings.include_cutoff is None and db.graph.unit is not None:
        checks.check_cutoff(db, candidates.streams()[0])
    screening = Screening(candidates, asking, _targets(request, sample))
    with request.bar('Screening', None, 'stream') as bar:
        kept = screening.choose(bar)
    checks.check_some_history(db, screening.read, screening.empty)
    return kept


def rank_channels(request: Request, block: Block) -> Channels:
    """Returns the channels of the training examples' `block` of ranks, with their relevance."""
    stride = len(block.values) // SAMPLE + 1
    scores = block.values[::stride, 0].float()
    channels = replace(block.channels(scores.mean(0)), kind='ranks')
    if request.task is None or request.y is None:
        return channels
    share = explained(scores, unit_targets(request.task, request.y[::stride]))
    relevance = (share / share.max().clamp(min=1e-9)).sqrt().clamp(min=LEAST_RELEVANCE)
    relevance = relevance / relevance.square().mean().sqrt()
    return replace(channels, relevance=tuple(relevance.tolist()))


def fit_database(request: Request, training: ndarray, until: float) -> Database:
    """Decides the `Rules`."""
    graph, settings = request.graph, request.settings
    include_cutoff = (
        graph.unit is None if settings.include_cutoff is None else settings.include_cutoff
    )
    db = Database.of(request, Rules(*find_layout(graph, settings, until), include_cutoff))
    daily = []
    for table in db.links if db.times.per_second is not None else ():
        for column in ('', *db.date_columns(table)):
            stamps = db.own_stamps(table) if column == '' else db.date_stamps(table, column)
            early = np.flatnonzero(stamps.at <= until) if stamps is not None else np.arange(0)
            if stamps is not None and len(early) > 0 and db.is_daily(stamps, early):
                daily.append((table, column))
    asks_by_day = db.is_daily(db.times.asked, training)
    db = Database.of(request, replace(db.rules, daily=tuple(daily), asks_by_day=asks_by_day))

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


def used_schemas(db: Database, kept: list[Column]) -> dict[str, Schema]:
    """A later graph needs only the columns that are read."""
    used = {
        (db.end(table, field.path), field.column) for table, field in fields_of(kept, db.target)
    }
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


def fit_center(request: Request, db: Database, until: float) -> Columns:
    """The example's own features at full width. Those that tell the date are left to screening."""
    schema, settings = db.rules.schemas[db.target], request.settings
    rows = np.flatnonzero(db.asked <= until)
    rows = rows if db.graph.origin is None else np.intersect1d(rows, db.graph.origin)
    if not schema.has_features:
        return Columns(schema)
    rows = rows[:: len(rows) // min(FIT_ROWS, max(FIT_ELEMENTS // max(schema.width, 1), 1024)) + 1]
    sample = db.graph.target.raw.take(torch.from_numpy(rows))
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
