"""The features of one type as its graphs hold them, and their names, by which they are matched."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..checks import naming
from ..devices import CPU, check_memory
from ..files import stored_as
from .matrix import NO_FEATURES, DenseFeatures, Features, concatenate, map_rows, subset
from .tokens import TOKEN_KINDS, Strings, Tokens, Vocabulary, kind_of

EXACT_INTEGERS = 2**24  # In float32.
MISSING = '{} is missing'
MIN_ROWS = 20  # In a smaller table, all categories may happen to be new.


class Part(NamedTuple):
    """The features in one graph."""

    size: int
    x: Features | None
    names: Sequence[tuple[str, str]] | None = None  # Each feature's, and that of its column.
    kinds: Mapping[str, str] = {}  # Of each column, as its own table suggests it.
    strings: Mapping[str, Callable[[], Strings]] = {}  # Of the columns that hold no numbers.
    marks_gaps: bool = False  # Whether it is of `from_pandas`, where a NaN is a gap.
    exact: Mapping[str, Tensor] = {}  # float64, of the columns that `x` has too coarsely.
    hint: str = ''  # Where features that are missing, or NaN, may have been lost.

    def features(self) -> Features:
        if self.x is None:
            raise ValueError(f"The graph has no node features 'x'. {self.hint or NO_FEATURES}")
        return self.x

    def as_strings(self, column: str) -> Strings:
        """The values of a column as strings, even if this graph has them as numbers."""
        if column in self.strings:
            return self.strings[column]()
        names = [name for name, _ in self.names or ()]
        if column not in names:
            raise _missing([column])
        rows = self.features().dense().detach().cpu().numpy()
        numbers = rows[:, names.index(column)]
        if np.abs(numbers).max(initial=0) > EXACT_INTEGERS:
            raise _changed(column, 'categories', "numbers. Convert it with .astype('category')")
        numbers = numbers.astype(str).astype(float)  # So that float32's 0.1 is 0.1 again.
        if MISSING.format(column) in names:
            numbers[rows[:, names.index(MISSING.format(column))] != 0] = np.nan
        return Strings.of(numbers)


@dataclass(frozen=True)
class RawFeatures:
    """The features of one type of node or edge, in each of the graphs that were given.

    Attributes:
        name: That of the type, for errors.
        origin: If only some rows count, the sorted number of each among all.
    """

    parts: Sequence[Part]
    name: object = None
    origin: Tensor | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)  # What was made of it, for one call.

    @property
    def num_rows(self) -> int:
        return sum(part.size for part in self.parts) if self.origin is None else len(self.origin)

    def take(self, rows: Tensor) -> 'RawFeatures':
        return self if len(rows) == self.num_rows else replace(self, origin=rows, memo={})

    def read(self, schema: 'Schema') -> tuple[Features, list[Tokens]]:
        """The features of `schema`, and its tokens. A schema without any has a column of zeros."""
        if schema not in self.memo:
            with naming(self.name):
                x = concatenate([schema.align(part) for part in self.parts])
                tokens = [_tokens(vocabulary, self.parts) for vocabulary in schema.vocabularies]
            self.memo[schema] = x if self.origin is None else subset(x, self.origin), tokens
        return self.memo[schema]

    def refuse_row(self, row: int) -> NoReturn:
        """Raises the error for a NaN or an infinite value."""
        row = row if self.origin is None else int(self.origin[row])
        starts = list(accumulate((part.size for part in self.parts), initial=0))
        i = bisect_right(starts, row) - 1
        where = f'row {row - starts[i]}' + (f' of graph {i}' if len(self.parts) > 1 else '')
        with naming(self.name):
            raise ValueError(
                f"'x' has a NaN or infinite value in {where}. missing='mean' fills NaN. "
                f'{self.parts[i].hint}'.strip()
            )


@stored_as('schema')
@dataclass(frozen=True, eq=False)
class Schema:
    """The features that a model was trained on.

    Attributes:
        width: That of `x`, or 0 without one.
        names: If the features have any, the column that each comes from. A feature is a number
            that is named as its column, a category of its column, or its `MISSING`.
        vocabularies: Of the columns that are read beside `x`.
        exact: The columns whose differences float32 would lose.
    """

    width: int
    names: dict[str, str] | None = None
    vocabularies: tuple[Vocabulary, ...] = ()
    exact: tuple[str, ...] = ()

    @classmethod
    def fit(cls, table: RawFeatures, has_times: bool = False) -> 'Schema':
        """All features of any of the graphs, with the tokens of the rows that count.

        If it `has_times`, dates are left out. And all strings are tokens, whose kind is that of
        the rows that count, so that later rows change nothing.
        """
        parts = table.parts
        has_x = [part.x is not None for part in parts]
        if any(has_x) and not all(has_x) and not all(part.strings for part in parts):
            raise ValueError(f"Graph {has_x.index(False)} has no 'x', but others do")
        if all(part.names is None for part in parts):
            return cls(0 if parts[0].x is None else parts[0].x.width)

        kinds = [pair for part in parts for pair in part.kinds.items()]
        token_kinds = (*TOKEN_KINDS, 'category', 'id') if has_times else TOKEN_KINDS
        of_tokens = {column: kind for column, kind in kinds if kind in token_kinds}
        left_out = {*of_tokens, *(c for c, kind in kinds if kind == 'date' and has_times)}
        pairs = [pair for part in parts for pair in part.names or ()]
        names = {name: column for name, column in pairs if column not in left_out}
        vocabularies = []
        for column, kind in of_tokens.items():
            codes, distinct = Strings.joined([part.as_strings(column) for part in parts])
            codes = codes if table.origin is None else codes[table.origin.numpy()]
            kind = kind_of(Strings(codes, distinct)) if has_times and kind != 'tags' else kind
            vocabularies.append(Vocabulary.fit(column, kind, Strings(codes, distinct)))
        rows = slice(None) if table.origin is None or len(parts) > 1 else table.origin
        exact = {
            n
            for p in parts
            for n, v in p.exact.items()
            if n in names and is_coarse(v[rows][v[rows] != 0])
        }
        vocabularies = [each for each in vocabularies if each.tokens]
        return cls(len(names), names, tuple(vocabularies), tuple(sorted(exact)))

    @property
    def has_features(self) -> bool:
        return self.width > 0 or len(self.vocabularies) > 0

    def values(self) -> dict[str, str]:
        """The features of `align`: all but the flags of missing numbers, which become NaN."""
        names = self.names
        if names is None:
            return {f'x[{i}]': f'x[{i}]' for i in range(self.width)}
        flags = {MISSING.format(name) for name, column in names.items() if name == column}
        return {name: column for name, column in names.items() if name not in flags}

    def align(self, part: Part) -> Features:
        """The features `values` of any graph. A category that it lacks is zero."""
        if self.names is None or part.names is None:
            if self.width == 0 and part.x is not None and not part.kinds:
                raise ValueError(
                    "The model was trained without features, but this graph has an 'x'"
                )
            if self.width > 0 and (width := part.features().width) != self.width:
                raise ValueError(f"'x' has {width} features, but training has {self.width}")
            part = part._replace(names=list((self.names or {}).items()))
        if self.width == 0:
            return DenseFeatures(torch.zeros(1, 1).expand(part.size, 1))
        if self.names is None:
            return part.features()

        x, given = _completed(part, self.names)
        position = {name: i for i, name in enumerate(given)}
        if exact := [name for name in self.exact if name in part.exact]:
            x = DenseFeatures(x.dense().to(torch.double, copy=True))
        for name in exact:  # Unless the user has changed a value in `x`.
            coarse, fine = x.dense()[:, position[name]], part.exact[name].to(x.device)
            coarse.copy_(fine.where(fine.float() == coarse, coarse))
        values = self.values().items()
        source = [position.get(name, -1) for name, _ in values]
        flag = [position.get(MISSING.format(c), -1) if name == c else -1 for name, c in values]
        if source == list(range(x.width)) and max(flag) < 0:
            return x
        indices = torch.tensor([source, flag], device=x.device)
        return map_rows(x, partial(_gather_columns, indices), len(source))


def _forms(names: Iterable[tuple[str, str]]) -> dict[str, str]:
    """How each column that has any value stands in `x`."""
    pairs = [(name, column) for name, column in names if name != MISSING.format(column)]
    return {column: 'numbers' if name == column else 'categories' for name, column in pairs}


def _completed(part: Part, wanted: dict[str, str]) -> tuple[Features, list[str]]:
    """`x` and its names, followed by the `wanted` columns that it lacks or has in another form."""
    x, given = part.x or DenseFeatures(torch.zeros(part.size, 1)), part.names or ()
    present = {column for _, column in given}
    if lacking := sorted(set(wanted.values()) - {*present, *part.kinds}):
        raise _missing(lacking)
    theirs = _forms(given)
    added: dict[str, np.ndarray] = {}
    for column, form in _forms(wanted.items()).items():
        names = [name for name, origin in wanted.items() if origin == column]
        if form == 'categories' and column in part.kinds:
            _check_categories(part, column, [n.removeprefix(f'{column}=') for n in names])
        if column in present and theirs.get(column, form) == form:
            continue
        size = 8 * part.size * (x.width + len(names))
        check_memory(f"The column '{column}'", size, CPU, 'Pass fewer rows.')
        are_numbers = any(_is_number(name[len(column) + 1 :]) for name in names)
        is_changed = theirs.get(column) == 'numbers' and not are_numbers
        if column not in part.kinds or (is_changed and column not in part.strings):
            raise _changed(column, form, theirs[column])
        strings = part.as_strings(column)
        if form == 'numbers':
            added |= _as_numbers(column, strings)
        else:
            code = {f'{column}={value}': i for i, value in enumerate(strings.distinct)}
            code[MISSING.format(column)] = -1
            added |= {name: strings.codes == code.get(name, -2) for name in names}
    names = [*(name for name, _ in given), *added]  # Of two equal names, the later one counts.
    if not added:
        return x, names
    own = x.dense()[:, : len(given)].to(x.dtype)
    rows = torch.from_numpy(np.stack(list(added.values()), axis=1)).to(x.device, x.dtype)
    return DenseFeatures(torch.cat([own, rows], dim=1)), names


def _tokens(vocabulary: Vocabulary, parts: Sequence[Part]) -> Tokens:
    for part in parts:
        now = None if vocabulary.column in part.strings else part.kinds.get(vocabulary.column)
        if now == 'date' or (now == 'number' and not any(map(_is_number, vocabulary.tokens))):
            raise _changed(vocabulary.column, vocabulary.kind, 'numbers')
        if vocabulary.kind in ('category', 'large category'):
            _check_categories(part, vocabulary.column, vocabulary.tokens)
    strings = Strings.joined([part.as_strings(vocabulary.column) for part in parts])
    return Tokens(vocabulary, strings)


def _check_categories(part: Part, column: str, known: Sequence[str]) -> None:
    """A category may be new. But if all are, or one is spelt anew, the column has changed."""
    if column not in part.strings:
        return
    codes, distinct = part.strings[column]()
    new = set(distinct).difference(known)
    if not new:
        return
    gone = {_plain_spelling(name): name for name in set(known).difference(distinct)}
    for name in sorted(new) if gone else ():
        if (before := gone.get(_plain_spelling(name))) is not None:
            raise _changed(column, repr(before), f'{name!r} in its place. Spell it as before')
    if len(new) == len(distinct) and (codes >= 0).sum() >= MIN_ROWS:
        now = f'only others, such as {sorted(new)[:3]}. If that is right, set them to None'
        raise _changed(column, f'categories such as {list(known[:3])}', now)


def _plain_spelling(text: str) -> str | float:
    return float(text) if _is_number(text) else text.strip().casefold()


def is_coarse(values: Tensor) -> bool:
    """Whether float32 would lose the differences between some float64 `values`."""
    errors, spreads = ((values - v).abs().nanmean(0) for v in (values.float(), values.nanmean(0)))
    return bool((errors > 1e-5 * spreads).any())


def _as_numbers(column: str, strings: Strings) -> dict[str, np.ndarray]:
    texts = [text.strip() or 'nan' for text in strings.distinct]
    if strays := [text for text in texts if not _is_number(text)]:
        raise _changed(column, 'numbers', f'{strays[:5]}')
    numbers = np.array([*texts, 'nan'], float)[strings.codes]
    return {column: numbers, MISSING.format(column): np.isnan(numbers)}


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _missing(columns: list[str]) -> ValueError:
    return ValueError(f'The model was trained with the columns {columns}, which are missing')


def _changed(column: str, before: str, now: str) -> ValueError:
    return ValueError(f"The column '{column}' held {before} in training, but now holds {now}")


def _gather_columns(indices: Tensor, rows: Tensor) -> Tensor:
    rows = torch.cat([rows, rows.new_zeros(len(rows), 1, dtype=torch.float)], dim=1)  # At -1.
    return rows[:, indices[0]].masked_fill_(rows[:, indices[1]] != 0, torch.nan)
