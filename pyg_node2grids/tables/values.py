"""Gives a column of Python objects the dtype of its values, without changing any of them."""

from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# pandas has a nullable dtype for each of these results of `infer_dtype`.
NULLABLE = ('integer', 'floating', 'mixed-integer-float', 'boolean', 'string', 'timedelta')


def with_dtypes(table: 'DataFrame') -> 'DataFrame':
    """Applies `with_dtype` to each column of `table` in place, and returns `table`."""
    for name in table.columns[table.dtypes == 'object']:
        table[name] = with_dtype(table[name])
    return table


def with_dtype(column: 'Series') -> 'Series':
    """Returns a column of objects in the nullable dtype that holds all its values, if one does.

    Among values that are not text, '' is a missing one. Integers with gaps stay integers, since
    floats would round large ids.
    """
    import pandas as pd

    if column.dtype != object:
        return column
    kind = pd.api.types.infer_dtype(column)
    if kind in ('mixed', 'mixed-integer', 'decimal'):
        column = pd.Series(map(_plain, column), column.index, object, column.name)
        kind = pd.api.types.infer_dtype(column)
    if kind in NULLABLE:
        with suppress(OverflowError, TypeError, ValueError):  # No dtype holds such large integers.
            return pd.Series(pd.array(column.to_numpy()), column.index, name=column.name)
    return column


def _plain(value: Any) -> Any:
    """Returns `None` for a blank, and a decimal as an integer or a float that has its digits."""
    if isinstance(value, str):
        return value if value.strip() else None
    if not isinstance(value, Decimal):
        return value
    if value.as_tuple().exponent == 0:
        return int(value)
    return float(value) if value.is_nan() or Decimal(repr(float(value))) == value else value
