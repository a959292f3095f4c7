"""What screening chooses from: the streams of an example, and the values and windows of each.

Every bound takes the nearest first, and then goes by name. So the order of the tables is no matter.
"""

from dataclasses import replace
from functools import cache
from itertools import combinations, product

import numpy as np

from ...encoding.request import EncoderSettings
from ...graph.times import ALWAYS
from ...tasks import Classes
from .database import COMPONENT, Database
from .expressions import Column, Field, JoinPath, Key, Stream, Window
from .history import History

MAX_CHAINS = 24  # From one table, beside its own links.
MAX_STREAMS = 32  # Of each kind, beside those of tables that link straight to an anchor.
MAX_EVENTS = 4  # Of one table, the columns of dates that make streams.
MAX_INNER, INNER_NUMBERS = 4, 2  # Streams of a second hop, and the numbers that each gives.
MAX_CODES = 2**12  # Whole numbers with no more values may be codes.
MAX_IDS, MAX_UNNAMED = 2**14, 64  # The rows of a table whose ids, or row numbers, are categories.
MAX_LABELS = 64  # Outputs.
SAMPLE_ROWS = 2**14
LATEST = (1, 3, 10, 30)
HOURS = (1 / 60, 1 / 6, 1, 4, 24, 72, 168, 672, 2184, 8760, 26_280, 87_600)
MAX_SPANS = 8


