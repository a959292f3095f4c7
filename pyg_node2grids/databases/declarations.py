"""Writes down what `from_tables` was told, so that a model can read later tables alike."""

import ast
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from ..files import plain
from .forecast import Forecast
from .parsed import ParsedTables


class Declarations(NamedTuple):
    """The arguments of a call of `from_tables` with a `Forecast`. Models store them as text.

    Attributes:
        keys: The names of the index of each table that is read, or `None` for one of bare ids.
        y: The arguments of the `Forecast`, but for `at`.
    """

    keys: dict[str, list[Hashable] | None]
    links: dict[str, dict[Hashable, str]]
    time: dict[str, Any]
    kinds: dict[str, str | None]
    y: dict[str, Any]

    @classmethod
    def of(
        cls, tables: Mapping[str, Any], parsed: ParsedTables, time: Mapping[str, Any], y: Forecast
    ) -> 'Declarations':
        """Returns the declarations of `parsed`, which was made of `tables`."""
        keys = {
            name: None if tables[name] is None else list(tables[name].index.names)
            for name in parsed.tables
        }
        links: dict[str, dict[Hashable, str]] = {}
        for link in parsed.parents:
            links.setdefault(link[0], {})[parsed.keys[link]] = link[2]
        time = {name: time[name] for name in time if name in keys}
        given = {field.name: getattr(y, field.name) for field in fields(y) if field.name != 'at'}
        given |= y.durations() | {'where': y.filters() or None}
        return cls(keys, links, time, dict(parsed.kinds), given)

    def as_text(self) -> str:
        """Returns the text of a dict. A value that Python cannot spell, as a date, is its text."""
        return repr(_literal(self._asdict()))

    @classmethod
    def from_text(cls, text: str) -> 'Declarations':
        """Undoes `as_text`, and runs no code."""
        return cls(**ast.literal_eval(text))

    @property
    def forecast(self) -> Forecast:
        return Forecast(**self.y)

    def for_tables(self, tables: Iterable[str]) -> 'Declarations':
        """Returns the declarations of `tables`, of the forecast's, and of all their parents."""
        needed = [*tables, self.y['events'], self.y['active_in'] or self.y['events']]
        for table in needed:  # The list grows as it is read.
            needed += {*self.links.get(table, {}).values()} - {*needed}
            if self.keys[table] is None:  # Its rows are the ids of all tables that link to it.
                children = [child for child in self.links if table in self.links[child].values()]
                needed += {*children} - {*needed}

        def of_needed(by_table: dict[str, Any]) -> dict[str, Any]:
            return {table: value for table, value in by_table.items() if table in needed}

        return self._replace(
            keys=of_needed(self.keys), links=of_needed(self.links), time=of_needed(self.time)
        )


def _literal(value: Any) -> Any:
    """Returns `value` in built-in types, with `None` for a missing value."""
    import pandas as pd

    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    try:
        return None if pd.isna(value) is True else plain(value)
    except TypeError:
        return str(value)
