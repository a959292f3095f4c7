"""The raw features of one type, and the `Schema` that matches them to a model's by their names."""

import re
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
from .numerals import parse_numerals
from .tokens import MIXED, TOKEN_KINDS, Strings, Tokens, Vocabulary, kind_of

EXACT_INTEGERS = 2**24  # float32 holds all integers up to this one exactly.
MISSING = '{} is missing'  # This names the missing-value indicator of a column.
LEFT_OUT, DECLARED, COMMA = 'left out', 'declared', 'decimal comma'  # A column may have one note.


class Part(NamedTuple):
    """The features of one type in one graph.

    Attributes:
        size: The number of rows.
        x: The feature matrix, if there is one.
        names: The name of each feature and of the table's column that it comes from.
        kinds: The kind of each column, as this graph's own table suggests it.
        strings: For each column that holds no numbers, a function that returns its values.
        marks_gaps: Whether the graph comes from `from_pandas`, where a NaN is a missing value.
        exact: The float64 values of the columns that `x` holds too coarsely, or leaves out.
        hint: A sentence for errors, which says where absent or NaN features may have been lost.
        notes: For a column, that a new model leaves it out, that the user has declared its kind, or
            that its strings have a decimal comma. A fitted model reads its columns all the same.
    """

    size: int
    x: Features | None
    names: Sequence[tuple[str, str]] | None = None
    kinds: Mapping[str, str] = {}
    strings: Mapping[str, Callable[[], Strings]] = {}
    marks_gaps: bool = False
    exact: Mapping[str, Tensor] = {}
    hint: str = ''
    notes: Mapping[str, str] = {}

    def features(self) -> Features:
        """Returns `x`, and raises if there is none."""
        if self.x is None:
            raise ValueError(f"The graph has no node features 'x'. {self.hint or NO_FEATURES}")
        return self.x

    def as_strings(self, column: str, known: Sequence[str] = ()) -> Strings:
        """Returns the values of a column as strings, even if this graph has them as numbers.

        Args:
            known: The categories of training. Numbers and lists are spelt as they were there.
        """
        if column in self.strings:
            strings = self.strings[column]()
            if self.kinds.get(column) != 'tags' or not known:
                return strings
            lists = {_words_of(text): text for text in known}
            texts = [lists.get(_words_of(text), text) for text in strings.distinct]
            return Strings(strings.codes, np.array(texts, object))

        codes, distinct = Strings.of(self.numbers(column))
        known = sorted(known, key=len, reverse=True)  # Of '1.0' and '1', the shorter counts.
        spelt = dict(zip(parse_numerals(np.array(known, object))[0], known, strict=True))
        texts = [spelt.get(float(text), text) for text in distinct]
        if '' in known and MISSING.format(column) not in known:  # A blank is no number.
            codes, texts = np.where(codes < 0, len(texts), codes), [*texts, '']
        return Strings(codes, np.array(texts, object))

    def numbers(self, column: str) -> np.ndarray:
        """Returns the float64 `[size]` values of a column of numbers, with NaN for a gap."""
        names = [name for name, _ in self.names or ()]
        if column in self.exact:
            numbers = self.exact[column].cpu().numpy().copy()
        elif column in names:
            # The detour through text turns float32's 0.1 back into 0.1.
            numbers = self._feature(names.index(column)).astype(str).astype(float)
        else:
            raise _missing([column])
        if MISSING.format(column) in names:
            numbers[self._feature(names.index(MISSING.format(column))) != 0] = np.nan
        return numbers

    def _feature(self, position: int) -> np.ndarray:
        return self.features().dense()[:, position].detach().cpu().numpy()


