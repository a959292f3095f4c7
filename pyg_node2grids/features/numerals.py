"""Reads the numbers that strings spell: plain ones, amounts like '$1,386.37', and hours."""

from typing import Any

import numpy as np

POINTED = (
    '$£¥₹'  # Amounts of these currencies have a decimal point, wherever either could be meant.
)
UNIT = rf'[{POINTED}€%]|\b(?:USD|EUR|GBP|CHF|JPY|CAD|AUD|CNY|INR|BRL|SEK|NOK|DKK|PLN)\b'
SPACES = "[ '\u00a0\u202f]"  # These may part the thousands beside either decimal mark.
CLOCK = r'(?i)^(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?(?:[+-]\d\d(?::\d\d)?)?$'


def parse_numerals(texts: np.ndarray, mark: str | None = None) -> tuple[np.ndarray, str | None]:
    """Returns the float64 `[n]` number that each of `texts` spells, or NaN, and their decimal mark.

    Args:
        mark: The decimal mark, '.' or ','. By default it is the one that reads more of the texts.
            The result's is `None` if both read as many, but as different numbers.
    """
    import pandas as pd

    stripped = pd.Series(texts, dtype=object).str.strip()
    plain = pd.to_numeric(stripped, errors='coerce').to_numpy(float, copy=True)
    is_plain = ~np.isnan(plain) | (stripped == '').to_numpy()
    if is_plain.all() and mark != ',':
        return plain, '.'
    units = set(stripped.str.extract(f'({UNIT})')[0].dropna())
    bare = stripped.str.replace(r'^\((.*)\)$', r'-\1', regex=True)  # Accounts bracket a loss.
    if len(units) == 1:  # Amounts in different currencies are not one quantity.
        bare = bare.str.replace(rf'\s*(?:{UNIT})\s*', '', n=1, regex=True)
    hours = _hours(stripped)
    with_point = np.fmax(np.fmax(plain, _amounts(bare, '.', ',')), hours)
    with_comma = np.fmax(_amounts(bare, ',', '.'), hours)

    if mark is None:
        lead = np.isnan(with_comma).sum() - np.isnan(with_point).sum()
        has_point = units <= set(POINTED) if units else not stripped.str.contains(',').any()
        is_same = np.array_equal(with_point, with_comma, equal_nan=True)
        mark = ',' if lead < 0 else '.' if lead > 0 or has_point or is_same else None
    return (with_comma if mark == ',' else with_point), mark


def _amounts(texts: Any, mark: str, thousands: str) -> np.ndarray:
    """Returns the `[n]` numbers that a Series of `texts` spells with these two marks, or NaN."""
    gap = f'(?:[{thousands}]|{SPACES})'
    whole = rf'\d+|[1-9]\d{{0,2}}(?:{gap}\d{{3}}|[{thousands}]\d\d)*{gap}\d{{3}}'
    valid = texts.where(texts.str.fullmatch(rf'[+-]?(?:{whole})(?:[{mark}]\d+)?'), 'nan')
    return valid.str.replace(gap, '', regex=True).str.replace(mark, '.').to_numpy(float)


def _hours(texts: Any) -> np.ndarray:
    """Returns the `[n]` hours of each time of day in a Series of `texts`, or NaN."""
    parts = texts.str.extract(CLOCK)
    hours, minutes, seconds = (parts[i].to_numpy(float) for i in range(3))
    is_afternoon = parts[3].isin(['pm', 'PM']).to_numpy()
    hours = np.where(parts[3].isna(), hours, hours % 12 + 12 * is_afternoon)
    return hours + minutes / 60 + np.nan_to_num(seconds) / 3600
