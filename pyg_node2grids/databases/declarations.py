"""Writes down what `from_tables` was told, so that a model can read later tables alike."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ..files import plain
from .forecast import Forecast
from .parsed import ParsedTables


def declarations(
    tables: Mapping[str, Any], parsed: ParsedTables, time: Mapping[str, Any], y: Any, examples: Any
) -> str:
    """Returns the arguments as the text of a dict, which `ast.literal_eval` reads.

    Its 'keys' have the names of the index of each table that is read, and `None` for a table of
    bare ids. A `Forecast` is the dict of its arguments but `at`. A value of a type that Python
    cannot spell, such as a date, is its text.
    """
    links: dict[str, dict[Any, str]] = {}
    for (table, _, parent), key in parsed.keys.items():
        links.setdefault(table, {})[key] = parent
    if isinstance(y, Forecast):
        given = {field.name: getattr(y, field.name) for field in fields(y) if field.name != 'at'}
        y = given | y.durations() | {'where': y.filters() or None}
    keys = {
        name: None if tables[name] is None else list(tables[name].index.names)
        for name in parsed.tables
    }
    time = {name: time[name] for name in time if name in keys}
    arguments = {'keys': keys, 'links': links, 'time': time, 'kinds': dict(parsed.kinds)}
    return repr(_literal(arguments | {'y': y, 'examples': examples}))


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