@dataclass(frozen=True)
class RawFeatures:
    """The features of one type of node or edge, as each of the given graphs holds them.

    Attributes:
        parts: The features in each graph.
        name: The name of the type, for errors.
        origin: If only some rows count, their sorted numbers among all rows.
        memo: The matrices that have been made of these features during one call.
        finite: Those of them that are known to hold no NaN and no infinity.
    """

    parts: Sequence[Part]
    name: object = None
    origin: Tensor | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)
    finite: set[Features] = field(default_factory=set, init=False)

    @property
    def num_rows(self) -> int:
        return sum(part.size for part in self.parts) if self.origin is None else len(self.origin)

    def take(self, rows: Tensor) -> 'RawFeatures':
        """Returns the features of which only the sorted `rows` count."""
        return self if len(rows) == self.num_rows else replace(self, origin=rows, memo={})

    def read(self, schema: 'Schema') -> tuple[Features, list[Tokens]]:
        """Returns the values that `schema` names, and the tokens of each of its vocabularies.

        A schema without any values gives one column of zeros.
        """
        if schema not in self.memo:
            with naming(self.name):
                x = concatenate([schema.align(part) for part in self.parts])
                tokens = [_tokens(vocabulary, self.parts) for vocabulary in schema.vocabularies]
            self.memo[schema] = x if self.origin is None else subset(x, self.origin), tokens
        return self.memo[schema]

    def refuse_row(self, row: int) -> NoReturn:
        """Raises the error for a NaN or an infinite value in `row`."""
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
        width: The width of `x`, or 0 if there was none.
        names: A map from each feature to the column that it comes from, if the features have names.
            A feature is a number that is named as its column, a category of its column, or the
            column's `MISSING` indicator.
        vocabularies: The vocabularies of the columns that are read as tokens, beside `x`.
        exact: The columns whose differences float32 would lose.
        commas: The columns of numbers that were strings with a decimal comma.
    """

    width: int
    names: dict[str, str] | None = None
    vocabularies: tuple[Vocabulary, ...] = ()
    exact: tuple[str, ...] = ()
    commas: tuple[str, ...] = ()

    @classmethod
    def fit(cls, raw: RawFeatures, has_times: bool = False) -> 'Schema':
        """Returns the schema of all features of any graph, with tokens from the rows that count.

        With `has_times`, dates are left out, and all strings become tokens. Their kind is then
        decided on the rows that count, so that later rows change nothing.
        """
        parts = raw.parts
        has_x = [part.x is not None for part in parts]
        if any(has_x) and not all(has_x) and not all(part.strings for part in parts):
            raise ValueError(f"Graph {has_x.index(False)} has no 'x', but others do")
        if all(part.names is None for part in parts):
            return cls(0 if parts[0].x is None else parts[0].x.width)

        notes = {column: note for part in parts for column, note in part.notes.items()}
        unread = {column for column, note in notes.items() if note == LEFT_OUT}
        kinds = [pair for part in parts for pair in part.kinds.items() if pair[0] not in unread]
        token_kinds = (*TOKEN_KINDS, 'category', 'id') if has_times else TOKEN_KINDS
        tokenized = {column: kind for column, kind in kinds if kind in token_kinds}
        left_out = unread | {column for column, kind in tokenized.items() if kind != MIXED}
        left_out |= {column for column, kind in kinds if kind == 'date' and has_times}
        pairs = [pair for part in parts for pair in part.names or ()]
        names = {name: column for name, column in pairs if column not in left_out}
        vocabularies = []
        for column, kind in tokenized.items():
            codes, distinct = Strings.joined([part.as_strings(column) for part in parts])
            strings = Strings(codes if raw.origin is None else codes[raw.origin.numpy()], distinct)
            if has_times and kind not in ('tags', MIXED):
                is_declared = notes.get(column) == DECLARED
                kind = kind.removeprefix('large ') if is_declared else kind_of(strings)
            if (vocabulary := Vocabulary.fit(column, kind, strings)).tokens:
                vocabularies.append(vocabulary)

        rows = slice(None) if raw.origin is None or len(parts) > 1 else raw.origin
        exact = set()
        for part in parts:
            precise = ((name, values[rows]) for name, values in part.exact.items() if name in names)
            exact |= {name for name, values in precise if is_coarse(values[values != 0])}
        commas = tuple(column for column in names if notes.get(column) == COMMA)
        return cls(len(names), names, tuple(vocabularies), tuple(sorted(exact)), commas)

    @property
    def has_features(self) -> bool:
        return self.width > 0 or len(self.vocabularies) > 0

    def values(self) -> dict[str, str]:
        """Returns `names` without the missing-value indicators of numbers.

        These are the features that `align` gives, where a missing number is a NaN.
        """
        names = self.names
        if names is None:
            return {f'x[{i}]': f'x[{i}]' for i in range(self.width)}
        flags = {MISSING.format(name) for name, column in names.items() if name == column}
        return {name: column for name, column in names.items() if name not in flags}

    def align(self, part: Part) -> Features:
        """Returns one graph's features in the order of `values`. An absent category is zero."""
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

        x, given = _completed(part, self)
        position = {name: i for i, name in enumerate(given)}
        if exact := [name for name in self.exact if name in part.exact]:
            x = DenseFeatures(x.dense().to(torch.double, copy=True))
        for name in exact:  # A value that the user has changed in `x` stays as it is.
            coarse, fine = x.dense()[:, position[name]], part.exact[name].to(x.device)
            coarse.copy_(fine.where(fine.float() == coarse, coarse))
        values = self.values().items()
        source = [position.get(name, -1) for name, _ in values]
        flag = [position.get(MISSING.format(c), -1) if name == c else -1 for name, c in values]
        if source == list(range(x.width)) and max(flag) < 0:
            return x
        indices = torch.tensor([source, flag], device=x.device)
        return map_rows(x, partial(_gather_columns, indices), len(source))


