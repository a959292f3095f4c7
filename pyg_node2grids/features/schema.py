"""Features with names, which are matched by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import index_to_mask

from ..checks import is_frame
from ..devices import CPU, check_memory
from .matrix import DenseFeatures, Features, View
from .tokens import TOKEN_KINDS, Strings, Tokens, Vocabulary

# The attributes of a graph that its schema is read from.
SCHEMA_KEYS = ('feature_names', 'feature_columns', 'column_kinds', 'column_values')
EXACT_INTEGERS = 2**24  # In float32.
MISSING = '{} is missing'


class Table(NamedTuple):
    """One graph's features, as it has them itself."""

    graph: Data
    x: Features
    schema: 'Schema | None'


@dataclass(frozen=True)
class Schema:
    """Each feature is a number named as its column, a category of its column, or its `MISSING`."""

    names: tuple[str, ...]
    columns: tuple[str, ...]  # Of the table, for each feature.
    vocabularies: tuple[Vocabulary, ...] = ()  # Of the columns that are read beside `x`.

    @classmethod
    def of(cls, graph: Data, width: int) -> 'Schema | None':
        if is_frame(graph.x):
            names = tuple(graph.x.columns)
            is_named = all(isinstance(name, str) for name in names) and len(set(names)) == width
            return cls(tuple(map(str, names)), tuple(map(str, names))) if is_named else None
        has_names = 'feature_columns' in graph and graph.x is not None
        if not has_names and 'column_values' not in graph:
            return None
        if isinstance(graph, Batch):
            raise TypeError("Pass the graphs of 'from_pandas' as a list, and not as a 'Batch'")
        if graph.x is None:
            return cls((), ())
        if not has_names:
            names = tuple(f'added feature {i}' for i in range(width))
            return cls(names, names)
        if len(graph.feature_names) > width:
            raise ValueError(
                f"'x' has {width} columns, but there are {len(graph.feature_names)} "
                "'feature_names'. Drop columns from the table, before 'from_pandas'"
            )
        added = [f'added feature {i}' for i in range(width - len(graph.feature_names))]
        return cls((*graph.feature_names, *added), (*graph.feature_columns, *added))

    @classmethod
    def fit(cls, tables: Sequence[Table]) -> 'Schema':
        """All features of the training graphs. A column that has tokens in one has them in all."""
        kinds = {
            column: kind
            for table in tables
            for column, kind in kinds_of(table.graph).items()
            if kind in TOKEN_KINDS
        }
        vocabularies = []
        for column, kind in kinds.items():
            parts = [_strings(table, column) for table in tables]
            vocabularies.append(Vocabulary.fit(column, kind, parts))
        schemas = [table.schema for table in tables if table.schema is not None]
        pairs = {name: c for schema in schemas for name, c in schema._pairs() if c not in kinds}
        return cls(tuple(pairs), tuple(pairs.values()), tuple(v for v in vocabularies if v.tokens))

    def without(self, columns: Sequence[str]) -> 'Schema':
        pairs = {name: column for name, column in self._pairs() if column not in columns}
        return Schema(tuple(pairs), tuple(pairs.values()), self.vocabularies)

    def with_tokens_of(self, tables: Sequence[Table], rows: Tensor) -> 'Schema':
        """With vocabularies from only some `rows` of the tables, which are numbered through."""
        sizes = [table.x.num_rows for table in tables]
        masks = index_to_mask(rows, sum(sizes)).split(sizes)
        vocabularies = []
        for column, kind, _ in self.vocabularies:
            parts = [_strings(table, column) for table in tables]
            pairs = zip(parts, masks, strict=True)
            parts = [part._replace(codes=part.codes[mask.numpy()]) for part, mask in pairs]
            vocabularies.append(Vocabulary.fit(column, kind, parts))
        return Schema(self.names, self.columns, tuple(v for v in vocabularies if v.tokens))

    def _pairs(self) -> list[tuple[str, str]]:
        return list(zip(self.names, self.columns, strict=True))

    def _kinds(self) -> dict[str, str]:
        """Of the columns that have any value."""
        pairs = [(name, column) for name, column in self._pairs() if name != MISSING.format(column)]
        return {column: 'numbers' if name == column else 'categories' for name, column in pairs}

    def values(self) -> list[tuple[str, str]]:
        """The features of `align`: all but the flags of missing numbers, which become NaN."""
        flags = {MISSING.format(name) for name, column in self._pairs() if name == column}
        return [(name, column) for name, column in self._pairs() if name not in flags]

    def tokens(self, tables: Sequence[Table]) -> list[Tokens]:
        """Those of each vocabulary, for the nodes of all `tables`."""
        found = []
        for vocabulary in self.vocabularies:
            column, kind, _ = vocabulary
            for table in tables:
                now = kinds_of(table.graph).get(column)
                if now == 'date' or (
                    now == 'number' and not any(map(_is_number, vocabulary.tokens))
                ):
                    raise _changed(column, kind, 'numbers')
            found.append(Tokens(vocabulary, [_strings(table, column) for table in tables]))
        return found

    def align(self, table: Table) -> Features:
        """The features `values` of another table. A category that it lacks is zero."""
        x, given = self._completed(table)
        position = {name: i for i, name in enumerate(given.names)}
        values = self.values()
        if not values:
            return DenseFeatures(torch.zeros(1, 1, device=x.device).expand(x.num_rows, 1))
        source = [position.get(name, -1) for name, _ in values]
        flag = [position.get(MISSING.format(c), -1) if name == c else -1 for name, c in values]
        if source == list(range(x.width)) and max(flag) < 0:
            return x
        indices = torch.tensor([source, flag], device=x.device)
        return View(x, None, partial(_gather_columns, indices), len(source))

    def _completed(self, table: Table) -> tuple[Features, 'Schema']:
        """`x` and its names, followed by the columns that it lacks or has in another form."""
        x, given = table.x, table.schema or self
        if lacking := sorted(set(self.columns) - {*given.columns, *kinds_of(table.graph)}):
            raise _missing(lacking)
        theirs = given._kinds()
        added: dict[str, np.ndarray] = {}
        for column, kind in self._kinds().items():
            if column in given.columns and theirs.get(column, kind) == kind:
                continue
            check_memory(
                f"The column '{column}'",
                8 * x.num_rows * (x.width + self.columns.count(column)),
                CPU,
                'Pass fewer rows.',
            )
            if column not in kinds_of(table.graph):
                raise _changed(column, kind, theirs[column])
            read = _as_numbers if kind == 'numbers' else self._as_categories
            added |= read(column, _strings(table, column), theirs.get(column))
        if not added:
            return x, given
        own = x.dense()[:, : len(given.names)]
        rows = torch.from_numpy(np.stack(list(added.values()), axis=1)).to(x.device, x.dtype)
        names = *given.names, *added  # Of two equal names, the later one counts.
        return DenseFeatures(torch.cat([own.to(x.dtype), rows], dim=1)), Schema(names, names)

    def _as_categories(
        self, column: str, strings: Strings, now: str | None
    ) -> dict[str, np.ndarray]:
        names = [name for name, origin in self._pairs() if origin == column]
        if now == 'numbers' and not any(_is_number(name[len(column) + 1 :]) for name in names):
            raise _changed(column, 'categories', now)
        code = {f'{column}={value}': i for i, value in enumerate(strings.distinct)}
        code[MISSING.format(column)] = -1
        return {name: strings.codes == code.get(name, -2) for name in names}


