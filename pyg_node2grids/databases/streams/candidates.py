"""Lists what screening chooses from: the streams of an example, and their values and windows.

Wherever a list is cut short, the nearest candidates stay, and ties go by name. So the order of the
user's tables does not matter.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np

from ...graph.times import ALWAYS
from ...tasks import Classes
from .database import Database, memoized
from .expressions import Column, Field, JoinPath, Key, Stream, Window
from .history import History

MAX_PATHS = 24  # A table has at most this many paths beyond its own links.
MAX_STREAMS = 32  # Each kind of stream but the direct ones is cut to this many.
MAX_EVENTS = 4  # At most this many of a table's columns of dates make streams.
# A second hop tries `MAX_INNER` streams, and `INNER_NUMBERS` numbers of each.
MAX_INNER, INNER_NUMBERS = 4, 2
MAX_CODES = 2**12  # Up to this many distinct whole numbers may be the codes of a category.
MAX_IDS = 2**14  # The ids of a table of up to this many rows are a category.
MAX_UNNAMED = 64  # Without ids or features, up to this many row numbers are a category.
MAX_LABELS = 64  # Of more classes or outputs, only the commonest are read.
SAMPLE_ROWS = 2**14
LATEST = (1, 3, 10, 30)  # A window by count holds this many of the latest rows.
# A window by time has one of these lengths, from a minute to ten years.
HOURS = (1 / 60, 1 / 6, 1, 4, 24, 72, 168, 672, 2184, 8760, 26_280, 87_600)
MAX_SPANS = 8


class Candidates:
    """The candidates are the fields, streams and windows that one database offers.

    Args:
        until: The time of the last training example. No later row has a part in any choice.
        horizon: How far labels look ahead, in seconds or the unit of the times, or 0 if unknown.
    """

    def __init__(self, db: Database, until: float, horizon: float) -> None:
        self.db, self.until, self.horizon = db, until, horizon
        self.memo: dict[tuple, list] = {}

    @memoized
    def paths(self, table: str, depth: int) -> list[JoinPath]:
        """Returns the paths of up to `depth` links from `table`, the shortest first."""
        db = self.db
        paths: list[JoinPath] = [()]
        for length in range(depth):
            longest = [path for path in paths if len(path) == length]
            paths += [(*path, name) for path in longest for name in db.links[db.end(table, path)]]
            paths = paths[: 1 + len(db.links[table]) + MAX_PATHS]
        return paths

    @memoized
    def _own_fields(self, table: str) -> list[Field]:
        """Returns the fields of a table's own rows. A field of categories has no `values` yet."""
        db, schema = self.db, self.db.rules.schemas[table]
        rows = db.rows_until(table, self.until)
        fields = [Field('tokens', (), vocabulary.column) for vocabulary in schema.vocabularies]
        fields += [Field('age', (), column) for column in db.date_columns(table)]
        if len(rows) > 0:
            sample = rows[:: len(rows) // SAMPLE_ROWS + 1]
            for column in db.number_columns(table):
                fields += _number_fields(column, db.numbers(table, column)[sample])
        if table in db.graph.nodes and table != db.target and 1 < len(rows) <= MAX_IDS:
            is_bare = not schema.has_features and db.graph.num_graphs == 1
            if db.graph.nodes[table].has_ids or (is_bare and len(rows) <= MAX_UNNAMED):
                fields.append(Field('ids'))
        return fields

    def fields(self, table: str, keys: tuple[Key, ...] = ()) -> list[Field]:
        """Returns the fields of a row of `table`, and of the rows within two links of it.

        The rows that a stream's `keys` lead to are left out, as all rows of an owner share them.
        """
        db = self.db
        fields = []
        for path in self.paths(table, 2):
            if any(key.column == '' and path[: len(key.theirs)] == key.theirs for key in keys):
                continue
            end = db.end(table, path)
            wanted = [field for field in self._own_fields(end) if path or field.kind != 'ids']
            fields += [replace(field, path=path) for field in wanted]
            if db.is_timed(end) and (path or not keys):
                fields.append(Field('age', path))
            if path and end == db.target:
                fields += self._labels(path)
        return fields

    def _labels(self, path: JoinPath) -> list[Field]:
        """Returns a field for each output of the label at the end of `path`, if labels are read."""
        task = self.db.task
        if not self.db.settings.use_labels or task is None:
            return []
        if task.out_channels == 1:
            return [Field('label', path)]
        outputs = sorted(range(task.out_channels), key=lambda i: task.prior[i])[-MAX_LABELS:]
        if task.out_channels == 2 and isinstance(task, Classes):
            outputs = outputs[:1]  # The rarer of two classes tells all.
        names = task.names or range(task.out_channels)
        return [Field('label', path, values=(i, str(names[i]))) for i in outputs]

    def streams(self) -> tuple[list[Stream], list[Stream]]:
        """Returns the near streams of an example, which are screened first, and the far ones."""
        by_kind: dict[str, list[Stream]] = defaultdict(list)
        for table in self.db.links:
            for kind, keys in self._matches(table):
                by_kind[kind] += self._with_events(table, keys)
        direct = by_kind.pop('direct', [])
        for kind, streams in by_kind.items():
            by_kind[kind] = sorted(streams, key=_nearness)[:MAX_STREAMS]
        far = by_kind['far'] + by_kind['two keys'] + by_kind['same value'] + by_kind['whole']
        return direct + by_kind['near'], far

    def _matches(self, table: str) -> Iterator[tuple[str, tuple[Key, ...]]]:
        """Yields each way to match an example with rows of `table`: its kind, and its keys."""
        db, target = self.db, self.db.target
        keys = [key for own in self.paths(target, 2) for key in self._keys(target, own, table, 3)]
        for key in keys:
            if len(key.own) > 1 or len(key.theirs) > 2:
                yield 'far', (key,)
            else:
                yield 'direct' if len(key.theirs) == 1 else 'near', (key,)
        short = [key for key in keys if len(key.own) == 1 and len(key.theirs) <= 2]
        for one, other in combinations(short[:MAX_PATHS], 2):
            if one.own != other.own and one.theirs != other.theirs:
                yield 'two keys', (one, other)
        for own, theirs in product(self.paths(target, 1), self.paths(table, 1)):
            if (end := db.end(target, own)) == db.end(table, theirs):
                for column in self._key_columns(end):
                    yield 'same value', (Key(own, theirs, column),)
        if db.is_timed(table):
            yield 'whole', ()

    def _keys(self, start: str, own: JoinPath, table: str, depth: int) -> list[Key]:
        """Returns a key for each path from `table` to where the path `own` leads from `start`."""
        db, end = self.db, self.db.end(start, own)
        keys = []
        for path in self.paths(table, depth)[1:]:
            last_link = db.links[db.end(table, path[:-1])][path[-1]]
            if last_link.parent == end and last_link.is_read:
                keys.append(Key(own, path))
        return keys

    def _key_columns(self, table: str) -> list[str]:
        """Returns the columns of `table` whose shared values make streams: categories and codes."""
        columns = []
        for vocabulary in self.db.rules.schemas[table].vocabularies:
            if vocabulary.kind == 'category' and len(vocabulary.tokens) > 2:
                columns.append(vocabulary.column)
        codes = [field.column for field in self._own_fields(table) if field.kind == 'codes']
        return columns + codes

    def _with_events(self, table: str, keys: tuple[Key, ...]) -> list[Stream]:
        """Returns the stream of `keys`, and the same as of each of its rows' dates and labels.

        A table of examples is no history, so it has only a stream of its labels.
        """
        db = self.db
        events: list[Field | None] = []
        if table != db.target or not db.graph.has_examples:
            dates = db.date_columns(table)[:MAX_EVENTS]
            events += [None, *(Field('age', (), column) for column in dates)]
        for path in self.paths(table, 1):
            is_on_the_way = bool(path) and any(key.theirs[:1] == path for key in keys)
            if db.settings.use_labels and db.end(table, path) == db.target and not is_on_the_way:
                events.append(Field('label', path))
        return [Stream(table, keys, event) for event in events]

    def values(self, stream: Stream) -> list[Field]:
        """Returns the values of a stream's rows, of which windows can be made."""
        if stream.event is not None and stream.is_of_labels:
            return self._labels(stream.event.path)
        if not self.db.settings.summaries:
            return []
        fields = self.fields(stream.table, stream.keys)
        values = [field for field in fields if field.kind != 'label']
        if stream.event is not None:
            values.append(Field('age'))
        values.append(Field('gap'))
        if self.db.has_dates:
            values.append(Field('new day'))
        on_the_way = {key.theirs for key in stream.keys}
        links = self.paths(stream.table, 1)[1:]
        return values + [Field('new', path) for path in links if path not in on_the_way]

    def second_hop(self, stream: Stream) -> list[Window]:
        """Returns windows over the histories of a stream's rows and of their parents.

        For a customer's orders, one is the number of earlier sales of each ordered product.
        """
        on_the_way = {key.theirs[:1] for key in stream.keys}
        inner_streams = []
        for own, table in product(self.paths(stream.table, 1), self.db.links):
            if own not in on_the_way and (own or self.db.inherits_time(table)):
                for key in self._keys(stream.table, own, table, 1):
                    inner_streams += self._with_events(table, (key,))
        windows = []
        for inner in sorted(inner_streams, key=_nearness)[:MAX_INNER]:
            values = [value for value in self.values(inner) if value.kind in ('label', 'number')]
            values = values if inner.is_of_labels else values[:INNER_NUMBERS]
            windows += [Window(inner, 'count'), Window(inner, 'age', latest=1)]
            windows += [Window(inner, 'mean', value, latest=LATEST[-1]) for value in values]
        return windows

    def spans(self, history: History) -> list[float]:
        """Returns the lengths of a stream's windows by time, in seconds or the unit of the times.

        They reach from half the median gap between an owner's rows to the extent of all rows. The
        horizon replaces any that is close to it.
        """
        times = history.time
        is_gap = ~history.is_first[1:] & (times[:-1] > ALWAYS)
        gaps = np.diff(times)[is_gap][: 16 * SAMPLE_ROWS]
        if not (gaps > 0).any():
            return []
        shortest = np.median(gaps[gaps > 0]) / 2 / self.db.per_unit
        extent = (self.until - times[times > ALWAYS].min()) / self.db.per_unit
        if self.db.has_dates:
            spans = [3600.0 * hours for hours in HOURS]
        else:
            least_power = np.ceil(np.log(shortest) / np.log(3))
            spans = [3.0 ** (i + least_power) for i in range(2 * MAX_SPANS)]
        spans = [float(span) for span in spans if shortest <= span < extent]
        spans = spans[:: len(spans) // (MAX_SPANS + 1) + 1]
        if 0 < (horizon := self.horizon) < extent:
            spans = [span for span in spans if not 0.8 < span / horizon < 1.25] + [horizon]
        return sorted(spans)


def _number_fields(column: str, sample: np.ndarray) -> Iterator[Field]:
    """Yields the fields of a column of numbers that vary within a `sample` of its values."""
    known = sample[~np.isnan(sample)]
    if 0 < len(known) < len(sample):
        yield Field('missing', (), column)
    if len(known) > 0 and known.min() < known.max():
        yield Field('number', (), column)
    are_whole = (known == known.round()).all()
    if are_whole and 2 < len(np.unique(known)) <= min(MAX_CODES, len(known) / 4):
        yield Field('codes', (), column)


def _nearness(stream: Stream) -> tuple[int, bool, str]:
    """Returns a key that sorts streams by their length, then with labels first, then by name."""
    return stream.length, not stream.is_of_labels, repr(stream)


def activity_windows(stream: Stream, spans: list[float], has_times: bool) -> list[Window]:
    """Returns the windows that tell the frequency and the recency of a stream's rows."""
    windows = [Window(stream, 'count', span=span) for span in (*spans, None)]
    if has_times:
        windows += [Window(stream, 'age', latest=count) for count in (*LATEST, None)]
    return windows


def value_windows(history: History, value: Column, spans: list[float]) -> list[Window]:
    """Returns the windows that hold the statistics of one `value` of a stream's rows."""
    stream = history.stream
    counts = LATEST if history.has_times else ()  # Rows without times have no latest ones.
    if not isinstance(value, Field):  # A second hop gets only a few means.
        return [Window(stream, 'mean', value, latest=count) for count in (*counts[:3], None)]
    names = ('smoothed mean', 'mean', 'sum') if value.kind == 'label' else ('mean', 'sum')
    windows = [Window(stream, name, value, span) for name in names for span in (*spans, None)]
    windows += [Window(stream, 'mean', value, latest=count) for count in counts]
    is_single_label = value.kind == 'label' and not value.values
    if value.kind in ('number', 'age', 'gap') or value.weights or is_single_label:
        latest = LATEST[2] if history.has_times else None
        windows.append(Window(stream, 'spread', value))
        windows += [Window(stream, name, value, latest=latest) for name in ('largest', 'least')]
    elif history.has_times:  # The value is a flag.
        windows += [Window(stream, name, value) for name in ('since', 'first')]
    return windows