def known_categories(schema: Schema) -> dict[str, tuple[Sequence[str], bool]]:
    """Returns the categories of each column that has any, and whether the rarest are among them."""
    one_hot: dict[str, list[str]] = {}
    for name, column in (schema.names or {}).items():
        if name not in (column, MISSING.format(column)):
            one_hot.setdefault(column, []).append(name.removeprefix(f'{column}='))
    tokenized = [
        each for each in schema.vocabularies if each.kind in ('category', 'large category')
    ]
    known: dict[str, Any] = {each.column: (each.tokens, False) for each in tokenized}
    return known | {column: (names, True) for column, names in one_hot.items()}


def _forms(names: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns whether each column is in `x` as 'numbers' or as 'categories'.

    A column that has only its missing-value indicator is left out.
    """
    pairs = [(name, column) for name, column in names if name != MISSING.format(column)]
    return {column: 'numbers' if name == column else 'categories' for name, column in pairs}


def _completed(part: Part, schema: Schema) -> tuple[Features, list[str]]:
    """Returns `x` and its names, with the columns of `schema` that it lacks or has in another form.

    Those columns are appended, in the form that they had in training.
    """
    x, wanted = part.x or DenseFeatures(torch.zeros(part.size, 1)), schema.names or {}
    given = part.names or ()
    present = {column for _, column in given}
    columns = set(wanted.values())
    if lacking := sorted(columns - {*present, *part.kinds}):
        raise _missing(lacking)
    given_forms = _forms(given)
    added: dict[str, np.ndarray] = {}
    for column, form in _forms(wanted.items()).items():
        names = [name for name, origin in wanted.items() if origin == column]
        known = [name.removeprefix(f'{column}=') for name in names]
        mark = ',' if column in schema.commas and column in part.strings else None
        if column in present and given_forms.get(column, form) == form and mark is None:
            continue
        size = 8 * part.size * (len(wanted) + len(names))
        check_memory(f"The column '{column}'", size, CPU, 'Pass fewer rows.')
        if column not in part.kinds:
            raise _changed(column, form, given_forms[column])
        if form == 'categories':
            _check_not_numbers(part, column, form, known)
            strings = part.as_strings(column, known)
            code = {f'{column}={value}': i for i, value in enumerate(strings.distinct)}
            code[MISSING.format(column)] = -1
            added |= {name: strings.codes == code.get(name, -2) for name in names}
        else:
            may_have_words = any(tokens.column == column for tokens in schema.vocabularies)
            numbers = _as_numbers(part, column, mark, may_have_words)
            added |= {column: numbers, MISSING.format(column): np.isnan(numbers)}

    if not added:
        return x, [name for name, _ in given]
    kept = [i for i, (_, column) in enumerate(given) if column in columns]
    names = [*(given[i][0] for i in kept), *added]  # Of two equal names, the later one counts.
    rows = [torch.from_numpy(values[:, None]).to(x.device, x.dtype) for values in added.values()]
    return DenseFeatures(torch.cat([x.dense()[:, kept].to(x.dtype), *rows], dim=1)), names


def _tokens(vocabulary: Vocabulary, parts: Sequence[Part]) -> Tokens:
    """Returns the tokens of one column in all graphs, and raises if its kind has changed."""
    column = vocabulary.column
    known = vocabulary.tokens if vocabulary.kind.endswith('category') else ()
    for part in parts:
        if vocabulary.kind != MIXED:
            _check_not_numbers(part, column, vocabulary.kind, vocabulary.tokens)
    return Tokens(vocabulary, Strings.joined([part.as_strings(column, known) for part in parts]))


def _check_not_numbers(part: Part, column: str, before: str, known: Sequence[str]) -> None:
    """Raises if a column now holds numbers or dates, though no `known` value spells a number."""
    if column in part.strings or column not in part.kinds:
        return
    if part.kinds[column] == 'date' or np.isnan(parse_numerals(np.array(known, object))[0]).all():
        raise _changed(column, before, 'numbers')


def _words_of(text: str) -> tuple[str, ...]:
    """Returns a key that is equal for the tags of a list, and for the text of that list."""
    return tuple(re.findall(r'\w+', text))


def is_coarse(values: Tensor) -> bool:
    """Returns whether float32 would lose the differences between some float64 `values`."""
    errors = (values - values.float()).abs().nanmean(0)
    spreads = (values - values.nanmean(0)).abs().nanmean(0)
    return bool((errors > 1e-5 * spreads).any())


def _as_numbers(part: Part, column: str, mark: str | None, may_have_words: bool) -> np.ndarray:
    """Returns the `[size]` numbers of a column that `x` lacks, with NaN for a missing one.

    Args:
        mark: The decimal mark of its strings, if that is known.
    """
    if column not in part.strings or (column in part.exact and mark is None):
        return part.numbers(column)
    codes, distinct = part.strings[column]()
    numbers, _ = parse_numerals(distinct, mark)
    if not may_have_words and (strays := [*filter(str.strip, distinct[np.isnan(numbers)])]):
        raise _changed(column, 'numbers', f'{strays[:5]}')
    return np.append(np.where(np.isinf(numbers), np.nan, numbers), np.nan)[codes]


def _missing(columns: list[str]) -> ValueError:
    """Returns the error for columns of the training data that a later graph lacks."""
    return ValueError(f'The model was trained with the columns {columns}, which are missing')


def _changed(column: str, before: str, now: str) -> ValueError:
    """Returns the error for a column that holds something else than in training."""
    return ValueError(f"The column '{column}' held {before} in training, but now holds {now}")


def _gather_columns(indices: Tensor, rows: Tensor) -> Tensor:
    """Returns the columns `indices[0]` of `rows`, with NaN where the columns `indices[1]` are set.

    The index -1 stands for a column of zeros.
    """
    rows = torch.cat([rows, rows.new_zeros(len(rows), 1, dtype=torch.float)], dim=1)
    return rows[:, indices[0]].masked_fill_(rows[:, indices[1]] != 0, torch.nan)