def _as_numbers(column: str, strings: Strings, now: str | None) -> dict[str, np.ndarray]:
    if strays := [text for text in strings.distinct if not _is_number(text)]:
        raise _changed(column, 'numbers', f'{strays[:5]}')
    numbers = np.append(strings.distinct.astype(float), np.nan)[strings.codes]
    return {column: numbers, MISSING.format(column): np.isnan(numbers)}


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _strings(table: Table, column: str) -> Strings:
    """The values of a column as strings, even if this table has them as numbers."""
    if (strings := strings_of(table.graph, column)) is not None:
        return strings
    names = () if table.schema is None else table.schema.names
    if column not in names:
        raise _missing([column])
    rows = table.x.dense().detach().cpu().numpy()
    numbers = rows[:, names.index(column)]
    if np.abs(numbers).max(initial=0) > EXACT_INTEGERS:
        raise _changed(column, 'categories', "numbers. Convert it with .astype('category')")
    numbers = numbers.astype(str).astype(float)  # So that float32's 0.1 is 0.1 again.
    if MISSING.format(column) in names:
        numbers[rows[:, names.index(MISSING.format(column))] != 0] = np.nan
    return Strings.of(numbers)


def _missing(columns: list[str]) -> ValueError:
    return ValueError(f'The model was trained with the columns {columns}, which are missing')


def _changed(column: str, before: str, now: str) -> ValueError:
    return ValueError(f"The column '{column}' held {before} in training, but now holds {now}")


def _gather_columns(indices: Tensor, rows: Tensor) -> Tensor:
    rows = torch.cat([rows, rows.new_zeros(len(rows), 1, dtype=torch.float)], dim=1)  # At -1.
    return rows[:, indices[0]].masked_fill_(rows[:, indices[1]] != 0, torch.nan)


def kinds_of(graph: Data) -> dict[str, str]:
    """The kind of each column, as its own table suggests it."""
    return dict(graph.column_kinds.tolist()) if 'column_kinds' in graph else {}


def strings_of(graph: Data, column: str) -> Strings | None:
    """The values of each node, unless the column holds numbers or is not there."""
    if 'column_values' not in graph or column not in graph.column_values.names:
        return None
    values = graph.column_values
    level = values.names.index(column)
    codes = values.codes[level][graph.node_row.cpu().numpy()].astype(np.int64)
    codes[~graph.node_has_name.cpu().numpy()] = -1
    return Strings(codes, values.levels[level].to_numpy(object))
