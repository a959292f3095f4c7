"""Learns what `Streams` holds: the rules of a database, the columns to keep, and their relevance.

Throughout, `training` holds the rows of the training examples, and `until` is their last time.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy import ndarray

from ...checks import naming
from ...encoding.blocks import Block, Channels
from ...encoding.relevance import LEAST_RELEVANCE, r_squared, unit_targets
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

SAMPLE = 2**15  # Screening reads at most this many training examples.
FIT_ROWS, FIT_ELEMENTS = 2**17, 2**27  # These bound the sample that fits the centre's scaling.
MIN_WIDE = 32  # A wider `x` without names also gives its principal components.
MAX_TIME_CORRELATION = 0.95  # A feature that goes more closely with the time tells mostly the date.


def fit_database(request: Request, training: ndarray, until: float) -> Database:
    """Returns the database of the training graph, with the `Rules` that it decides."""
    graph, settings = request.graph, request.settings
    # By default, only a graph of `from_tables` leaves out the rows of an example's own time.
    include_cutoff = settings.include_cutoff
    if include_cutoff is None:
        include_cutoff = graph.unit is None
    assert graph.times is not None
    rules = Rules(*find_layout(request, until), include_cutoff, time_links=graph.time_links)
    db = Database(request, replace(rules, zone=graph.times.zone or 'UTC'))
    daily = _daily_columns(db, until)
    asks_by_day = db.is_daily(db.times.asked, training)
    # These rules change when rows are known, so the times that `db` has cached must be read anew.
    db = Database(request, replace(db.rules, daily=daily, asks_by_day=asks_by_day))

    for table in db.links:
        raw = db.raw(table)
        early = db.rows_until(table, until)
        if table in db.rules.edge_tables:
            early = db.edge_rows(table)[early]
        rows = torch.from_numpy(early)
        schema = Schema(0)
        if raw is not None and len(rows) > 0:
            with naming(table):
                schema = Schema.fit(raw.take(rows), has_times=True)
            if schema.names is None and schema.width > MIN_WIDE:
                components, _ = fit_columns(raw, schema, rows, settings.scaling, settings.missing)
                db.rules.components[table] = components
        db.rules.schemas[table] = schema
    return db


def _daily_columns(db: Database, until: float) -> tuple[tuple[str, str], ...]:
    """Returns `Rules.daily`: the times and the columns of dates whose midnights stand for days."""
    if not db.has_dates:
        return ()
    daily = []
    for table in db.links:
        for column in ('', *db.date_columns(table)):
            stamps = db.own_stamps(table) if column == '' else db.date_stamps(table, column)
            if stamps is not None:
                early = np.flatnonzero(stamps.at <= until)
                if len(early) > 0 and db.has_days(stamps, early):
                    daily.append((table, column))
    return tuple(daily)


def sample_examples(db: Database, training: ndarray) -> tuple[ndarray, RowsAsOf]:
    """Returns the positions in `training` of a random sample, in order of time, and its rows."""
    sample = np.random.default_rng(0).permutation(len(training))[:SAMPLE]
    sample = sample[np.lexsort((sample, db.asked[training[sample]]))]
    return sample, RowsAsOf.examples(db, training[sample])


def screen(request: Request, sample: ndarray, asking: RowsAsOf, until: float) -> list[Column]:
    """Returns the columns that say most about the labels of the `sample`."""
    db, settings = asking.db, request.settings
    horizon = db.times.length('gap', gap_of(db.graph) or 0)
    horizon = horizon or db.times.length('label_delay', settings.label_delay or 0)
    candidates = Candidates(db, until, horizon / db.per_unit)
    if settings.include_cutoff is None and db.graph.unit is not None:
        near, _ = candidates.streams()
        checks.check_cutoff(db, near)
    screening = Screening(candidates, asking, _targets(request, sample))
    with request.bar('Screening', None, 'stream') as bar:
        kept = screening.choose(bar)
    checks.check_some_history(db, screening.read, screening.empty)
    return kept


def _targets(request: Request, sample: ndarray) -> ndarray:
    """Returns the `[n, c]` targets of screening: a quantity's ranks, or each class's flag."""
    task, y = request.task, request.y
    if task is None or y is None:
        return np.zeros((len(sample), 1))
    targets = task.targets(y[sample]).double().numpy()
    if isinstance(task, Regression):
        from scipy.stats import rankdata

        return rankdata(targets, axis=0, nan_policy='omit')
    # One of two classes tells the other.
    return targets[:, 1:] if isinstance(task, Classes) and task.out_channels == 2 else targets


def rank_channels(request: Request, block: Block) -> Channels:
    """Returns the channels of the training examples' `block` of ranks, with their relevance."""
    stride = len(block.values) // SAMPLE + 1
    scores = block.values[::stride, 0].float()
    channels = replace(block.channels(scores.mean(0)), kind='ranks')
    if request.task is None or request.y is None:
        return channels
    share = r_squared(scores, unit_targets(request.task, request.y[::stride]))
    relevance = (share / share.max().clamp(min=1e-9)).sqrt().clamp(min=LEAST_RELEVANCE)
    relevance = relevance / relevance.square().mean().sqrt()
    return replace(channels, relevance=tuple(relevance.tolist()))


