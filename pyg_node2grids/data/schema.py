"""Features with names, which are matched by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from .arrays import is_frame
from .features import Features
from .features.views import View

MISSING = '{} is missing'


@dataclass(frozen=True)
class Schema:
    """Each feature is a number named as its column, a category of its column, or its `MISSING`."""

    names: tuple[str, ...]
    columns: tuple[str, ...]  # Of the table, for each feature.

    @classmethod
    def of(cls, graph: Data, width: int) -> 'Schema | None':
        if is_frame(graph.x):
            names = tuple(graph.x.columns)
            is_named = all(isinstance(name, str) for name in names) and len(set(names)) == width
            return cls(tuple(map(str, names)), tuple(map(str, names))) if is_named else None
        if 'feature_columns' not in graph or graph.x is None:
            return None
        if isinstance(graph, Batch):
            raise TypeError("Pass the graphs of 'from_pandas' as a list, and not as a 'Batch'")
        if len(graph.feature_names) > width:
            raise ValueError(
                f"'x' has {width} columns, but there are {len(graph.feature_names)} "
                "'feature_names'. Drop columns from the table, before 'from_pandas'"
            )
        added = [f'added feature {i}' for i in range(width - len(graph.feature_names))]
        return cls((*graph.feature_names, *added), (*graph.feature_columns, *added))

    @classmethod
    def union(cls, schemas: Sequence['Schema']) -> 'Schema':
        pairs = {name: column for schema in schemas for name, column in schema._pairs()}
        return cls(tuple(pairs), tuple(pairs.values()))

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

    def align(self, x: Features, given: 'Schema') -> Features:
        """`x`, which has the features `given`. A category that it lacks is zero."""
        if lacking := sorted(set(self.columns) - set(given.columns)):
            raise ValueError(f'The model was trained with the columns {lacking}, which are missing')
        theirs = given._kinds()
        for column, kind in self._kinds().items():
            if theirs.get(column, kind) != kind:
                raise ValueError(
                    f"The column '{column}' held {kind} in training, but now holds {theirs[column]}"
                )
        position = {name: i for i, name in enumerate(given.names)}
        values = self.values()
        source = [position.get(name, -1) for name, _ in values]
        flag = [position.get(MISSING.format(c), -1) if name == c else -1 for name, c in values]
        if source == list(range(x.width)) and max(flag) < 0:
            return x
        indices = torch.tensor([source, flag], device=x.device)
        return View(x, None, partial(_gather_columns, indices), len(source))


def _gather_columns(indices: Tensor, rows: Tensor) -> Tensor:
    rows = torch.cat([rows, rows.new_zeros(len(rows), 1, dtype=torch.float)], dim=1)  # At -1.
    return rows[:, indices[0]].masked_fill_(rows[:, indices[1]] != 0, torch.nan)