class Candidates:
    """Those of one database.

    Args:
        until: The time of the last training example. No later row has a part in any choice.
        horizon: How far labels look ahead, in seconds or the unit of the times, if that is known.
    """

    def __init__(
        self, db: Database, until: float, horizon: float | None, settings: EncoderSettings
    ) -> None:
        self.db, self.until, self.horizon, self.settings = db, until, horizon, settings
        self.chains = cache(self._chains)
        self.columns = cache(self._columns)

    def _chains(self, table: str, depth: int) -> list[JoinPath]:
        """The paths from `table`, the empty one first."""
        found: list[JoinPath] = [()]
        for length in range(depth):
            links = self.db.links
            longer = [
                (*p, name)
                for p in found
                if len(p) == length
                for name in links[self.db.end(table, p)]
            ]
            found += (
                longer if length == 0 else longer[: MAX_CHAINS + 1 + len(links[table]) - len(found)]
            )
        return found

    def _columns(self, table: str) -> list[Field]:
        """The fields of a table's own rows. Those of categories have no values yet."""
        db, schema = self.db, self.db.rules.schemas[table]
        rows = db.rows_until(table, self.until)
        found = [Field('tokens', (), each.column) for each in schema.vocabularies]
        found += [Field('age', (), column) for column in db.date_columns(table)]
        numbers = list(schema.values()) if db.reads_numbers(table) else []
        if (
            components := db.rules.components.get(table)
        ) is not None and components.basis is not None:
            numbers += [f'{COMPONENT}{i}' for i in range(len(components.basis))]
        if db.graph.node_type is None and table == db.target and db.graph.target.has('node_type'):
            numbers.append('node_type')
        for column in numbers if len(rows) > 0 else ():
            values = db.numbers(table, column)[rows[:: len(rows) // SAMPLE_ROWS + 1]]
            known = values[~np.isnan(values)]
            found += [Field('missing', (), column)] * (0 < len(known) < len(values))
            found += [Field('number', (), column)] * bool(len(known) and known.min() < known.max())
            if (known == known.round()).all() and 2 < len(np.unique(known)) <= min(
                MAX_CODES, len(known) / 4
            ):
                found.append(Field('codes', (), column))
        if table in db.graph.nodes and table != db.target:
            is_named = db.graph.nodes[table].has_ids
            is_bare = not schema.has_features and db.graph.num_graphs == 1
            found += [Field('ids')] * (
                1 < len(rows) <= (MAX_IDS if is_named else MAX_UNNAMED * is_bare)
            )
        return found

    def fields(self, table: str, keys: tuple[Key, ...] = ()) -> list[Field]:
        """Those of a row and of the rows that it is joined to, but for where `keys` lead."""
        db, found = self.db, []
        for path in self.chains(table, 2):
            if any(key.column == '' and path[: len(key.theirs)] == key.theirs for key in keys):
                continue
            end = db.end(table, path)
            found += [
                replace(each, path=path) for each in self.columns(end) if path or each.kind != 'ids'
            ]
            found += [Field('age', path)] * (db.is_timed(end) and (bool(path) or not keys))
            if path and end == db.target:
                found += self.labels(path)
        return found

    def labels(self, path: JoinPath) -> list[Field]:
        task = self.db.task
        if not self.settings.use_labels or task is None:
            return []
        if task.out_channels == 1:
            return [Field('label', path)]
        outputs = sorted(range(task.out_channels), key=lambda i: task.prior[i])[-MAX_LABELS:]
        outputs = outputs[:1] if task.out_channels == 2 and isinstance(task, Classes) else outputs
        return [
            Field('label', path, '', (i, str(task.names[i] if task.names else i))) for i in outputs
        ]

    def _keys(self, start: str, own: JoinPath, table: str, depth: int) -> list[Key]:
        """The ways in which rows of `table` reach the end of `own`."""
        db, end = self.db, self.db.end(start, own)
        paths = [path for path in self.chains(table, depth)[1:] if db.end(table, path) == end]
        return [Key(own, p) for p in paths if db.links[db.end(table, p[:-1])][p[-1]].is_read]

    def _with_events(self, table: str, keys: tuple[Key, ...]) -> list[Stream]:
        """The stream, and the same as of each of its rows' dates and labels."""
        db = self.db
        is_examples = table == db.target and db.graph.has_examples
        events: list[Field | None] = [None]
        events += [Field('age', (), column) for column in db.date_columns(table)[:MAX_EVENTS]]
        events = [] if is_examples else events
        for path in self.chains(table, 1) if self.settings.use_labels else ():
            is_on_the_way = bool(path) and any(key.theirs[:1] == path for key in keys)
            if db.end(table, path) == db.target and not is_on_the_way:
                events.append(Field('label', path))
        return [Stream(table, keys, event) for event in events]

    def streams(self) -> tuple[list[Stream], list[Stream]]:
        """The near ones, and the far."""
        db, target = self.db, self.db.target
        kinds: dict[str, list[Stream]] = {
            name: [] for name in ('direct', 'near', 'far', 'pair', 'column', 'whole')
        }
        anchors = self.chains(target, 2)
        for table in db.links:
            keys = [key for own in anchors for key in self._keys(target, own, table, 3)]
            for key in keys:
                kind = 'far' if len(key.own) > 1 or len(key.theirs) > 2 else 'near'
                kinds['direct' if kind == 'near' and len(key.theirs) == 1 else kind] += (
                    self._with_events(table, (key,))
                )
            keys = [key for key in keys if len(key.own) == 1 and len(key.theirs) <= 2][:MAX_CHAINS]
            for one, other in combinations(keys, 2):
                if one.own != other.own and one.theirs != other.theirs:
                    kinds['pair'] += self._with_events(table, (one, other))
            for own, theirs in product(self.chains(target, 1), self.chains(table, 1)):
                if (end := db.end(target, own)) == db.end(table, theirs):
                    for column in self._key_columns(end):
                        kinds['column'] += self._with_events(table, (Key(own, theirs, column),))
            kinds['whole'] += self._with_events(table, ()) if db.is_timed(table) else []
        direct = kinds.pop('direct')
        near, *far = (sorted(each, key=_nearness)[:MAX_STREAMS] for each in kinds.values())
        return direct + near, [stream for each in far for stream in each]

    def _key_columns(self, table: str) -> list[str]:
        vocabularies = self.db.rules.schemas[table].vocabularies
        found = [
            each.column for each in vocabularies if each.kind == 'category' and len(each.tokens) > 2
        ]
        return found + [each.column for each in self.columns(table) if each.kind == 'codes']

    def of_history(self, stream: Stream) -> list[Field]:
        """The values of a stream's rows."""
        if stream.event is not None and stream.event.kind == 'label':
            return self.labels(stream.event.path)
        if not self.settings.summaries:
            return []
        found = [each for each in self.fields(stream.table, stream.keys) if each.kind != 'label']
        found += [Field('age')] * (stream.event is not None)
        found += [Field('gap')] + [Field('new day')] * (self.db.times.per_second is not None)
        on_the_way = {key.theirs for key in stream.keys}
        return found + [
            Field('new', path)
            for path in self.chains(stream.table, 1)[1:]
            if path not in on_the_way
        ]

    def second_hop(self, stream: Stream) -> list[Window]:
        """What the rows that a stream's rows are joined to have had, such as a product's sales."""
        on_the_way = {key.theirs[:1] for key in stream.keys}
        inner = []
        for own, table in product(self.chains(stream.table, 1), self.db.links):
            if own not in on_the_way and (own or self.db.takes_time(table)):
                for key in self._keys(stream.table, own, table, 1):
                    inner += self._with_events(table, (key,))
        found = []
        for each in sorted(inner, key=_nearness)[:MAX_INNER]:
            values = [v for v in self.of_history(each) if v.kind in ('label', 'number')]
            values = values if each.event and each.event.kind == 'label' else values[:INNER_NUMBERS]
            found += [Window(each, 'count'), Window(each, 'age', latest=1)]
            found += [Window(each, 'mean', value, latest=LATEST[-1]) for value in values]
        return found

    def spans(self, history: History) -> list[float]:
        """From half the usual gap between an owner's rows to their whole extent."""
        times = history.time
        gaps = np.diff(times)[~history.is_first[1:] & (times[:-1] > ALWAYS)][: 16 * SAMPLE_ROWS]
        if not (gaps > 0).any():
            return []
        shortest = np.median(gaps[gaps > 0]) / 2 / self.db.per_unit
        extent = (self.until - times[times > ALWAYS].min()) / self.db.per_unit
        spans = [3600.0 * hours for hours in HOURS]
        if self.db.times.per_second is None:
            spans = [
                3.0 ** (i + np.ceil(np.log(shortest) / np.log(3))) for i in range(2 * MAX_SPANS)
            ]
        spans = [float(span) for span in spans if shortest <= span < extent]
        spans = spans[:: len(spans) // (MAX_SPANS + 1) + 1]
        if (horizon := self.horizon) and horizon < extent:
            spans = [span for span in spans if not 0.8 < span / horizon < 1.25] + [horizon]
        return sorted(spans)


def _nearness(stream: Stream) -> tuple[int, bool, str]:
    """Labels come first."""
    has_labels = stream.event is not None and stream.event.kind == 'label'
    return stream.length, not has_labels, repr(stream)


def activity(stream: Stream, spans: list[float], has_times: bool) -> list[Window]:
    """How often, and how lately."""
    found = [Window(stream, 'count', span=span) for span in (*spans, None)]
    return found + [Window(stream, 'age', latest=count) for count in (*LATEST, None) if has_times]


def windows(stream: Stream, value: Column, spans: list[float], has_times: bool) -> list[Window]:
    """The statistics of one value."""
    if not isinstance(value, Field):
        return [Window(stream, 'mean', value, latest=n) for n in (*LATEST[:3] * has_times, None)]
    kinds = ['smoothed mean'] * (value.kind == 'label') + ['mean', 'sum']
    found = [Window(stream, kind, value, span) for kind in kinds for span in (*spans, None)]
    found += [Window(stream, 'mean', value, latest=count) for count in LATEST if has_times]
    if (
        value.kind in ('number', 'age', 'gap')
        or value.weights
        or (value.kind == 'label' and not value.values)
    ):
        found.append(Window(stream, 'spread', value))
        return found + [
            Window(stream, kind, value, latest=LATEST[2] if has_times else None)
            for kind in ('largest', 'least')
        ]
    return found + [Window(stream, kind, value) for kind in ('since', 'first') if has_times]