def used_schemas(db: Database, kept: list[Column]) -> dict[str, Schema]:
    """Returns each table's schema with only what `kept` reads, so a later graph needs no more."""
    used: dict[str, set[str]] = {table: set() for table in db.rules.schemas}
    for table, field in fields_of(kept, db.target):
        used[db.end(table, field.path)].add(field.column)
    return {table: _narrowed(schema, used[table]) for table, schema in db.rules.schemas.items()}


def _narrowed(schema: Schema, columns: set[str]) -> Schema:
    """Returns `schema` with only some `columns`. Features without names must all stay."""
    if schema.names is None:
        return schema
    names = {name: column for name, column in schema.values().items() if name in columns}
    vocabularies = tuple(tokens for tokens in schema.vocabularies if tokens.column in columns)
    exact = tuple(name for name in schema.exact if name in names)
    return Schema(len(names), names, vocabularies, exact, schema.commas)


def fit_center(request: Request, db: Database, until: float) -> Columns:
    """Returns how the net reads the example's own features, at their full width.

    A feature that tells mostly the date gets the scale 0, as all its later values would be new to
    the net. Screening may still keep it.
    """
    schema, settings = db.rules.schemas[db.target], request.settings
    if not schema.has_features:
        return Columns(schema)
    rows = np.flatnonzero(db.asked <= until)
    rows = rows if db.graph.origin is None else np.intersect1d(rows, db.graph.origin)
    width = max(schema.width, 1)
    most_rows = min(FIT_ROWS, max(FIT_ELEMENTS // width, 1024))
    rows = rows[:: len(rows) // most_rows + 1]
    raw = db.graph.target.raw.take(torch.from_numpy(rows))
    with naming(raw.name):
        columns = Columns.fit(raw, schema, settings.scaling, settings.missing)
    times = torch.from_numpy(db.asked[rows]).double()
    if columns.scaler.norm > 0 or len(times.unique()) < 3:
        return columns

    x = columns.narrow(raw)
    stride = len(rows) * width // 2**22 + 1
    values = x.take(torch.arange(0, len(rows), stride)).dense().detach().cpu().double()
    centred_times = (times - times.mean())[::stride, None]
    correlation = torch.cosine_similarity(values - values.mean(0), centred_times, 0)
    scale = columns.scaler.scale
    scale = torch.ones(len(columns.names())).double() if scale is None else scale.clone()
    scale[: x.width] *= correlation.abs() <= MAX_TIME_CORRELATION
    return replace(columns, scaler=replace(columns.scaler, scale=scale))
